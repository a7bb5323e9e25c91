//! `--container`, with a real rootless crun.

use crate::harness::{Cluster, Layout, assert_has, until};

tests![tasks_run_in_the_bundle_and_leave_nothing];

const CRUN: &str = "sh /etc/slurm/crun --cgroup-manager=disabled --root=/tmp/crun.%U";
/// crun refuses a machine that has both cgroup versions, even when told to use neither. There it is shown only one.
const CRUN_SCRIPT: &str = r#"test -d /sys/fs/cgroup/unified || exec crun "$@"
exec unshare -cm --keep-caps sh -c 'mount -t tmpfs none /sys/fs/cgroup/unified && exec crun "$@"' crun "$@""#;

fn oci_conf(start: &str) -> String {
    let id = "%n.%u.%j.%s.%t";
    let commands = format!(
        "{start}\nRunTimeQuery=\"CRUN state ID\"\nRunTimeKill=\"CRUN kill ID KILL\"\nRunTimeDelete=\"CRUN delete --force ID\""
    );
    format!(
        "EnvExclude=\"^(SECRET|SLURM_CONF)=\"\n{}",
        commands.replace("CRUN", CRUN).replace("ID", id)
    )
}

/// Its root has the machine's `/usr`, and a file of its own.
const BUNDLE: &str = r#"mkdir -p "my bundle"/rootfs/usr; cd "my bundle"; ln -s usr/{bin,lib,lib64} rootfs; echo inside > rootfs/marker
    python3 - <<'END'
import json, os
mapping = [{"containerID": 0, "hostID": os.getuid(), "size": 1}]
mounts = [{"destination": path, "source": path, "options": ["rbind"]} for path in ("/usr", "/dev", "/proc")]
linux = {"namespaces": [{"type": "user"}, {"type": "mount"}], "uidMappings": mapping, "gidMappings": mapping}
process = {"user": {"uid": 0, "gid": 0}, "cwd": "/", "env": ["PATH=/usr/bin", "OWN=bundle"]}
json.dump({"ociVersion": "1.0.0", "root": {"path": "rootfs"}, "process": process, "mounts": mounts, "linux": linux}, open("config.json", "w"))
END"#;

fn tasks_run_in_the_bundle_and_leave_nothing() {
    let starts = [
        "RunTimeRun=\"CRUN run -b %b ID\"",
        "RunTimeCreate=\"CRUN create -b %b ID\"\nRunTimeStart=\"CRUN start ID\"",
    ];
    for start in starts {
        let files = [("oci.conf", &*oci_conf(start)), ("crun", CRUN_SCRIPT)];
        let cluster = Cluster::with(&Layout {
            files: &files,
            gpus: Some(""),
            node: "Gres=gpu:1,mps:100",
            ..Layout::default()
        });
        cluster.alice(BUNDLE).ok();
        let option = "--container \"$PWD/my bundle\"";
        let inside = "echo $SLURM_PROCID $(cat /marker) $OWN $SECRET \"$0\"; test -d $CUDA_MPS_PIPE_DIRECTORY && exit 3";
        let ran = cluster.alice(&format!("SECRET=x srun -Q -n2 --gres=mps:50 {option} sh -c '{inside}' \"it's \\$0\" > out; echo $?; sort out"));
        assert_eq!(ran.out, "3\n0 inside bundle it's $0\n1 inside bundle it's $0\n", "{}", ran.err);
        let id = cluster.sbatch(
            "alice",
            option,
            "cat /marker; trap 'echo saved; exit 0' USR1; echo ready; while :; do sleep .1; done",
        );
        cluster.await_output(id, "ready");
        cluster.root(&format!("scancel -b -s USR1 {id}"));
        cluster.assert_completes(id, "inside\nready\nsaved");
        let id = cluster.sbatch("alice", &format!("{option} --mem 64"), "exec tail /dev/zero");
        assert_eq!(cluster.ending(id), "OUT_OF_MEMORY 0:125");
        let id = cluster.sbatch(
            "alice",
            "",
            &format!("srun {option} sh -c 'echo ready; exec sleep 600'"),
        );
        cluster.await_output(id, "ready");
        cluster.root(&format!("scancel -s KILL {id}.0"));
        cluster.ending(id);
        until("crun has no container left", || cluster.root("ls /tmp/crun.1001").is_empty());
        assert_has(
            cluster.alice("srun --container /tmp true").err,
            "cannot read the container's /tmp/config.json",
        );
    }
}
