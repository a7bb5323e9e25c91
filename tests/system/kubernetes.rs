//! The DRA driver under a real API server, scheduler, kubelet, containerd and runc, with the chart's own RBAC rules.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{H100, Kubernetes, assert_has, until};

tests![the_chart_gives_pods_fenced_shares_and_slices, no_crash_lifts_a_limit_or_leaks];

const RENDER: &str =
    "helm template chart --namespace kube-system --set image=localhost/box:1,hostNetwork=true";
const POOLS: &str = "kubectl get resourceslices -o jsonpath={..pool.name}";
const ALL_POOLS: &str = "n1.gpu-200 n1.gpu-201 n1.gpu-202";
const OVERRUN: &str = "OUT_OF_MEMORY: workload (pid ";
/// Each stays within MPS's limit, and together they pass the share's.
const THREE: &str = "for n in 1 2 3; do workload 3000 sleep 600 & done; wait";

fn of_card(uuid: &str, memory: Option<&str>) -> Value {
    let selector =
        json!({"cel": {"expression": format!("device.attributes['jobfence'].uuid == '{uuid}'")}});
    let mut request = json!({"deviceClassName": "jobfence-gpu", "selectors": [selector]});
    if let Some(memory) = memory {
        request["capacity"] = json!({"requests": {"memory": memory}});
    }
    request
}

fn assert_nothing_is_left(cluster: &Kubernetes) {
    cluster.root("kubectl delete pods --all --wait=false");
    let left = "jobfence list | sed 1d; find /run/cdi /run/jobfence/mps -mindepth 1; find /sys/fs/cgroup -name 'job_*'
        grep jobfence/mps /proc/mounts; ls live | grep -e ^instance -e ^limit.*job_; cat /proc/[0-9]*/comm | grep -e workload -e nvidia";
    cluster.await_output(left, "");
}

