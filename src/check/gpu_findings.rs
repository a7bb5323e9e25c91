//! The GPU checks of `doctor`.

use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use super::finding::{Finding, Grade};
use jobfence_gpu::Fabric;
use jobfence_node::Inventory;
use jobfence_types::Level;
use jobfence_types::config::Config;

const RESET_ADVICE: &str =
    "see `nvidia-smi -q` and the kernel's log; drain the node before you reset the card or reboot";

pub(super) fn gpu_findings(config: &Config, inventory: &Inventory) -> Vec<Finding> {
    let mut findings = cards_and_shares(config, inventory);
    let unready = inventory.all().into_iter().find(|known| known.card.fabric != Fabric::Ready);
    findings.extend(unready.and_then(|known| {
        Some(Finding::lacking(
            "NVLink fabric",
            Grade::Gap,
            format!("GPU {} is withheld: {}", known.card.gpu.minor, known.card.unusable_reason()?),
            "start nvidia-fabricmanager, of the driver's version; if CUDA works without it, set gpu.require_fabric = false",
        ))
    }));
    let ailing = inventory.all().into_iter().filter_map(|known| {
        Some(format!(
            "GPU {} is withheld: {}",
            known.card.gpu.minor,
            known.card.health_problem.as_ref()?
        ))
    });
    findings.extend(
        ailing.map(|detail| Finding::lacking("GPU health", Grade::Gap, detail, RESET_ADVICE)),
    );
    findings.extend(lacks_fabric_manager().then(|| {
        Finding::lacking(
            "NVLink fabric",
            Grade::Gap,
            "the node has NVSwitches and no Fabric Manager runs, so CUDA will fail with error 802",
            "start nvidia-fabricmanager, of the driver's version",
        )
    }));
    let is_device = |path: &Path| path.metadata().is_ok_and(|it| it.file_type().is_char_device());
    let missing = config.gpu.allowed_devices.iter().filter(|path| !is_device(path));
    findings.extend(missing.map(|path| {
        Finding::lacking(
            "GPU devices",
            Grade::Gap,
            format!(
                "{path:?} of gpu.allowed_devices is no character device, so jobs do not get it"
            ),
            "create the node at boot, or correct the path",
        )
    }));
    findings
}

/// Looks for the process, since cards before Hopper do not report the fabric's state.
fn lacks_fabric_manager() -> bool {
    // The kernel cuts a process's name to 15 bytes.
    let is_manager = |process: procfs::process::Process| {
        process.stat().is_ok_and(|stat| stat.comm == "nv-fabricmanage")
    };
    std::fs::read_dir("/proc/driver/nvidia-nvswitch/devices")
        .is_ok_and(|mut all| all.next().is_some())
        && procfs::process::all_processes().is_ok_and(|all| !all.flatten().any(is_manager))
}

fn cards_and_shares(config: &Config, inventory: &Inventory) -> Vec<Finding> {
    let offer = inventory.offer(&config.gpu, true);
    let mut findings = vec![match (&inventory.problem, &inventory.driver_version) {
        (None, Some(driver)) => {
            Finding::ok("GPUs", format!("{}; driver {driver}", offer.describe()))
        }
        (problem, _) => Finding::lacking(
            "GPUs",
            Grade::Gap,
            problem.clone().unwrap_or_default(),
            match inventory.driver_version {
                Some(_) => RESET_ADVICE,
                None => "if the node has GPUs, get `nvidia-smi` working, or set gpu.nvml_library",
            },
        ),
    }];
    let whole = offer.cards.iter().filter(|card| card.slices.is_none());
    let Some(weakest) = whole.map(|card| &card.gpu).min_by_key(|gpu| gpu.share_level) else {
        return findings;
    };
    let gap = |check, detail: String, fix: &str| Finding::lacking(check, Grade::Gap, detail, fix);
    findings.push(match weakest.share_level {
        Level::None if weakest.memory_bytes.0 == 0 => Finding::ok(
            "GPU shares",
            format!("GPU {} has no memory of its own, so jobs get it whole", weakest.minor),
        ),
        Level::None => gap(
            "GPU shares",
            format!("GPU {} is not shared, because of its compute mode", weakest.minor),
            &format!(
                "unless that mode is wanted, run `nvidia-smi --id={} --compute-mode=DEFAULT`",
                weakest.uuid
            ),
        ),
        Level::Watched => gap(
            "GPU shares",
            "level watched; the driver keeps no limit for each cgroup".to_owned(),
            "use driver 615 or later, as root, with the dmem or misc controller; or MIG mode",
        ),
        level => Finding::ok("GPU shares", format!("level {level}")),
    });
    findings.extend(config.gpu.mps.then(|| match &inventory.mps_control {
        Some(control) => {
            Finding::ok("MPS", format!("each share gets its own {}", control.display()))
        }
        None => gap(
            "MPS",
            format!(
                "{} is not installed, so shares have no MPS daemon",
                config.gpu.mps_control.display()
            ),
            "install the driver's MPS package (Debian: nvidia-cuda-mps), or set gpu.mps_control",
        ),
    }));
    findings
}
