//! Jobs inside conda-forge's Apptainer.

use crate::harness::User::{Alice, Root};
use crate::harness::{Fixture, Report, RunExt, apptainer, assert_has, slurm_root};

tests![a_share_holds_inside_apptainer, each_command_runs_in_a_container_image];

/// Makes `../apptainer`, and `../image` as a directory.
fn install_apptainer(fixture: &Fixture) {
    // The cache is in root's home, which the user cannot enter. Any Debian root will do as the image.
    let install = r#"mkdir ../image && for part in "$0 ../apptainer" "$1/usr ../image/usr"; do
        cp -al $part 2> /dev/null || cp -a $part; done && cp -a "$1"/{bin,lib,lib64,etc} ../image
        mkdir ../image/{proc,sys,dev,tmp,run,var,var/tmp,mnt}"#;
    fixture
        .shell(Root, "exec bash -ec \"$0\" \"$@\"")
        .arg(install)
        .arg(apptainer())
        .arg(slurm_root())
        .run()
        .ok();
}

fn a_share_holds_inside_apptainer() {
    let mut fixture = Fixture::with_gpus_only("");
    install_apptainer(&fixture);
    fixture.configure("[gpu]\ntimeout = 8\nmps_memory = \"64M\"");
    fixture.start_daemon();
    let run = |outside: &str, options: &str, inside: &str| {
        let apptainer =
            format!("../apptainer/bin/apptainer --silent exec --bind $PWD {options} ../image");
        let share = "--cpus 1 --mem 256M --gpus t4:1 --gpu-mem 2G --env HOME=$PWD";
        fixture.run(Alice, &format!("{share} {outside} -- {apptainer} sh -c '{inside}'"))
    };
    for options in ["", "--cleanenv"] {
        // Only MPS refuses; outside it, the watchdog would kill.
        let (ran, report) =
            run("", options, "echo $XLA_PYTHON_CLIENT_MEM_FRACTION; ./workload 4000 sleep 9");
        assert_eq!(ran.out, "0.1000\n", "{ran:#?}");
        assert_has(&ran.err, "CUDA error 2");
        report.assert_ended("FAILED", "code 1");
        let (_, report) = run("", options, "./workload 1436 ./workload 1436 sleep 600");
        report.assert_ended("OUT_OF_MEMORY", "of GPU memory");
    }
    let options =
        "--cpus 1 --mem 256M --gpus t4:1 --gpu-mem 2G --env HOME=$PWD --container-image ../image";
    let ran = fixture.sh(
        Alice,
        &format!("PATH+=:$PWD/../apptainer/bin jobfence run {options} -- ./workload 4000 sleep 9"),
    );
    ran.fails(1, "CUDA error 2");
    for name in ["APPTAINER_MOUNT", "SINGULARITY_MOUNT"] {
        let own = format!("--env {name}=type=bind,source=$PWD,destination=/mnt");
        assert_eq!(
            run(&own, "", "ls /mnt/node $CUDA_MPS_PIPE_DIRECTORY/control").0.ok().lines().count(),
            2
        );
    }
}

fn each_command_runs_in_a_container_image() {
    let fixture = Fixture::with_links("");
    install_apptainer(&fixture);
    fixture
        .sh(Root, "echo inside > ../image/marker; mkdir 'my data'; echo mounted > 'my data/file'")
        .ok();
    let sh = |line: &str| {
        let setup = "export HOME=$PWD PATH=$PATH:$PWD/../apptainer/bin; image='--mem 128M --container-image ../image'";
        fixture.sh(Alice, &format!("{setup}; {line}"))
    };
    let look =
        "cat /marker /mnt/file; touch /mnt/new 2> /dev/null; echo $? $A $PWD; touch $TMPDIR/own";
    let options = "$image --container-mounts 'my data:/mnt:ro' --container-env 'A=$(id)'";
    sh(&format!("printf '#!/bin/sh\n%s\n' '{look}' > job.sh")).ok();
    let expected = format!("inside\nmounted\n1 $(id) {}", fixture.work.display());
    for line in [
        format!("jobfence run {options} -- sh job.sh"),
        format!("srun {options} sh job.sh"),
        format!("salloc -Q srun {options} sh job.sh"),
        format!("sbatch -QW -o out {options} job.sh && cat out"),
        format!("jobfence submit -W -o out {options} --script job.sh > /dev/null && cat out"),
    ] {
        assert_eq!(sh(&line).ok(), expected, "{line}");
    }
    assert_eq!(sh("jobfence run $image --container-workdir /usr -- pwd").ok(), "/usr");
    let hosts = "PYTHONPATH=/a PYTHONHOME=/b jobfence run $image --container-env PYTHONHOME -- sh -c 'echo $PYTHONPATH$PYTHONHOME'";
    assert_eq!(sh(hosts).ok(), "/b");
    sh("jobfence run $image -- tail /dev/zero").fails(137, "OUT_OF_MEMORY");
    sh("srun --container-image docker://debian true").fails(1, "nothing is pulled");
    sh("srun --container-mounts /usr true").fails(1, "need --container-image");
    sh("jobfence run $image --env PATH=/nowhere -- true").fails(1, "has no apptainer");
}
