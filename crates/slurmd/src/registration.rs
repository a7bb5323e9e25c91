//! Builds the message in which the node registers.

use jiff::Timestamp;
use nix::sys::sysinfo::sysinfo;

use super::site::Site;
use jobfence_slurm_proto::conf::{Line, Shape};
use jobfence_slurm_proto::wire::numbers::dynamic;
use jobfence_slurm_proto::wire::{Pong, Registration, Text, Version};
use jobfence_types::config::Dynamic;

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
pub fn load(node: &str) -> Pong {
    let read = sysinfo()
        .map(|system| ((system.load_average().0 * 100.0) as u32, system.ram_unused() >> 20));
    let (load, free_mib) = read.unwrap_or_default();
    Pong { load, free_mib, node: node.into() }
}

/// What `scontrol show node` gives as the node's version.
pub fn release(version: Version) -> String {
    format!("{} (jobfence {})", version.release(), env!("CARGO_PKG_VERSION"))
}

/// Adds to `start` all that does not depend on the node's jobs. The memory is the configured one.
pub fn describe(
    site: &Site,
    shape: Shape,
    version: Version,
    start: Registration,
) -> anyhow::Result<Registration> {
    let (system, Pong { load, free_mib, node }) = (nix::sys::utsname::uname()?, load(&site.name));
    let os =
        [system.sysname(), system.release(), system.version()].map(|part| part.to_string_lossy());
    let text = |text: Option<&String>| text.map(Text::from).unwrap_or_default();
    let (flags, reserved_cpus) = (&site.flags, site.reserved_cpus());
    let (dynamic_kind, line, feature) = match &flags.dynamic {
        None => (0, None, None),
        Some(Dynamic::Normal) => {
            (dynamic::NORMAL, site.dynamic_line.as_ref().map(Line::to_text), None)
        }
        Some(Dynamic::Future(feature)) => (dynamic::FUTURE, None, feature.as_ref()),
    };
    Ok(Registration {
        now: Timestamp::now().as_second(),
        extra: text(flags.extra.as_ref()),
        host: jobfence_runtime::hooks::node_name().into(),
        instance_id: text(flags.instance_id.as_ref()),
        instance_type: text(flags.instance_type.as_ref()),
        node,
        architecture: system.machine().as_encoded_bytes().into(),
        reserved_cpus: text(
            (!reserved_cpus.is_empty()).then(|| reserved_cpus.to_string()).as_ref(),
        ),
        reserved_mib: site.reserved_mib.into(),
        os: os.join(" ").into(),
        parameters: text(flags.parameters.as_ref()),
        cpus: shape.cpus,
        boards: shape.boards,
        sockets: shape.sockets,
        cores_per_socket: shape.cores_per_socket,
        threads_per_core: shape.threads_per_core,
        memory_mib: site.memory.0 >> 20,
        disk_mib: if site.overrides_hardware { site.disk_mib } else { site.real_disk_mib },
        uptime: u32::try_from(sysinfo()?.uptime().as_secs()).unwrap_or(u32::MAX),
        load,
        free_mib,
        release: release(version).into(),
        dynamic_kind,
        dynamic_config: text(line.as_ref()),
        dynamic_feature: text(feature),
        ..start
    })
}
