//! Messages about the node itself.

use super::codec::{Bare, Bitmap, Blob, List, Malformed, Rest, Short, Text, Wire, record};
use super::credential::StepName;
use super::frame::Address;
use super::numbers::NONE;
use super::version::Version::{self, V43, V44, V45};

const GRES_MARKER: u32 = 0x438a_34d4;

record! {
    Registration {
        now: i64, agent_started: i64, status: u32,
        extra: Text, active_features: Text, available_features: Text,
        host: Text, instance_id: Text, instance_type: Text, node: Text,
        architecture: Text, reserved_cpus: Text, reserved_mib: u64 where V43..,
        os: Text, parameters: Text where V44..,
        cpus: u16, boards: u16, sockets: u16, cores_per_socket: u16, threads_per_core: u16,
        memory_mib: u64, disk_mib: u32, uptime: u32, config_hash: u32, load: u32, free_mib: u64,
        running: Vec<StepName>, flags: u16,
        gres_length: u32, gres: Bare<Blob> [u32::from(gres_length > 0)],
        energy: Energy, release: Text, dynamic_kind: u8, dynamic_config: Text, dynamic_feature: Text,
    }

    GresList { version: u16, records: Short<GresRecord> }

    GresRecord {
        marker: u32, amount: u64, cpu_count: u32, flags: u32, id: u32,
        near_cores: Text, links: Text, name: Text, model: Text, device_id: Text,
    }

    Energy { base: u64, mean_watts: u32, used: u64, watts: u32, previous: u64, polled: i64, started: i64 }

    Registered { resource_count: u32, resources: Bare<Resource> [resource_count], node: Text }

    Resource { seconds: u64, amount: u64, id: u32, name: Text, kind: Text }

    Pong { load: u32, free_mib: u64, node: Text where V45.. }

    Reboot { features: Text, flags: u16, next_state: u32, nodes: Text, action: Text where V45.., reason: Text }

    /// The program gets a file that holds `file`, whose path is in the variable `variable`.
    PowerAction { name: Text, file: Text, variable: Text }

    /// What `scontrol show slurmd` prints.
    DaemonStatus {
        started: i64, last_request: i64, log_level: u16,
        cpus: u16, boards: u16, sockets: u16, cores_per_socket: u16, threads_per_core: u16,
        memory_mib: u64, disk_mib: u32, pid: u32, node: Text, log_file: Text, steps: Text, release: Text,
    }

    ConfigRequest { flags: u32, port: u16 where V43.. }

    ConfigFiles { files: List<ConfigFile>, spool: Text }

    ConfigFile { exists: u8, is_executable: u8, name: Text, text: Text }

    /// The addresses of nodes that `slurm.conf` may not list. A request has only `nodes`.
    NodeAddresses { addresses: Vec<Address>, count: u32, nodes: Text }

    EnergyReply { node: Text, sensors: Short<Energy> }

    NodeUpdate {
        certificate: Text, comment: Text, cpu_bind: u32,
        extra: Text, features: Text, active_features: Text, gres: Text,
        instance_id: Text, instance_type: Text, address: Text, host: Text,
        nodes: Text, state: u32, power_action: Text where V45.., reason: Text,
        resume_after: u32, topology: Text where V43.., weight: u32,
    }

    NodeQuery { node: Text, flags: u16 }

    /// Only the first fields are decoded. The drain reason is one of the strings in `rest`.
    NodeState {
        count: u32, updated: i64, hidden: Bitmap,
        node: Text, host: Text, address: Text, broadcast_address: Text,
        certificate_flags: u16 where V43.., port: u16,
        next_state: u32, state: u32, rest: Rest,
    }
}

impl Registration {
    /// Sets the flag that requests a `Registered` reply, the only sign that slurmctld accepted the registration.
    pub fn with_gres(version: Version, gres: &GresList) -> Self {
        let blob = super::codec::encode(version, gres);
        let gres_length = u32::try_from(blob.len()).unwrap_or(u32::MAX);
        Self {
            config_hash: NONE,
            flags: 0x2,
            gres_length,
            gres: Bare(vec![Blob(blob)]),
            ..Self::default()
        }
    }
}

impl GresRecord {
    pub fn named(name: &str) -> Self {
        Self { marker: GRES_MARKER, id: Self::id_of(name), name: name.into(), ..Self::default() }
    }

    pub fn id_of(name: &str) -> u32 {
        name.bytes()
            .zip([0, 8, 16, 24].into_iter().cycle())
            .fold(0, |id: u32, (byte, shift)| id.wrapping_add(u32::from(byte) << shift))
    }
}

impl Resource {
    pub const CPU: u32 = 1;
    pub const MEMORY: u32 = 2;
    pub const ENERGY: u32 = 3;
    pub const DISK: u32 = 6;
    pub const VIRTUAL_MEMORY: u32 = 7;
    pub const PAGE_FAULTS: u32 = 8;

    /// The TRES with which every cluster's list starts.
    pub fn standard() -> Vec<Self> {
        let kinds = ["cpu", "mem", "energy", "node", "billing", "fs", "vmem", "pages"];
        let name = |id| if id == Self::DISK { "disk".into() } else { Text::default() };
        (1..)
            .zip(kinds)
            .map(|(id, kind)| Self { id, kind: kind.into(), name: name(id), ..Self::default() })
            .collect()
    }
}

impl NodeUpdate {
    pub fn new(node: &str, state: u32, reason: Option<&str>) -> Self {
        let reason = reason.map(Text::from).unwrap_or_default();
        Self {
            nodes: node.into(),
            state,
            reason,
            resume_after: NONE,
            weight: NONE,
            ..Self::default()
        }
    }
}

impl NodeQuery {
    /// A query that finds the node even if its partition is hidden.
    pub fn of(node: &str) -> Self {
        Self { node: node.into(), flags: 0x1 }
    }
}

impl NodeState {
    pub fn mentions(&self, text: &str) -> bool {
        self.rest.0.windows(text.len().max(1)).any(|window| window == text.as_bytes())
    }
}
