//! What an administrator runs to move a node from slurmd: `doctor`, and `jobfence slurmd` with slurmd's flags.

use nix::sys::signal::Signal::SIGTERM;

use crate::harness::{Cluster, Layout, RunExt, assert_has, kill, until};

tests![
    doctor_takes_the_flags_of_the_slurmd_that_runs,
    doctor_says_what_would_break,
    the_daemon_detaches_and_logs_as_slurmd_does,
    an_unknown_protocol_is_refused_in_one_line,
];

fn doctor_takes_the_flags_of_the_slurmd_that_runs() {
    let mut cluster = Cluster::with(&Layout {
        is_configless: true,
        has_key: true,
        is_dynamic: true,
        ..Layout::default()
    });
    cluster.start_slurmd_with("n1", "--conf-server ctl -Z --conf 'Port=7001 RealMemory=900'");
    let id = cluster.occupy("alice", "", "", "srun echo step");
    let files = || cluster.root("ls -li /run/slurm /var/lib/slurm/n1/conf-cache");
    let (before, report) = (files(), cluster.ask_node("n1", "doctor").ok());
    for part in ["dynamic node n1", "0.0.0.0:7001", "settings from slurmctld", "with auth/slurm"] {
        assert_has(&report, part);
    }
    assert_has(&report, &format!("Slurm {} answers", cluster.root("sinfo -V | cut -d' ' -f2")));
    let duties = report.split_once("Safe to switch from slurmd, if you then also:").unwrap().1;
    assert_has(duties, "- drain the node first");
    assert_has(
        duties,
        "/etc/default/slurmd: -N n1 --conf-server ctl -Z --conf 'Port=7001 RealMemory=900'",
    );
    assert_eq!(files(), before);
    let flags = "--conf-server ctl -Z --conf 'Port=7001 RealMemory=900'";
    let link = || cluster.root("ls -li /run/slurm/conf");
    let before = link();
    cluster.ask_node("n1", &format!("slurmd -D {flags}")).fails(1, "is slurmd still running?");
    assert_eq!(link(), before);
    cluster.stop("slurmd", SIGTERM);
    cluster
        .ask_node("n1", &format!("slurmd -D {flags}"))
        .fails(1, "jobs that slurmd started still run here");
    cluster.start_slurmd_with("n1", flags);
    cluster.fixture.open_gate(id);
    cluster.assert_completes(id, "ready\nstep");
}

fn doctor_says_what_would_break() {
    let mut cluster = Cluster::with(&Layout { absent: &["n1"], ..Layout::default() });
    cluster.root(
        "mkdir -p /etc/nhc; echo '* || check_ps_service -u root -S slurmd' > /etc/nhc/nhc.conf",
    );
    cluster.write(
        "/etc/pam.d/sshd",
        "# account required pam_slurm_adopt.so\n-account sufficient pam_slurm_adopt.so\n",
    );
    let verdict = |cluster: &Cluster| {
        cluster
            .ask_node("n1", "doctor --slurmd")
            .out
            .split_once(" to switch from")
            .unwrap()
            .1
            .to_owned()
    };
    let duties = verdict(&cluster);
    assert_has(&duties, "line with `account sufficient pam_exec.so quiet stdout ");
    assert_has(&duties, "/etc/nhc/nhc.conf");

    // Only the controller has this setting.
    cluster.root("cp /etc/slurm/slurm.conf /tmp; printf 'SlurmctldParameters=enable_stepmgr\nPrologFlags=Contain\nProctrackType=proctrack/cgroup\n' >> /etc/slurm/slurm.conf");
    cluster.stop("slurmctld", SIGTERM);
    cluster.start_controller();
    cluster.root("cp /tmp/slurm.conf /etc/slurm");
    assert_has(verdict(&cluster), "would break:\n- SlurmctldParameters=enable_stepmgr");
    cluster.stop("slurmctld", SIGTERM);
    cluster.root("echo TLSType=tls/s2n >> /etc/slurm/slurm.conf");
    let broken = verdict(&cluster);
    assert_has(&broken, "- no slurmctld serves us");
    assert_has(&broken, "- TLSType=tls/s2n");
    assert_eq!(cluster.ask_node("n1", "doctor --slurmd").status.code(), Some(1));
    assert_has(
        cluster.ask_node("n1", "doctor --slurmd=-M").err,
        "would refuse slurmd's flags: unexpected argument '-M'",
    );
}

fn the_daemon_detaches_and_logs_as_slurmd_does() {
    let hooks = &[("Prolog", "pwd > /tmp/place")];
    let cluster = Cluster::with(&Layout { absent: &["n1"], hooks, ..Layout::default() });
    assert_has(cluster.ask_node("n1", "slurmd -V").ok(), "slurm 26.05 (jobfence ");
    cluster.ask_node("n1", "slurmd -f /nowhere -L /tmp/log").fails(1, "/nowhere");
    cluster.ask_node("n1", "slurmd -vv -L /var/log/node --instance-id i-7").ok();
    let daemon: i64 = cluster.root("cat /run/slurmd-n1.pid").parse().unwrap();
    let second = cluster.ask_node("n1", "slurmd -L /var/log/second");
    cluster.await_node("n1", "idle");
    // The log is rotated without a signal.
    let seen = cluster.enter("root", "mv /var/log/node /tmp/old; srun -Q true; cat /tmp/place /var/log/node; scontrol show node n1").run();
    cluster.await_node("n1", "idle");
    kill(daemon, SIGTERM);
    until("it has stopped", || !cluster.socket("n1").exists());
    second.fails(1, "another daemon");
    let seen = seen.ok();
    assert!(
        seen.starts_with("/var/log\n")
            && seen.contains(" assigned job=1")
            && seen.contains("InstanceId=i-7"),
        "{seen}"
    );
}

fn an_unknown_protocol_is_refused_in_one_line() {
    use std::io::{Read, Write};
    let mut cluster = Cluster::with(&Layout { absent: &["n1"], ..Layout::default() });
    cluster.stop("slurmctld", SIGTERM);
    // A controller of a far later release, which refuses each request's version.
    let listener = cluster.on_network(|| std::net::TcpListener::bind("127.0.0.1:6817").unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let mut length = [0; 4];
            stream.read_exact(&mut length).unwrap();
            stream.read_exact(&mut vec![0; u32::from_be_bytes(length) as usize]).unwrap();
            let reply = [
                0, 0, 0, 20, 50, 0, 0, 0x40, 0x1f, 0x41, 0, 0, 0, 4, 0, 0, 0, 0, 0, 0, 0, 0, 0x03,
                0xed,
            ];
            stream.write_all(&reply).unwrap();
        }
    });
    let doctor = cluster.ask_node("n1", "doctor --slurmd");
    assert!(
        doctor.status.code() == Some(1)
            && doctor.out.contains("- slurmctld does not understand us"),
        "{doctor:?}"
    );
    cluster.start_node("n1");
    until("it is logged", || cluster.log("n1").contains("refuses the version"));
    std::thread::sleep(std::time::Duration::from_secs(2));
    assert_eq!(cluster.log("n1").matches("cannot register").count(), 1);
}
