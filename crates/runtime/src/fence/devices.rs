//! The BPF device filter, which lets a job open its own GPUs' device nodes and no other NVIDIA node.
//! Access to all other devices, including InfiniBand, is unchanged.

use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use nix::sys::stat::{major, minor};

use super::cgroup::{Cgroup, Error, Result, read_file};
use super::device_program::{NVIDIA_MAJOR, Rule, assemble};
use super::{FencePlan, Imex, nvidia_caps};
use jobfence_sys as sys;
use jobfence_types::{Gpu, Slice};

const MODESET_MINOR: u32 = 254;
const CONTROL_MINOR: u32 = 255;
const IMEX_DRIVER: &str = "nvidia-caps-imex-channels";
const NVIDIA_VENDOR: &str = "0x10de";

/// A `/dev/dri` node of an NVIDIA card, through which the card can be reached too.
struct RenderNode {
    pci_address: String,
    major: u32,
    minor: u32,
}

pub(super) fn is_attached(cgroup: &Cgroup) -> Result<bool> {
    has_filter(&cgroup.open()?)
        .map_err(|cause| Error::new("list the device filters of", &cgroup.0, cause))
}

pub(super) fn has_filter(cgroup: &fs::File) -> io::Result<bool> {
    Ok(sys::count_device_programs(cgroup.as_fd())? > 0)
}

/// Attaches the filter, and checks that it is there.
pub(super) fn apply(cgroup: &Cgroup, plan: &FencePlan) -> Result<()> {
    let (own, slices) = (&plan.gpus[..], &plan.slices[..]);
    // NVIDIA's other majors are assigned dynamically each time the driver loads.
    let drivers = read_file("/proc/devices")?;
    let mut rules = slice_rules(&drivers, own, slices)?;
    // Render nodes are not restricted to a MIG slice, so a job with slices gets none.
    let rendered = if slices.is_empty() { own } else { &[] };
    rules.extend(render_rules(&render_nodes(), rendered));
    if !own.is_empty() {
        rules.extend(plan.allowed_devices.iter().filter_map(|path| allowing(path)));
        rules.extend(imex_rule(&drivers, plan.imex));
    }
    rules.extend(card_rules(&drivers, own));
    let directory = cgroup.open()?;
    let attach = || {
        sys::attach_device_program(
            directory.as_fd(),
            sys::load_device_program(&assemble(&rules))?.as_fd(),
        )?;
        match sys::count_device_programs(directory.as_fd())? {
            0 => Err(io::Error::other("it is not there afterwards")),
            _ => Ok(()),
        }
    };
    attach().map_err(|cause| Error::new("attach the device filter to", &cgroup.0, cause))
}

/// The device nodes that a container needs for these cards or slices. `allowed` are further ones, as for a job.
pub fn device_nodes(gpus: &[Gpu], slices: &[Slice], allowed: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let caps = slice_rules(&read_file("/proc/devices")?, gpus, slices)?;
    let caps = caps.iter().filter_map(|rule| rule.minor).map(nvidia_caps::path_of);
    let cards = gpus.iter().map(|gpu| format!("/dev/nvidia{}", gpu.minor).into());
    let common = ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"].map(PathBuf::from);
    let common = common.into_iter().chain(allowed.iter().cloned());
    Ok(cards.chain(caps).chain(common.filter(|path| allowing(path).is_some())).collect())
}

pub(super) fn imex_major() -> Result<Option<u32>> {
    Ok(major_of(&read_file("/proc/devices")?, IMEX_DRIVER))
}

fn major_of(proc_devices: &str, driver: &str) -> Option<u32> {
    character_drivers(proc_devices).find(|(_, name)| *name == driver).map(|(major, _)| major)
}

/// A rule that allows this node. `None` if it is missing, which `doctor` reports, or is a card's `/dev/nvidiaN`.
fn allowing(path: &Path) -> Option<Rule> {
    let number = fs::metadata(path).ok().filter(|found| found.file_type().is_char_device())?.rdev();
    let (major, minor) = (major(number).try_into().ok()?, minor(number).try_into().ok());
    let is_a_card = major == NVIDIA_MAJOR && minor < Some(MODESET_MINOR);
    (!is_a_card).then_some(Rule { allow: true, major, minor })
}

/// Later filters can only deny more, so the job's first filter allows all channels until its channel is known.
fn imex_rule(proc_devices: &str, imex: Imex) -> Option<Rule> {
    let minor = match imex {
        Imex::Any => None,
        Imex::Own(channel) => channel,
        Imex::Denied => return None,
    };
    Some(Rule { allow: true, major: major_of(proc_devices, IMEX_DRIVER)?, minor })
}