fn the_chart_gives_pods_fenced_shares_and_slices() {
    let cluster = Kubernetes::start(&format!("{H100}mig GPU-d"), "../bin/jobfence");
    fs::write(cluster.fixture.work.join("keys"), cluster.config()).unwrap();
    // The machine has no proxy for the service's address.
    let direct = "kubectl set env --local -f - -o yaml KUBERNETES_SERVICE_HOST=127.0.0.1 KUBERNETES_SERVICE_PORT=6443";
    let render = format!("{RENDER} --set-file config=keys");
    cluster.root(&format!(
        "{render} | kubectl apply --validate=strict --dry-run=server -f - &&
        {render} -s templates/rbac.yaml -s templates/deviceclasses.yaml | kubectl apply -f - &&
        {render} -s templates/daemonset.yaml | {direct} | kubectl apply -f -"
    ));
    assert_has(
        cluster.root(&format!("{RENDER} --set serviceMonitor.enabled=true")),
        "kind: ServiceMonitor",
    );
    cluster.await_output(POOLS, &format!("{ALL_POOLS} n1.gpu-203"));

    // Two pods share a card, and a third waits.
    cluster.template("share", &of_card("GPU-c", Some("6Gi")));
    let hold = "echo $JOBFENCE_GPU_MEMORY_BYTES; workload 6000 || workload 4000 sh -c 'echo ready; until [ -e end ]; do sleep .1; done'";
    cluster.run("good", Some("share"), &[hold]);
    cluster.run("bad", Some("share"), &[&format!("echo ready; gate overrun; {THREE}")]);
    cluster.await_printed("good", "ready");
    cluster.await_printed("bad", "ready");
    assert_eq!(cluster.output("good"), format!("{}\nworkload: CUDA error 2\nready", 6016u64 << 20));
    cluster.run("third", Some("share"), &["workload 4000"]);
    assert_has(cluster.event("third", "FailedScheduling"), "cannot allocate all claims");
    for shown in [
        "jobfence list",
        "jobfence gpus",
        "jobfence top",
        "busybox wget -qO- 127.0.0.1:9759/metrics",
    ] {
        assert_has(cluster.root(shown), "default/good");
    }

    // The supervisors outlive the driver's pod.
    cluster.root("kubectl -n kube-system patch daemonset jobfence -p '{\"spec\":{\"template\":{\"spec\":{\"nodeSelector\":{\"no\":\"node\"}}}}}'");
    cluster.await_output("kubectl -n kube-system get pods -o name", "");
    cluster.root("touch overrun");
    let ending = cluster.ending("bad");
    assert_has(&ending, &format!("137 jobfence: {OVERRUN}"));
    assert_has(&ending, "of GPU memory, over its 5.9 GiB limit");
    cluster.root("kubectl -n kube-system rollout undo daemonset jobfence");
    assert!(ending.ends_with(&cluster.event("bad", "GpuOutOfMemory")));
    assert_eq!(cluster.ending("third"), "0");
    cluster.root("touch end");
    assert_eq!(cluster.ending("good"), "0");

    // Only a claim opens a card. No driver stands behind the node, so an open that is allowed fails too.
    let try_all =
        "for n in 200 201; do mknod /dev/card$n c 195 $n; cat /dev/card$n; done 2>&1 | cut -d: -f3";
    cluster.template("whole", &of_card("GPU-b", None));
    cluster.run("none", None, &[try_all]);
    cluster.run("other", Some("whole"), &[&format!("{try_all}; workload 80000")]);
    let profile =
        json!({"cel": {"expression": "device.attributes['jobfence'].profile == '3g.40gb'"}});
    cluster
        .template("slice", &json!({"deviceClassName": "jobfence-slice", "selectors": [profile]}));
    for pod in ["slice-1", "slice-2"] {
        cluster.run(
            pod,
            Some("slice"),
            &["workload 50000 || workload 30000 echo ready; gate end-slices"],
        );
        cluster.await_printed(pod, "CUDA error 2\nready");
    }
    assert_eq!(cluster.fixture.live("instance").len(), 2);
    assert_eq!([cluster.ending("none"), cluster.ending("other")], ["0", "0"]);
    assert_eq!(cluster.output("none"), " Operation not permitted\n Operation not permitted");
    assert_eq!(cluster.output("other"), " No such device or address\n Operation not permitted");

    // A container gets only the request that it names.
    let requests = ["GPU-a", "GPU-c"]
        .map(|card| json!({"name": card.to_lowercase(), "exactly": of_card(card, None)}));
    cluster.apply(&json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate", "metadata": {"name": "two"},
        "spec": {"spec": {"devices": {"requests": requests}}}}));
    let mut part = cluster.pod("part", Some("two"), &["echo /dev/nvidia2*"]);
    part["spec"]["containers"][0]["resources"]["claims"][0]["request"] = "gpu-c".into();
    cluster.apply(&part);
    assert_eq!((&*cluster.ending("part"), &*cluster.output("part")), ("0", "/dev/nvidia201"));

    // A card that fails leaves the cluster, and its pod is told why.
    cluster.run(
        "unlucky",
        Some("whole"),
        &["trap 'echo saved; exit 3' TERM; echo ready; gate never"],
    );
    cluster.await_printed("unlucky", "ready");
    cluster.fixture.simulate(&format!("{H100}mig GPU-d\nxid GPU-b 79"));
    assert_eq!(cluster.ending("unlucky"), "3 jobfence: NODE_FAIL: GPU 200 raised the fatal XID 79");
    assert_has(cluster.event("unlucky", "GpuFault"), "XID 79");
    cluster.await_output(POOLS, "n1.gpu-201 n1.gpu-202 n1.gpu-203");
    assert_nothing_is_left(&cluster);
}

/// Runs the daemon as a pod would see the world, with the chart's account. Its pid is in `daemon.pid`.
fn start_daemon(cluster: &Kubernetes) {
    cluster.root(
        "KUBERNETES_SERVICE_HOST=127.0.0.1 KUBERNETES_SERVICE_PORT=6443 setsid jobfence daemon --config ../config.toml >> ../log 2>&1 &
        echo $! > daemon.pid",
    );
    cluster.await_output("jobfence node > /dev/null && echo up", "up");
}

