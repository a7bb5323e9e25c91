//! What a Slurm cluster gives a node: messages, its configuration, and lists within both.

use std::path::Path;
use std::pin::pin;
use std::task::{Poll, Waker};

use crate::slurmd::binding::{CpuBinding, divide_gpus};
use crate::slurmd::topology::{Socket, Topology};
use jobfence_pmi::Message;
use jobfence_pmi::pmix::{self, PeerMessage};
use jobfence_slurm_proto::conf::{
    Document, MemoryRules, Nodes, Resource, Shape, Statement, authentication, conf_servers,
    controllers, statements,
};
use jobfence_slurm_proto::jwt::{Context, unverified_claims};
use jobfence_slurm_proto::slurm_key::Keys;
use jobfence_slurm_proto::wire::numbers::bind;
use jobfence_slurm_proto::wire::{CredType, Reader, Version, trial};
use jobfence_slurm_proto::{hostlist, lz4, multi_prog, sack};
use jobfence_types::{CpuSet, Uid};

/// A task's requests.
pub fn pmi(mut bytes: &[u8]) {
    // Reading a slice never waits.
    let mut context = std::task::Context::from_waker(Waker::noop());
    while let Poll::Ready(Ok(Some((dialect, request)))) =
        pin!(Message::read(&mut bytes)).poll(&mut context)
    {
        assert!(request.encode(dialect).contains(request.command()));
    }
}

/// What one node's PMIx sends another.
pub fn pmix(bytes: &[u8]) {
    if let Ok(PeerMessage::Data { bytes: data, .. }) = pmix::decode(bytes) {
        assert!(data.len() < bytes.len());
    }
}

/// A packed block of `sbcast`, after the length that it claims.
pub fn lz4(bytes: &[u8]) {
    let Some((length, block)) = bytes.split_first_chunk() else { return };
    let (length, mut unpacked) = (u16::from_be_bytes(*length).into(), Vec::new());
    let result = lz4::unpack(block, &mut unpacked, length);
    assert!(unpacked.len() <= length && (result.is_err() || unpacked.len() == length));
}

pub fn frame(bytes: &[u8]) {
    trial::frame(bytes);
}

/// The input starts with the message's type. It is read in each version, and with each kind of credential.
pub fn body(bytes: &[u8]) {
    let Some((kind, rest)) = bytes.split_first_chunk() else { return };
    for version in Version::ALL {
        for credentials in [CredType::Munge, CredType::Slurm] {
            trial::body(u16::from_be_bytes(*kind), Reader { version, credentials, rest });
        }
    }
}

/// As a token, as a request on the sack socket, as `slurm.jwks`, and as `--conf-server`.
pub fn tokens(bytes: &[u8]) {
    // No seed is signed with this key.
    let keys = Keys::from_secret(vec![7; 32]).unwrap();
    assert!(keys.verify(bytes, &[Context::Auth, Context::Sack], Uid::ROOT).is_err());
    assert!(
        unverified_claims(bytes)
            .and_then(|claims| claims.payload())
            .is_none_or(|payload| payload.len() < bytes.len())
    );
    drop((sack::Request::parse(bytes), Keys::from_jwks(bytes)));
    assert!(conf_servers(&String::from_utf8_lossy(bytes)).ok().is_none_or(|all| !all.is_empty()));
}

/// As `slurm.conf`, `gres.conf` and `cgroup.conf` at once. No include is followed.
pub fn conf(bytes: &[u8]) {
    let (path, mut document) = (Path::new("slurm.conf"), Document::default());
    for statement in statements(path, bytes).unwrap_or_default() {
        if let Statement::Pairs(line) = statement {
            document.lines.push(line);
        }
    }
    let settings = document.settings(path);
    assert!(controllers(&settings).ok().is_none_or(|hosts| !hosts.is_empty()));
    assert!(authentication(&settings).pairs.len() <= bytes.len());
    if let Ok(rules) = MemoryRules::read(&settings) {
        assert!(rules.ram(1) <= rules.ram(u64::MAX) && rules.swap(0).0 == 0);
    }
    if let Ok(placed) = Resource::placed(&document.lines, "n1") {
        assert!(placed.iter().all(|resource| !resource.name.is_empty()));
    }
    if let Ok(nodes) = Nodes::read(&document.lines, 6818, None, "n1.lab") {
        assert!(nodes.endpoints.contains_key(&nodes.own_name));
        assert!(Resource::counted(&nodes.own).iter().all(|resource| resource.count.is_some()));
        assert!(Shape::of(&nodes.own).ok().is_none_or(|shape| shape.cpus > 0 && shape.sockets > 0));
    }
}

pub fn hosts(bytes: &[u8]) {
    // The real bound would make each run slow.
    const MOST: usize = 256;
    if let Ok(names) = hostlist::expand_at_most(&String::from_utf8_lossy(bytes), MOST) {
        assert!(names.len() <= MOST && names.iter().all(|name| name.len() < 256));
        assert_eq!(hostlist::expand(&names.join(",")).unwrap(), names);
    }
}

/// `--multi-prog`, `--cpu-bind` and `--gpu-bind`, which slurmctld passes on unread.
pub fn tasks(bytes: &[u8]) {
    let list = &*String::from_utf8_lossy(bytes);
    for rank in [0, 3, u32::MAX] {
        assert!(multi_prog::command_of(rank, list).ok().is_none_or(|words| !words.is_empty()));
    }
    let halves: [CpuSet; 2] = [(0..4).collect(), (4..8).collect()];
    let topology = Topology::read(&(0..8).collect(), Socket::NumaNode).unwrap();
    let step: CpuSet = (1..7).collect();
    for flags in [bind::MAP, bind::MASKS, bind::NUMA_MAP, bind::NUMA_MASKS] {
        let binding = CpuBinding { flags, list, cpus_per_task: 1, distribution: 0 };
        if let Ok(tasks) = binding.divide(&topology, &step, 3) {
            assert_eq!(tasks.len(), 3);
            assert!(tasks.iter().all(|cpus| !cpus.is_empty() && cpus.is_subset(&step)));
        }
    }
    if let Ok(tasks) = divide_gpus(list, &halves, &halves) {
        assert!(tasks.len() == 2 && tasks.concat().iter().all(|gpu| *gpu < 2));
    }
}
