//! Slurm's settings that jobfence cannot obey, and without which jobs would run wrongly.

use nix::sys::signal::Signal::SIGTERM;

use crate::harness::{Cluster, Layout, Report, RunExt, Slurm, assert_has, until};

tests![
    a_site_that_needs_another_mpi_fails_doctor_and_gets_no_job,
    a_setting_that_arrives_by_reconfigure_drains_the_node,
    a_script_that_needs_a_step_manager_does_not_run,
];

/// The settings that `doctor` fails, each with its advice.
pub fn failed_settings(cluster: &Cluster) -> String {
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

fn a_site_that_needs_another_mpi_fails_doctor_and_gets_no_job() {
    let mut cluster = Cluster::with(&Layout {
        slurm_conf: "MpiDefault=cray_shasta\n",
        release: Some(Slurm::V24_11),
        absent: &["n1"],
        ..Layout::default()
    });
    let failed = failed_settings(&cluster);
    assert!(failed.starts_with("MpiDefault=cray_shasta: ") && !failed.contains("none"), "{failed}");
    assert_has(failed, "keep slurmd");

    // This script would skip its step, and still end with status 0.
    let id = cluster.sbatch("alice", "--no-requeue", "srun echo step; echo script");
    cluster.start_node("n1");
    assert_has(cluster.await_node("n1", "drain"), "jobfence: MpiDefault=cray_shasta");
    assert_eq!(cluster.job(id, "JobState"), "PENDING");

    // Following the advice works.
    cluster.stop("n1", SIGTERM);
    cluster.start_slurmd("n1");
    cluster.root("scontrol update node=n1 state=resume");
    cluster.assert_completes(id, "step\nscript");
}

fn a_setting_that_arrives_by_reconfigure_drains_the_node() {
    let cluster = Cluster::with(&Layout {
        slurm_conf: "Include more.conf\n",
        files: &[("more.conf", "")],
        release: Some(Slurm::V24_11),
        ..Layout::default()
    });
    cluster.root("sed -i 's/^passwd: */&slurm /' /etc/nsswitch.conf");
    for setting in ["MpiDefault=cray_shasta", "LaunchParameters=enable_nss_slurm"] {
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
