//! Finds this node's `NodeName` line, or writes it for a dynamic node.

use std::sync::OnceLock;

use anyhow::ensure;

use crate::topology::{Socket, Topology};
use jobfence_slurm_proto::conf::{Document, Line, Nodes, Shape};
use jobfence_types::CpuSet;
use jobfence_types::config::{Config, Dynamic};

const SHAPE_KEYS: [&str; 7] =
    ["CPUs", "Procs", "Boards", "Sockets", "SocketsPerBoard", "CoresPerSocket", "ThreadsPerCore"];

/// The node's CPUs and memory, for use before the daemon has opened the node.
pub struct Hardware {
    pub shape: Shape,
    pub memory_mib: u64,
}

impl Hardware {
    pub fn cpus(config: &Config) -> std::io::Result<CpuSet> {
        // The first reading is kept, since core specialisation narrows the daemon's affinity later.
        static USABLE: OnceLock<CpuSet> = OnceLock::new();
        let present = jobfence_sys::affinity(nix::unistd::getpid())?;
        Ok(config.node.cpus.as_ref().unwrap_or(USABLE.get_or_init(|| present)).clone())
    }

    pub fn read(config: &Config, socket: Socket) -> anyhow::Result<Self> {
        Ok(Self {
            shape: Topology::read(&Self::cpus(config)?, socket)?.shape(),
            memory_mib: nix::sys::sysinfo::sysinfo()?.ram_total() >> 20,
        })
    }
}

/// `parameters` are the words of `SlurmdParameters`.
pub fn socket_of(parameters: &[String]) -> Socket {
    let has = |word: &str| parameters.iter().any(|it| it.eq_ignore_ascii_case(word));
    match (has("l3cache_as_socket"), has("numa_node_as_socket")) {
        (true, _) => Socket::L3Cache,
        (_, true) => Socket::NumaNode,
        _ => Socket::Package,
    }
}

/// The line of a node that no file lists: what `--conf` gives, and the hardware for the rest.
fn describe(config: &Config, name: &str, socket: Socket) -> anyhow::Result<Line> {
    let given = Line::parse("--conf", config.slurm.flags.node_keys.as_deref().unwrap_or_default())?;
    ensure!(given.get("NodeName").is_none(), "--conf: give the node's name with -N");
    let Hardware { shape, memory_mib } = Hardware::read(config, socket)?;
    let mut line =
        Line { place: given.place.clone(), pairs: vec![("NodeName".into(), name.into())] };
    if SHAPE_KEYS.iter().all(|key| given.get(key).is_none()) {
        line.pairs.extend(Line::parse("", &shape.to_string())?.pairs);
    }
    if given.get("RealMemory").is_none() {
        line.pairs.push(("RealMemory".into(), memory_mib.to_string()));
    }
    line.pairs.extend(given.pairs);
    Ok(line)
}

/// Also returns the line of a node that describes itself: one with `-Z`, or with `-F` until it has been given a name.
pub fn read(
    config: &Config,
    main: &Document,
    port: u16,
    host: &str,
    socket: Socket,
) -> anyhow::Result<(Nodes, Option<Line>)> {
    let name = config.slurm.given_name.as_deref().or(config.node.name.as_deref());
    let describes_itself = match config.slurm.flags.dynamic {
        Some(Dynamic::Normal) => true,
        Some(Dynamic::Future(_)) => config.slurm.given_name.is_none(),
        None => false,
    };
    if !describes_itself {
        return Ok((Nodes::read(&main.lines, port, name, host)?, None));
    }
    let name = name.unwrap_or(host.split('.').next().unwrap_or(host));
    let line = describe(config, name, socket)?;
    let lines = [std::slice::from_ref(&line), &main.lines].concat();
    Ok((Nodes::read(&lines, port, Some(name), host)?, Some(line)))
}