/// The major and driver name of each character device in `/proc/devices`.
fn character_drivers(proc_devices: &str) -> impl Iterator<Item = (u32, &str)> {
    proc_devices.lines().take_while(|line| !line.starts_with("Block")).filter_map(|line| {
        let (major, name) = line.trim().split_once(' ')?;
        Some((major.parse().ok()?, name))
    })
}

fn slice_rules(proc_devices: &str, own: &[Gpu], slices: &[Slice]) -> Result<Vec<Rule>> {
    if slices.is_empty() {
        return Ok(Vec::new());
    }
    let major = major_of(proc_devices, "nvidia-caps").ok_or_else(|| {
        Error::new("find nvidia-caps in", "/proc/devices", io::ErrorKind::NotFound.into())
    })?;
    let minors = nvidia_caps::create_slice_nodes(major, own, slices)?;
    Ok(minors.into_iter().map(|minor| Rule { allow: true, major, minor: Some(minor) }).collect())
}

fn card_rules(proc_devices: &str, own: &[Gpu]) -> Vec<Rule> {
    let drivers = character_drivers(proc_devices);
    let minors = own.iter().map(|gpu| gpu.minor).chain(own.first().map(|_| CONTROL_MINOR));
    let mut rules: Vec<Rule> =
        minors.map(|minor| Rule { allow: true, major: NVIDIA_MAJOR, minor: Some(minor) }).collect();
    rules.push(Rule { allow: false, major: NVIDIA_MAJOR, minor: None });
    for (major, name) in
        drivers.filter(|(major, name)| name.starts_with("nvidia") && *major != NVIDIA_MAJOR)
    {
        // Jobs need unified memory and GPUDirect Storage. Other capability nodes and NVSwitches are for admins.
        rules.push(Rule {
            allow: matches!(name, "nvidia-uvm" | "nvidia-fs") && !own.is_empty(),
            major,
            minor: None,
        });
    }
    rules
}

fn render_rules(nodes: &[RenderNode], own: &[Gpu]) -> Vec<Rule> {
    let rule = |node: &RenderNode| {
        let allow = own.iter().any(|gpu| gpu.pci_address == node.pci_address);
        Rule { allow, major: node.major, minor: Some(node.minor) }
    };
    nodes.iter().map(rule).collect()
}

fn render_nodes() -> Vec<RenderNode> {
    // Connectors have no device number, and a host may have no `/sys/class/drm` at all.
    let node = |entry: fs::DirEntry| {
        let path = entry.path();
        read_file(path.join("device/vendor")).ok().filter(|vendor| vendor == NVIDIA_VENDOR)?;
        let number = read_file(path.join("dev")).ok()?;
        let (major, minor) = number.split_once(':')?;
        let pci_address =
            fs::read_link(path.join("device")).ok()?.file_name()?.to_str()?.to_owned();
        Some(RenderNode { pci_address, major: major.parse().ok()?, minor: minor.parse().ok()? })
    };
    fs::read_dir("/sys/class/drm").into_iter().flatten().flatten().filter_map(node).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const DEVICES: &str = "Character devices:\n  1 mem\n195 nvidia\n195 nvidiactl\n226 drm\n231 infiniband_verbs\n\
                           508 nvidia-uvm\n511 nvidia-caps\n\nBlock devices:\n231 nvidia-lookalike";

    #[test]
    fn a_job_gets_its_own_nodes_and_what_is_not_nvidias() {
        let render_nodes = [(1, 128), (2, 129)].map(|(card, minor)| RenderNode {
            pci_address: Gpu::sample(card, "", "").pci_address,
            major: 226,
            minor,
        });
        let allowed = |own: &[Gpu]| {
            let mut rules = card_rules(DEVICES, own);
            rules.extend(render_rules(&render_nodes, own));
            let nodes = [
                (195, 1),
                (195, 2),
                (195, 254),
                (195, 255),
                (508, 0),
                (511, 1),
                (226, 128),
                (226, 129),
                (226, 130),
                (231, 192),
            ];
            let is_allowed = |(major, minor): &(u32, u32)| {
                rules
                    .iter()
                    .find(|rule| rule.major == *major && rule.minor.is_none_or(|own| own == *minor))
                    .is_none_or(|rule| rule.allow)
            };
            nodes.into_iter().filter(is_allowed).collect::<Vec<_>>()
        };
        assert_eq!(allowed(&[]), [(226, 130), (231, 192)]);
        assert_eq!(
            allowed(&[Gpu::sample(2, "", "")]),
            [(195, 2), (195, 255), (508, 0), (226, 129), (226, 130), (231, 192)]
        );
    }
}