fn no_crash_lifts_a_limit_or_leaks() {
    let cluster = Kubernetes::start("", "");
    fs::write(&cluster.fixture.config, format!("controller = 'kubernetes'\n{}", cluster.config()))
        .unwrap();
    cluster.root(&format!(
        "{RENDER} -s templates/rbac.yaml -s templates/deviceclasses.yaml | kubectl apply -f - &&
        account=/run/secrets/kubernetes.io/serviceaccount && mkdir -p $account && cp ../cluster/ca.crt $account &&
        kubectl -n kube-system create token jobfence > $account/token"
    ));
    let doctor = "KUBERNETES_SERVICE_HOST=127.0.0.1 KUBERNETES_SERVICE_PORT=6443 jobfence doctor --config ../config.toml";
    let without_cdi =
        cluster.sh(&format!("mv /etc/cdi/nvidia.yaml .; {doctor}; mv nvidia.yaml /etc/cdi")).out;
    assert_has(&without_cdi, "NVIDIA's CDI file is missing");
    assert_has(&without_cdi, "the node n1 has kubelet v1.34");
    start_daemon(&cluster);
    cluster.await_output(POOLS, ALL_POOLS);
    cluster.root("kubectl delete resourceslices --all");
    cluster.await_output(POOLS, ALL_POOLS);

    // An init container holds each of the first two between Prepare and its start.
    cluster.template("share", &of_card("GPU-a", Some("6Gi")));
    for name in ["refused", "late"] {
        let mut pod = cluster.pod(name, Some("share"), &["workload 1000 echo ran"]);
        let waiting = cluster.pod(name, None, &[&format!("echo prepared; gate {name}.go")]);
        pod["spec"]["initContainers"] = waiting["spec"]["containers"].clone();
        pod["spec"]["initContainers"][0]["name"] = "wait".into();
        cluster.apply(&pod);
        cluster.await_printed(name, "prepared");
    }
    // The limit is on the sum of a claim's containers. A container that starts again is fenced again.
    let half = "echo ready; gate pair.go; workload 3500 sleep 600";
    cluster.run("pair", Some("share"), &[half, half]);
    let mut again = cluster.pod(
        "again",
        Some("share"),
        &[&format!("echo start; gate again.go; rm again.go; {THREE}")],
    );
    again["spec"]["restartPolicy"] = "Always".into();
    cluster.apply(&again);
    cluster.run("orphan", Some("share"), &["echo ready; sleep 600"]);
    for (pod, part) in [("pair", "ready\nready"), ("again", "start"), ("orphan", "ready")] {
        cluster.await_printed(pod, part);
    }

    cluster.root("kill -KILL $(cat daemon.pid); touch refused.go pair.go");
    let pair = cluster.ending("pair");
    assert_eq!(pair.matches(&format!("137 jobfence: {OVERRUN}")).count(), 2, "{pair}");
    assert_has(
        cluster.ending("refused"),
        "the container cannot be fenced while the daemon is down",
    );
    cluster.root("touch late.go");
    cluster.await_output(
        "grep -las 'cdi-hoo[k]' /proc/[0-9]*/cmdline | grep -vx /proc/$$/cmdline | wc -l",
        "1",
    );
    assert_eq!([cluster.output("refused"), cluster.output("late")], ["prepared"; 2]);
    start_daemon(&cluster);
    assert_eq!((&*cluster.ending("late"), &*cluster.output("late")), ("0", "prepared\nran"));
    assert_has(cluster.event("pair", "GpuOutOfMemory"), OVERRUN);

    cluster.root("cluster restart kube-apiserver; cluster restart kubelet; touch again.go");
    cluster.await_printed("again", "start\nstart");
    assert_has(cluster.event("again", "GpuOutOfMemory"), OVERRUN);
    cluster.await_output(POOLS, ALL_POOLS);
    let report = |pod: &str| {
        let id = format!(
            "$(jobfence list --all | awk '/default.{pod}/ {{ print $1 }}' | sort -n | tail -n 1)"
        );
        cluster.sh(&format!("jobfence show {id} --json")).json()
    };
    assert_eq!(report("again")["borrowed_cgroups"][0]["is_fenced"], true);

    // Without its supervisor a container has no watchdog, so it is killed.
    let supervisor = format!(
        "for pid in $(cat /sys/fs/cgroup/jobfence/supervisors/cgroup.procs); do
        ls -l /proc/$pid/fd | grep -q running/{0}[.] && kill -KILL $pid; done; true",
        report("orphan")["id"]
    );
    cluster.root(&supervisor);
    assert_has(cluster.ending("orphan"), "137 jobfence: NODE_FAIL: ");

    // A pod that is deleted by force keeps its memory while its processes live.
    cluster.template("most", &of_card("GPU-c", Some("12Gi")));
    let mut old = cluster.pod(
        "old",
        Some("most"),
        &["trap '' TERM; echo $$ > old.pid; echo ready; workload 10000 sleep 600"],
    );
    old["spec"]["terminationGracePeriodSeconds"] = 8.into();
    cluster.apply(&old);
    cluster.await_printed("old", "ready");
    cluster.run("new", Some("most"), &["test ! -e /proc/$(cat old.pid) && workload 10000"]);
    cluster.root("kubectl delete pod old --force --wait=false");
    until("the new pod has started", || cluster.fixture.work.join("new.out").exists());
    assert_eq!(cluster.ending("new"), "0");
    assert_nothing_is_left(&cluster);
}
