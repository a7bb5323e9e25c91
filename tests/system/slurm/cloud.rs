//! How nodes join a cloud's cluster: configless, with `auth/slurm`, and as dynamic nodes.

use nix::sys::signal::Signal::{SIGKILL, SIGTERM};

use crate::harness::{CONTROLLERS_DIRECTORY, Cluster, Layout, RunExt, assert_has, until};

tests![
    a_node_that_no_file_names_runs_jobs_with_only_a_key,
    a_configless_node_follows_its_controller_and_recovers_without_it,
    dns_names_the_controller,
    a_dynamic_node_offers_its_gpus,
    a_future_node_takes_the_name_that_it_is_given,
    a_key_set_is_used_before_a_key,
];

const SERVER: &str = "--conf-server ctl";

/// `salloc … srun`, and `srun` in a batch script, over `n1` and `n2`.
pub fn assert_runs_steps_on_both(cluster: &Cluster) {
    let step = "srun -N2 sh -c 'echo $SLURMD_NODENAME $(id -Gn)' | sort";
    let expected = "n1 alice research\nn2 alice research";
    assert_eq!(cluster.alice(&format!("salloc -Q -N2 {step}")).ok(), expected);
    cluster.assert_completes(cluster.sbatch("alice", "-N2", step), expected);
}

/// Waits for a node that `sinfo` may not know yet.
fn await_idle(cluster: &Cluster, name: &str) {
    let line = format!("sinfo -hN -o '%N %t' | sed -n 's/^{name} //p'");
    until(&format!("{name} is idle"), || cluster.enter("root", &line).run().out.trim() == "idle");
}

fn join_dynamically(cluster: &mut Cluster, number: u32, keys: &str) {
    let name = format!("n{number}");
    cluster.start_node_with(
        &name,
        &format!("{SERVER} -Z --conf 'Port=700{number} RealMemory=1200 {keys}'"),
    );
    await_idle(cluster, &name);
}

fn a_node_that_no_file_names_runs_jobs_with_only_a_key() {
    for has_key in [true, false] {
        let slurm_conf = "TreeWidth=1\nAuthInfo=use_client_ids\n";
        let slurm_conf = if has_key { slurm_conf } else { "TreeWidth=1\n" };
        let mut cluster = Cluster::with(&Layout {
            is_configless: true,
            has_key,
            is_dynamic: true,
            slurm_conf,
            ..Layout::default()
        });
        cluster.root("rm -f /run/slurmctld/sack.socket");
        cluster.start_slurmd_with("n2", &format!("{SERVER} -Z --conf 'Port=7002 RealMemory=1200'"));
        // These take over the sack socket and the link to the files.
        join_dynamically(&mut cluster, 3, "");
        join_dynamically(&mut cluster, 1, "Features=fast");
        assert_has(cluster.root("scontrol show node n1"), "AvailableFeatures=fast");
        cluster.root("scontrol update node=n3 state=drain reason=later");
        assert_runs_steps_on_both(&cluster);
        cluster.root("scontrol update node=n3 state=resume");
        await_idle(&cluster, "n3");
        // With this TreeWidth, the first node forwards each launch and each end to the others.
        let all = "srun -Q -N3 sh -c 'echo $SLURMD_NODENAME' | sort";
        assert_eq!(cluster.alice(&format!("{all}; srun -Q -w n1,n3 true")).ok(), "n1\nn2\nn3");
        ["n1", "n2", "n3"].iter().for_each(|name| await_idle(&cluster, name));
        assert_eq!(
            cluster.alice("srun -Q -w n1 printenv SLURM_CONF").ok(),
            "/var/lib/slurm/n1/conf-cache/slurm.conf"
        );
    }
}

fn a_configless_node_follows_its_controller_and_recovers_without_it() {
    let files = &[("before", "#!/bin/sh\necho one > /tmp/from\n")];
    let mut cluster = Cluster::with(&Layout { is_configless: true, files, ..Layout::default() });
    cluster.root(&format!(
        "cd {CONTROLLERS_DIRECTORY}; chmod +x before; echo Prolog=before >> slurm.conf"
    ));
    cluster.stop("slurmctld", SIGTERM);
    cluster.start_controller();
    cluster.start_node_with("n1", SERVER);
    await_idle(&cluster, "n1");
    assert_eq!(cluster.root("readlink /run/slurm/conf"), "/var/lib/slurm/n1/conf-cache");
    let says = |cluster: &Cluster, word| {
        until(word, || cluster.alice("srun -Q cat /tmp/from").out.trim() == word)
    };
    says(&cluster, "one");
    cluster
        .root(&format!("sed -i s/one/two/ {CONTROLLERS_DIRECTORY}/before; scontrol reconfigure"));
    says(&cluster, "two");

    let id = cluster.occupy("alice", "", "", "echo finished");
    cluster.stop("slurmctld", SIGTERM);
    cluster.stop("n1", SIGKILL);
    cluster.root(&format!("sed -i s/two/three/ {CONTROLLERS_DIRECTORY}/before"));
    cluster.start_node_with("n1", SERVER);
    assert_has(cluster.log("n1"), "going on as at the last start");
    assert_eq!(cluster.report("n1", id)["state"], "RUNNING");
    cluster.fixture.open_gate(id);
    cluster.start_controller();
    cluster.assert_completes(id, "ready\nfinished");
    says(&cluster, "three");
}

