//! Configurations of our own, with the settings that public cluster templates give a node.

use super::cloud::assert_runs_steps_on_both;
use super::{mpi, pmix};
use crate::harness::{Cluster, Layout, RunExt, Slurm, until};

tests![doctor_is_right_on_each_and_jobs_run];

struct Site {
    name: &'static str,
    layout: Layout<'static>,
    /// What its users run beside plain steps, and what that prints.
    work: Option<(&'static str, &'static str)>,
}

fn sites() -> [Site; 8] {
    let site = |name, work, layout| Site { name, layout, work };
    let with = |slurm_conf| Layout {
        slurm_conf,
        more_nodes: 1,
        absent: &["n1", "n2"],
        ..Layout::default()
    };
    let hooks = &[("Prolog", "mkdir -p /tmp/enroot-data"), ("Epilog", "true")];
    let in_house = "PrologFlags=Alloc,Serial\nRebootProgram=\"/bin/true --now\"\nHealthCheckProgram=/bin/true\nHealthCheckInterval=300\n\
        PropagateResourceLimitsExcept=MEMLOCK\n";
    let private_tmp = &[("job_container.conf", "AutoBasePath=true\nBasePath=/var/tmp/%n\n")];
    let world = "size 2, sum 1";
    [
        site(
            "GPU cluster with PMIx and a container plugin",
            Some(("srun -Q -N2 --mpi=pmix --probe-box boxed ./allreduce | grep -v boxed", world)),
            Layout { hooks, release: Some(Slurm::V24_11), ..with(in_house) },
        ),
        site(
            "GPU cluster with PMI-2",
            Some(("srun -Q -N2 ./allreduce", world)),
            Layout { hooks, ..with("PrologFlags=Alloc,Serial\nMpiDefault=pmi2\n") },
        ),
        site(
            "teaching cloud",
            Some(("srun -Q -J named printenv PBS_JOBNAME", "named")),
            Layout {
                has_key: true,
                files: &[(
                    "plugstack.conf",
                    "required /usr/lib/x86_64-linux-gnu/slurm-wlm/spank_pbs.so\n",
                )],
                ..with(
                    "PropagateResourceLimits=NONE\nRebootProgram=/bin/true\nPrologFlags=X11\nProctrackType=proctrack/cgroup\n",
                )
            },
        ),
        site(
            "OpenHPC",
            None,
            Layout {
                is_configless: true,
                ..with("RebootProgram=/bin/true\nPropagateResourceLimitsExcept=MEMLOCK\n")
            },
        ),
        site(
            "Kubernetes operator",
            None,
            Layout {
                is_configless: true,
                has_key: true,
                is_dynamic: true,
                ..with("AuthInfo=use_client_ids\n")
            },
        ),
        site(
            "cloud toolkit",
            None,
            Layout {
                is_configless: true,
                ..with(
                    "SlurmctldParameters=enable_configless,cloud_dns,idle_on_node_suspend\nTreeWidth=128\nLaunchParameters=use_interactive_step\n",
                )
            },
        ),
        site(
            "cloud scheduler",
            None,
            with(
                "MpiDefault=none\nLaunchParameters=use_interactive_step\nSlurmdLogFile=/var/log/slurmd-%n.log\nTreeWidth=65533\n",
            ),
        ),
        site(
            "bare-metal cloud",
            None,
            Layout {
                is_configless: true,
                is_dynamic: true,
                hooks,
                files: private_tmp,
                ..with(
                    "SlurmdParameters=config_overrides,numa_node_as_socket\nPrologFlags=Contain,Serial\nProctrackType=proctrack/cgroup\nJobContainerType=job_container/tmpfs\n",
                )
            },
        ),
    ]
}

fn doctor_is_right_on_each_and_jobs_run() {
    for Site { name, layout, work } in sites() {
        let mut cluster = Cluster::with(&layout);
        let flags = |number| {
            let dynamic = format!("-Z --conf \"Port=700{number} RealMemory=1200\"");
            [(layout.is_configless, "--conf-server ctl"), (layout.is_dynamic, &dynamic)]
                .map(|(has, flag)| if has { flag } else { "" })
                .join(" ")
        };
        let doctor = cluster.ask_node("n1", &format!("doctor --slurmd='{}'", flags(1)));
        cluster.start_node_with("n1", &flags(1));
        assert!(doctor.ok().ends_with("Safe to switch from slurmd."), "{name}");
        cluster.start_node_with("n2", &flags(2));
        until(name, || cluster.enter("root", "sinfo -h -o '%D %t'").run().out.trim() == "2 idle");
        assert_runs_steps_on_both(&cluster);
        let Some((line, expected)) = work else { continue };
        let mut setup = "";
        if line.contains("pmix") {
            pmix::install(&cluster.fixture);
            super::spank::install(&cluster, Slurm::V24_11);
            setup = pmix::SETUP;
        } else if line.contains("allreduce") {
            mpi::install(&cluster.fixture);
            setup = mpi::SETUP;
        }
        assert_eq!(cluster.alice(&format!("{setup} {line}")).ok(), expected, "{name}");
    }
}
