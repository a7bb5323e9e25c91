//! A real Kubernetes cluster of one node, with the simulated GPUs, on a machine of its own.

use std::process::Command;

use serde_json::{Value, json};

use super::User::Root;
use super::programs::kubernetes_root;
use super::{Background, Fixture, Ran, RunExt, level, until};

pub struct Kubernetes {
    machine: Background,
    pub fixture: Fixture,
}

impl Kubernetes {
    /// `facts` are the simulator's, and `programs` are added to the image.
    pub fn start(facts: &str, programs: &str) -> Self {
        let fixture = Fixture::with_gpus_only(facts);
        fixture.install("machine.sh", include_str!("../../kubernetes/machine"));
        fixture.install("bin/cluster", include_str!("../../kubernetes/cluster"));
        let copy = "cp -r \"$0\"/packaging/helm/jobfence chart && strip ../bin/jobfence && \"$0\"/tests/kubernetes/certificates ../cluster";
        fixture.shell(Root, copy).arg(env!("CARGO_MANIFEST_DIR")).run().ok();
        let mut hold = fixture.shell(Root, "exec \"$(realpath ../machine.sh)\" hold \"$0\" ..");
        let machine = hold.arg(kubernetes_root()).background();
        assert_eq!(machine.line(), "ready");
        let cluster = Self { machine, fixture };
        cluster.root(&format!("cluster up {programs}"));
        cluster
    }

    /// The daemon's keys for this machine.
    pub fn config(&self) -> String {
        let (nvml, mps) = (
            self.fixture.work.join("libnvidia-ml.so.1"),
            self.fixture.work.join("nvidia-cuda-mps-control"),
        );
        format!(
            "minimum_level = {:?}\ngpu.nvml_library = {nvml:?}\ngpu.mps_control = {mps:?}\n",
            level()
        )
    }

    /// A shell line on the machine, in the work directory.
    pub fn enter(&self, line: &str) -> Command {
        let mut command = self.fixture.shell(Root, "exec ../machine.sh enter .. bash -c \"$0\"");
        command.arg(line).env("HOME", "/root").env_remove("JOBFENCE_SOCKET");
        command
    }

    pub fn sh(&self, line: &str) -> Ran {
        self.enter(line).run()
    }

    #[track_caller]
    pub fn root(&self, line: &str) -> String {
        self.sh(line).ok()
    }

    #[track_caller]
    pub fn await_output(&self, line: &str, expected: &str) {
        until(&format!("`{line}` prints {expected:?}"), || self.sh(line).out.trim() == expected);
    }

    #[track_caller]
    pub fn apply(&self, object: &Value) {
        self.enter("kubectl apply --validate=strict -f -").feed(object.to_string().as_bytes()).ok();
    }

    /// A ResourceClaimTemplate of this name. `request` has the fields of an exact request.
    pub fn template(&self, name: &str, request: &Value) {
        let spec = json!({"devices": {"requests": [{"name": "gpu", "exactly": request}]}});
        self.apply(&json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate", "metadata": {"name": name}, "spec": {"spec": spec}}));
    }

    /// A pod whose containers run these scripts in the work directory, each with the claim of `template`.
    /// The simulator needs the node's pids.
    pub fn pod(&self, name: &str, template: Option<&str>, scripts: &[&str]) -> Value {
        let start =
            "PATH=$PATH:/simulator; gate() { until [ -e /work/$1 ]; do sleep .1; done; }; cd /work";
        let container = |(script, number)| {
            json!({
                "name": format!("c{number}"),
                "image": "localhost/box:1",
                "imagePullPolicy": "Never",
                "command": ["sh", "-c", format!("{start}; exec >> $0.out 2>&1; {script}").replace('$', "$$"), name],
                "volumeMounts": [{"name": "work", "mountPath": "/work"}],
                "resources": {"claims": Vec::from_iter(template.map(|_| json!({"name": "gpu"})))},
            })
        };
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {
            "hostNetwork": true,
            "hostPID": true,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            "containers": Vec::from_iter(scripts.iter().zip(0..).map(container)),
            "resourceClaims": Vec::from_iter(template.map(|it| json!({"name": "gpu", "resourceClaimTemplateName": it}))),
            "volumes": [{"name": "work", "hostPath": {"path": self.fixture.work}}],
        }})
    }

    pub fn run(&self, name: &str, template: Option<&str>, scripts: &[&str]) {
        self.apply(&self.pod(name, template, scripts));
    }

    pub fn output(&self, pod: &str) -> String {
        self.fixture.file(&format!("{pod}.out"))
    }

    #[track_caller]
    pub fn await_printed(&self, pod: &str, part: &str) {
        until(&format!("{pod} prints {part:?}"), || self.output(pod).contains(part));
    }

    /// Its containers' exit codes and termination messages, once it has ended.
    #[track_caller]
    pub fn ending(&self, pod: &str) -> String {
        let states =
            format!("kubectl get pod {pod} -o jsonpath={{.status.containerStatuses[*].state}}");
        until(&format!("{pod} ends"), || {
            let states = self.root(&states);
            states.contains("terminated") && !states.contains("\"running\"")
        });
        let ends =
            "{range .status.containerStatuses[*].state.terminated}{.exitCode} {.message}{end}";
        self.root(&format!("kubectl get pod {pod} -o 'jsonpath={ends}'"))
    }

    /// Waits for an event of the pod with this reason, and returns its message.
    #[track_caller]
    pub fn event(&self, pod: &str, reason: &str) -> String {
        let get = || {
            self.root(&format!("kubectl get events --field-selector involvedObject.name={pod},reason={reason} -o 'jsonpath={{..message}}'"))
        };
        until(&format!("{pod} has the event {reason}"), || !get().is_empty());
        get()
    }
}

impl Drop for Kubernetes {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let state = "kubectl get pods,resourceslices -A; kubectl get events -A | tail -n 30; jobfence list
                kubectl get pods -o jsonpath={..terminated.message}; tail -n 5 *.out ../cluster/kubelet.log
                tail -n 40 ../log /var/log/pods/*jobfence*/*/*";
            eprintln!("{}", self.sh(state).out);
        }
        self.machine.send("");
        self.machine.wait();
    }
}
