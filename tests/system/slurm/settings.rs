//! Slurm's settings that jobfence cannot obey, and without which jobs would run wrongly.

use nix::sys::signal::Signal::SIGTERM;

use crate::harness::{Cluster, Layout, Report, RunExt, Slurm, assert_has, until};

tests![
    a_site_that_needs_mpi_fails_doctor_and_gets_no_job,
    no_job_or_step_runs_without_a_required_plugin,
    a_setting_that_arrives_by_reconfigure_drains_the_node,
    a_script_that_needs_a_step_manager_does_not_run,
];

/// The settings that `doctor` fails, each with its advice.
fn failed_settings(cluster: &Cluster) -> String {
    let ran = cluster
        .enter("root", &format!("jobfence doctor --json {}", cluster.node_arguments("n1")))
        .run();
    let (has_passed, diagnosis) = (ran.status.success(), ran.json());
    let findings = diagnosis["findings"].as_array().unwrap();
    let failed: String = findings
        .iter()
        .filter(|finding| finding["grade"] == "fail")
        .map(|finding| format!("{}; {}\n", finding.text("/detail"), finding.text("/mend")))
        .collect();
    assert_eq!(has_passed, failed.is_empty(), "{diagnosis:#}");
    failed
}

fn a_site_that_needs_mpi_fails_doctor_and_gets_no_job() {
    let mut cluster = Cluster::with(&Layout {
        slurm_conf: "MpiDefault=pmix\n",
        release: Some(Slurm::V24_11),
        absent: &["n1"],
        ..Layout::default()
    });
    let failed = failed_settings(&cluster);
    assert!(failed.starts_with("MpiDefault=pmix: ") && !failed.contains("none"), "{failed}");
    assert_has(failed, "keep slurmd");

    // This script would skip its step, and still end with status 0.
    let id = cluster.sbatch("alice", "--no-requeue", "srun echo step; echo script");
    cluster.start_node("n1");
    assert_has(cluster.await_node("n1", "drain"), "jobfence: MpiDefault=pmix");
    assert_eq!(cluster.job(id, "JobState"), "PENDING");

    // Following the advice works.
    cluster.stop("n1", SIGTERM);
    cluster.start_slurmd("n1");
    cluster.root("scontrol update node=n1 state=resume");
    cluster.assert_completes(id, "step\nscript");

    let cluster = Cluster::with(&Layout { release: Some(Slurm::V24_11), ..Layout::default() });
    let ran = cluster.alice("srun -n3 --mpi=pmix touch ran");
    assert!(!ran.status.success() && !ran.err.contains("--mpi=none"), "{ran:?}");
    assert_has(ran.err, "has no PMIx");
}

fn no_job_or_step_runs_without_a_required_plugin() {
    // Only the node has the plugin, so Slurm's commands are given a configuration without it.
    let mut cluster = Cluster::with(&Layout {
        slurm_conf: "PlugStackConfig=/dev/null\n",
        config: "[slurm]\nconf = \"/etc/slurm/node.conf\"",
        files: &[("node.conf", "Include slurm.conf\nPlugStackConfig=plugstack.conf\n")],
        ..Layout::default()
    });
    let running = cluster.occupy("alice", "", "", "echo finished");
    assert_eq!(failed_settings(&cluster), "");
    // slurmd reads this file for each step, so no `scontrol reconfigure` need follow.
    cluster.root(r"printf '# caf\351\nrequired jail.so\n' > /etc/slurm/plugstack.conf.d/a.conf");
    assert_has(failed_settings(&cluster), "required SPANK plugin jail.so");

    let sent = cluster.sbatch("alice", "--no-requeue", "touch ran");
    assert_has(cluster.await_node("n1", "drng"), "required SPANK plugin jail.so");
    until("the node has turned it down", || cluster.report("n1", sent)["state"] == "NODE_FAIL");
    assert_has(cluster.report("n1", sent).text("/reason"), "jail.so");
    let step = cluster.alice(&format!("srun --jobid {running} touch ran"));
    assert_has(step.err, "required SPANK plugin jail.so");

    // Neither a restart nor an admin's resume lets a job in, and the running one is unharmed.
    cluster.stop("n1", SIGTERM);
    cluster.start_node("n1");
    cluster.root(&format!("scancel {sent}; scontrol update node=n1 state=resume"));
    cluster.fixture.open_gate(running);
    cluster.assert_completes(running, "ready\nfinished");
    assert_has(cluster.await_node("n1", "drain"), "jail.so");
    assert!(!cluster.fixture.work.join("ran").exists());

    cluster.root("echo optional jail.so > /etc/slurm/plugstack.conf.d/a.conf");
    cluster.await_node("n1", "idle");
    assert_eq!(cluster.alice("srun -Q echo step").ok(), "step");
}

fn a_setting_that_arrives_by_reconfigure_drains_the_node() {
    let cluster = Cluster::with(&Layout {
        slurm_conf: "Include more.conf\n",
        files: &[("more.conf", "")],
        release: Some(Slurm::V24_11),
        ..Layout::default()
    });
    cluster.root("sed -i 's/^passwd: */&slurm /' /etc/nsswitch.conf");
    for setting in ["MpiDefault=pmix", "LaunchParameters=enable_nss_slurm"] {
        cluster.root(&format!("echo {setting} > /etc/slurm/more.conf; scontrol reconfigure"));
        until(setting, || cluster.await_node("n1", "drain").contains(setting));
        assert_has(failed_settings(&cluster), setting);
    }
    cluster.root("echo > /etc/slurm/more.conf; scontrol reconfigure");
    cluster.await_node("n1", "idle");
}

fn a_script_that_needs_a_step_manager_does_not_run() {
    let cluster = Cluster::with(&Layout {
        slurm_conf: "PrologFlags=Contain\nProctrackType=proctrack/cgroup\n",
        ..Layout::default()
    });
    let id = cluster.sbatch("alice", "--stepmgr", "srun true; echo done");
    assert_eq!(cluster.ending(id), "FAILED 1:0");
    assert_has(cluster.output(id), "this node has no step manager");
}
