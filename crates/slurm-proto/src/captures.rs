//! Tests the wire format against messages captured from Slurm, and against corrupted copies of them.

use std::sync::LazyLock;

use proptest::prelude::*;
use serde_json::Value;

use super::auth::Hash;
use super::hostlist;
use super::wire::numbers::kind;
use super::wire::{
    Address, BatchLaunch, CredType, Credential, Greeting, GresRecord, Header, JobCredential,
    PrologLaunch, Reader, StepLaunch, StepName, TasksExited, Text, Version, Wire, decode, encode,
    trial,
};

struct Capture {
    name: String,
    kind: Option<u16>,
    bytes: Vec<u8>,
    facts: Value,
}

fn unhex(text: &Value) -> Vec<u8> {
    let digits = text.as_str().unwrap().as_bytes();
    digits
        .chunks(2)
        .map(|pair| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap())
        .collect()
}

static CAPTURES: LazyLock<Vec<Capture>> = LazyLock::new(|| {
    let all: Vec<Value> =
        serde_json::from_str(include_str!("../../../tests/cases/slurm-wire.json")).unwrap();
    let read = |facts: Value| Capture {
        name: facts["name"].as_str().unwrap().to_owned(),
        kind: facts["type"].as_u64().map(|kind| kind.try_into().unwrap()),
        bytes: unhex(&facts["hex"]),
        facts,
    };
    all.into_iter().map(read).collect()
});

fn named(name: &str) -> &'static [u8] {
    &CAPTURES.iter().find(|capture| capture.name == name).unwrap().bytes
}

#[test]
fn each_body_is_read_and_written_back_and_no_part_of_one_is_read() {
    let bodies: Vec<_> =
        CAPTURES.iter().filter_map(|capture| Some((capture, capture.kind?))).collect();
    assert_eq!(bodies.len(), 24);
    for (Capture { name, bytes, facts, .. }, kind) in bodies {
        assert!(trial::body(kind, Reader::new(Version::V42, bytes)), "{name}");
        assert!(
            (0..bytes.len())
                .all(|length| !trial::body(kind, Reader::new(Version::V42, &bytes[..length]))),
            "{name}"
        );
        if facts["token_payload"].is_string() {
            let payload = unhex(&facts["token_payload"]);
            assert!(
                Hash::binds(&payload, kind, bytes) && !Hash::binds(&payload, kind + 1, bytes),
                "{name}"
            );
        }
    }
    assert!(!Hash::binds(&[], 1, &[]) && !Hash::binds(&[1, 0, 1], 1, &[]));
    assert_eq!(
        decode::<Greeting>(Version::V42, &named("io_greeting")[4..]).unwrap().version,
        Version::V42.number()
    );
}

#[test]
fn each_body_of_a_later_protocol_is_read_and_written_back() {
    let all: Vec<Value> =
        serde_json::from_str(include_str!("../../../tests/cases/slurm-wire-26.05.json")).unwrap();
    assert_eq!(all.len(), 46);
    for facts in all {
        let (name, bytes) = (&facts["name"], unhex(&facts["hex"]));
        let kind = facts["type"].as_u64().unwrap().try_into().unwrap();
        let version =
            Version::ALL[usize::try_from(facts["version"].as_u64().unwrap()).unwrap() - 42];
        let credentials =
            if facts["credentials"] == "slurm" { CredType::Slurm } else { CredType::Munge };
        assert!(trial::body(kind, Reader { version, credentials, rest: &bytes }), "{name}");
        // Only the start of a node's state is read.
        let length = if kind == kind::NODE_STATE { 8 } else { bytes.len() - 1 };
        assert!(
            !trial::body(kind, Reader { version, credentials, rest: &bytes[..length] }),
            "{name}"
        );
    }
}

#[test]
fn an_older_header_is_read_with_its_list() {
    let header = Header::pull(&mut named("frame_version_39_with_relay_list")).unwrap();
    assert_eq!(
        (header.kind, header.forwarding.unwrap().nodes.lossy()),
        (kind::REGISTER, "n[2-3]".to_owned())
    );
}

#[test]
fn each_node_finds_its_own_cores_and_devices() {
    for Capture { name, kind, bytes, facts } in
        CAPTURES.iter().filter(|capture| capture.facts["derived"].is_object())
    {
        let job_credential: JobCredential = match *kind {
            Some(kind::BATCH_LAUNCH) => {
                decode::<BatchLaunch>(Version::V42, bytes).unwrap().credential.credential
            }
            Some(kind::PROLOG_LAUNCH) => {
                decode::<PrologLaunch>(Version::V42, bytes).unwrap().credential
            }
            Some(kind::STEP_LAUNCH) => {
                decode::<StepLaunch>(Version::V42, bytes).unwrap().credential.credential
            }
            _ => decode::<Credential>(Version::V42, bytes).unwrap(),
        }
        .job_credential;
        for (node, derived) in facts["derived"].as_object().unwrap() {
            let position =
                hostlist::position(&job_credential.job_nodes.lossy(), node).unwrap().unwrap();
            let is_step = *kind == Some(kind::STEP_LAUNCH);
            let (key, cores) = if is_step {
                ("step_cores", &job_credential.step_cores)
            } else {
                ("cores", &job_credential.job_cores)
            };
            assert_eq!(
                Value::from(job_credential.cores_at(position, cores).unwrap().1),
                derived[key],
                "{name}"
            );
            let of_step = job_credential
                .step_grants(GresRecord::id_of("gpu"))
                .flat_map(|grant| grant.on(position));
            assert!(
                !is_step
                    || Value::from_iter(of_step.map(|(index, _)| index)) == derived["step_gpus"],
                "{name}"
            );
            for gres in ["gpu", "mps", "shard"].into_iter().filter(|gres| derived[gres].is_object())
            {
                let devices: Vec<_> = job_credential
                    .job_grants(GresRecord::id_of(gres))
                    .flat_map(|grant| grant.on(position))
                    .collect();
                let found = serde_json::json!({"amount": devices[0].1, "devices": [devices[0].0]});
                assert_eq!(found, derived[gres], "{name}");
            }
        }
    }
}

fn comes_back<T: Wire + PartialEq>(value: T) -> bool {
    decode(Version::V42, &encode(Version::V42, &value)) == Ok(value)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4000, ..jobfence_types::testing::seeded() })]

    #[test]
    fn a_damaged_message_is_refused_or_written_back_as_it_is(
        capture: prop::sample::Index,
        damage in prop::collection::vec((any::<prop::sample::Index>(), prop_oneof![Just(0u8), Just(1), Just(0xff), any::<u8>()]), 1..6),
    ) {
        let Capture { kind, bytes, .. } = capture.get(&CAPTURES);
        let mut bytes = bytes.clone();
        damage.iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = *byte);
        kind.map_or_else(|| trial::frame(&bytes), |kind| trial::body(kind, Reader::new(Version::V42, &bytes)));
    }

    #[test]
    fn values_come_back(ip: std::net::IpAddr, port: u16, text: Vec<u8>, ranks: Vec<u32>, status: u32) {
        prop_assert!(comes_back(Address(Some((ip, port).into()))));
        prop_assert!(comes_back(Some(vec![Text::from(text), Text::default()])));
        prop_assert!(comes_back(TasksExited::new(StepName::new(status, 1), status, ranks)));
    }
}
