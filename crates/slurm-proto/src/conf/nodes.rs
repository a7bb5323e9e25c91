//! Reads the `NodeName` lines: each node's address, and this node's configured hardware.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, bail, ensure};

use super::syntax::Line;
use crate::hostlist;

#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    pub host: String,
    pub port: u16,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    pub cpus: u16,
    pub boards: u16,
    /// The total over all boards.
    pub sockets: u16,
    pub cores_per_socket: u16,
    pub threads_per_core: u16,
}

impl Shape {
    pub fn of(node: &Line) -> anyhow::Result<Self> {
        let count = |key| anyhow::Ok(node.number::<std::num::NonZeroU16>(key)?.map(u16::from));
        let (cpus, boards) = (count("CPUs")?.or(count("Procs")?), count("Boards")?.unwrap_or(1));
        let (cores_per_socket, threads_per_core) =
            (count("CoresPerSocket")?.unwrap_or(1), count("ThreadsPerCore")?.unwrap_or(1));
        let per_socket = cores_per_socket.saturating_mul(threads_per_core);
        let sockets = count("SocketsPerBoard")?
            .map(|each| each.saturating_mul(boards))
            .or(count("Sockets")?)
            .unwrap_or(cpus.map_or(boards, |cpus| (cpus / per_socket).max(boards)));
        Ok(Self {
            cpus: cpus.unwrap_or(sockets.saturating_mul(per_socket)),
            boards,
            sockets,
            cores_per_socket,
            threads_per_core,
        })
    }
}

impl fmt::Display for Shape {
    /// As keys of a `NodeName` line.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { cpus, boards, sockets, cores_per_socket: cores, threads_per_core: threads } =
            self;
        let sockets = sockets / boards.max(&1);
        write!(
            f,
            "CPUs={cpus} Boards={boards} SocketsPerBoard={sockets} CoresPerSocket={cores} ThreadsPerCore={threads}"
        )
    }
}

pub struct Nodes {
    pub endpoints: BTreeMap<String, Endpoint>,
    pub own_name: String,
    /// This node's line, merged with the `NodeName=DEFAULT` lines before it.
    pub own: Line,
}

impl Nodes {
    /// If `name` is `None`, this node is found by its host name.
    pub fn read(
        lines: &[Line],
        default_port: u16,
        name: Option<&str>,
        host: &str,
    ) -> anyhow::Result<Self> {
        let (mut endpoints, mut defaults, mut own) = (BTreeMap::new(), Vec::new(), None);
        let short_host = host.split('.').next().unwrap_or(host);
        for line in lines.iter().filter(|line| line.starts_with("NodeName")) {
            if line.has_word("NodeName", "DEFAULT") {
                defaults.extend_from_slice(&line.pairs);
                continue;
            }
            let line =
                Line { pairs: [&defaults[..], &line.pairs].concat(), place: line.place.clone() };
            for (node, hostname, endpoint) in
                members(&line, default_port).context(line.place.clone())?
            {
                let is_named = |text: &str| [host, short_host, "localhost"].contains(&text);
                if own.is_none()
                    && name.map_or(is_named(&hostname) || is_named(&node), |name| name == node)
                {
                    own = Some((node.clone(), line.clone()));
                }
                endpoints.insert(node, endpoint);
            }
        }
        let Some((own_name, own)) = own else {
            bail!(
                "no NodeName line has {:?}; give this node's name with -N, or as node.name",
                name.unwrap_or(short_host)
            );
        };
        Ok(Self { endpoints, own_name, own })
    }
}

/// Each node's name, host name and endpoint.
fn members(line: &Line, default_port: u16) -> anyhow::Result<Vec<(String, String, Endpoint)>> {
    let names = hostlist::expand(line.get("NodeName").unwrap_or_default())?;
    ensure!(
        !names.iter().any(|name| name.contains('=')),
        "the quotes of NodeName take in other keys"
    );
    let beside = |key, text: Option<String>, fallback: &[String]| {
        let Some(text) = text else { return Ok(fallback.to_vec()) };
        let values = hostlist::expand(&text)?;
        ensure!(
            values.len() == 1 || values.len() >= names.len(),
            "{key} has {} values for {} nodes",
            values.len(),
            names.len()
        );
        Ok(values.iter().cycle().take(names.len()).cloned().collect::<Vec<_>>())
    };
    let value = |key| line.get(key).map(str::to_owned);
    let hostnames = beside("NodeHostname", value("NodeHostname"), &names)?;
    let addresses = beside("NodeAddr", value("NodeAddr"), &hostnames)?;
    let ports = value("Port").map(|ports| format!("[{}]", ports.trim_matches(['[', ']'])));
    let ports = beside("Port", ports, &vec![default_port.to_string(); names.len()])?;
    let member = |(((name, hostname), host), port): (((String, String), String), String)| {
        Ok((
            name,
            hostname,
            Endpoint { host, port: port.parse().with_context(|| format!("Port={port}"))? },
        ))
    };
    names.iter().cloned().zip(hostnames).zip(addresses).zip(ports).map(member).collect()
}