fn dns_names_the_controller() {
    let mut cluster = Cluster::with(&Layout { is_configless: true, ..Layout::default() });
    let missing = cluster.ask_node("n1", "doctor --slurmd");
    assert_has(missing.out, "no DNS SRV record _slurmctld._tcp");
    cluster.root(
        "rm /etc/resolv.conf; printf 'nameserver 127.0.0.1\nsearch lab\n' > /etc/resolv.conf",
    );
    let records =
        "--srv-host=_slurmctld._tcp.lab,ctl,6817,10 --srv-host=_slurmctld._tcp.lab,ctl,1,0";
    cluster.start(
        "dns",
        "root",
        &format!("dnsmasq -d --no-resolv --listen-address=127.0.0.1 --bind-interfaces {records}"),
    );
    until("dnsmasq listens", || cluster.log("dns").contains("started"));
    cluster.start_node_with("n1", "");
    await_idle(&cluster, "n1");
    assert_eq!(cluster.alice("srun -Q echo ran").ok(), "ran");
}

fn a_dynamic_node_offers_its_gpus() {
    let files = &[("gres.conf", "AutoDetect=nvml\n")];
    let layout = Layout {
        is_configless: true,
        is_dynamic: true,
        files,
        gpus: Some(""),
        ..Layout::default()
    };
    let mut cluster = Cluster::with(&layout);
    let hardware = cluster.ask_node("n1", "slurmd -C").ok();
    let line = hardware.lines().next().unwrap();
    assert!(line.starts_with("NodeName=ctl CPUs=") && line.contains(" Gres=gpu:"), "{hardware}");
    let theirs = cluster.root("slurmd -C");
    assert_eq!(line.split(" Gres").next(), theirs.lines().next());
    let listed = cluster.ask_node("n1", &format!("slurmd -G {SERVER} -Z")).ok();
    assert_eq!(listed.matches("Gres Name=gpu Type=").count(), 3, "{listed}");

    join_dynamically(&mut cluster, 1, "");
    assert_eq!(cluster.alice("srun -Q --gres gpu:2 printenv SLURM_GPUS_ON_NODE").ok(), "2");
}

fn a_future_node_takes_the_name_that_it_is_given() {
    let mut cluster = Cluster::with(&Layout {
        slurm_conf: "Include more.conf\n",
        files: &[("more.conf", "")],
        ..Layout::default()
    });
    let hardware = cluster.root("slurmd -C");
    let shape = hardware.split_once(' ').unwrap().1.split(" RealMemory").next().unwrap();
    let future = |name, port| {
        format!("NodeName={name} {shape} RealMemory=900 Port={port} Features={name} State=FUTURE\n")
    };
    cluster.write("/etc/slurm/more.conf", &(future("slow", 7005) + &future("fast", 7006)));
    cluster.stop("slurmctld", SIGTERM);
    cluster.start_controller();
    cluster.start_node_with("n9", "-Ffast");
    await_idle(&cluster, "fast");
    assert_eq!(cluster.alice("srun -Q -C fast printenv SLURMD_NODENAME").ok(), "fast");

    let id = cluster.occupy("alice", "-C fast", "", "srun echo step");
    cluster.stop("n9", SIGKILL);
    cluster.start_node_with("n9", "-Ffast");
    cluster.fixture.open_gate(id);
    cluster.assert_completes(id, "ready\nstep");
}

fn a_key_set_is_used_before_a_key() {
    let mut cluster =
        Cluster::with(&Layout { has_key: true, absent: &["n1"], ..Layout::default() });
    let key = |id: &str, more| {
        format!(
            r#"{{"alg": "HS256", "kty": "oct", "kid": "{id}", "k": "{}"{more}}}"#,
            id.repeat(11)
        )
    };
    let set = |keys: [String; 2]| format!(r#"{{"keys": [{}]}}"#, keys.join(","));
    let install = |cluster: &Cluster, keys| {
        cluster.write("/etc/slurm/slurm.jwks", &set(keys));
        cluster.root("chown slurm /etc/slurm/slurm.jwks; chmod 600 /etc/slurm/slurm.jwks");
    };
    // In the middle of a rotation, the two sign with different keys.
    install(&cluster, [key("olde", ""), key("news", r#", "use": "default""#)]);
    cluster.stop("slurmctld", SIGTERM);
    cluster.start_controller();
    install(&cluster, [key("olde", ""), key("news", "")]);
    cluster.start_node("n1");
    await_idle(&cluster, "n1");
    assert_eq!(cluster.alice("srun -Q echo ran").ok(), "ran");

    // The daemon signs for a step's relay, which waits for it.
    let task = "[ $SLURM_PROCID = 1 ] && exec sleep 600; echo ready; until [ -e go ]; do sleep .1; done; exit 3";
    let id = cluster.sbatch("alice", "-n2", &format!("srun -Q -K sh -c '{task}'"));
    cluster.await_output(id, "ready");
    cluster.stop("n1", SIGTERM);
    cluster.root("touch go; sleep 3");
    cluster.start_node("n1");
    assert_has(cluster.ending(id), "FAILED");

    cluster.root("chmod o+r /etc/slurm/slurm.jwks");
    assert_has(cluster.ask_node("n1", "doctor --slurmd").out, "every user may open it");
}
