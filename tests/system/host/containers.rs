//! A GPU share inside conda-forge's Apptainer.

use crate::harness::User::{Alice, Root};
use crate::harness::{Fixture, Report, RunExt, apptainer, assert_has, slurm_root};

tests![a_share_holds_inside_apptainer];

fn a_share_holds_inside_apptainer() {
    let mut fixture = Fixture::with_gpus_only("");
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
    for name in ["APPTAINER_MOUNT", "SINGULARITY_MOUNT"] {
        let own = format!("--env {name}=type=bind,source=$PWD,destination=/mnt");
        assert_eq!(
            run(&own, "", "ls /mnt/node $CUDA_MPS_PIPE_DIRECTORY/control").0.ok().lines().count(),
            2
        );
    }
}
