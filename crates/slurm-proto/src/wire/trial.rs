//! Invariants that must hold for arbitrary input, shared by the property tests and the fuzz targets.
#![allow(clippy::unwrap_used)]

use super::numbers::kind;
use super::*;

fn round_trip<T: Wire>(input: Reader) -> Option<T> {
    let (version, body) = (input.version, input.rest);
    let message = input.finish::<T>().ok()?;
    assert_eq!(encode(version, &message), body, "a message is not written as it was read");
    Some(message)
}

fn round_trip_block(input: Reader) -> Option<()> {
    let (version, body) = (input.version, input.rest);
    let FileBlock { head, data, credential } = FileBlock::read(input).ok()?;
    let parts = [
        encode(version, &head),
        encode(version, &Blob(data.to_vec())),
        encode(version, &credential),
    ];
    assert_eq!(parts.concat(), body, "a block is not written as it was read");
    Some(())
}

fn read_shares(job_credential: &JobCredential) {
    for position in 0..3 {
        if let Some((width, cores)) = job_credential.cores_at(position, &job_credential.job_cores) {
            assert!(cores.iter().all(|core| *core < width));
        }
        let gpu = GresRecord::id_of("gpu");
        for grant in job_credential.job_grants(gpu).chain(job_credential.step_grants(gpu)) {
            assert!(grant.on(position).map(|(index, _)| index).is_sorted());
        }
    }
}

/// Whether `body` decodes as that message type. If so, asserts that it encodes back to the same bytes.
pub fn body(kind: u16, body: Reader) -> bool {
    let with_credential = |credential: Credential| read_shares(&credential.job_credential);
    match kind {
        kind::REGISTRATION => round_trip::<Registration>(body).map(drop),
        kind::REGISTERED => round_trip::<Registered>(body).map(drop),
        kind::NODE_STATE => round_trip::<NodeState>(body).map(drop),
        kind::NODE_UPDATE => round_trip::<NodeUpdate>(body).map(drop),
        kind::BATCH_LAUNCH => {
            round_trip::<BatchLaunch>(body).map(|it| with_credential(it.credential.credential))
        }
        kind::PROLOG_LAUNCH => {
            round_trip::<PrologLaunch>(body).map(|it| with_credential(it.credential))
        }
        kind::STEP_LAUNCH => {
            round_trip::<StepLaunch>(body).map(|it| with_credential(it.credential.credential))
        }
        kind::BATCH_COMPLETE => round_trip::<BatchComplete>(body).map(drop),
        kind::STEP_COMPLETE => round_trip::<StepComplete>(body).map(drop),
        kind::EPILOG_COMPLETE => round_trip::<EpilogComplete>(body).map(drop),
        kind::TERMINATE | kind::TIME_LIMIT | kind::ABORT => round_trip::<EndJob>(body).map(drop),
        kind::SIGNAL => round_trip::<SignalStep>(body).map(drop),
        kind::SUSPEND => round_trip::<Suspend>(body).map(drop),
        kind::NOTIFY => round_trip::<Notify>(body).map(drop),
        kind::LAUNCHED => round_trip::<Launched>(body).map(drop),
        kind::TASKS_EXITED => round_trip::<TasksExited>(body).map(drop),
        kind::STATISTICS => round_trip::<StepName>(body).map(drop),
        kind::STATISTICS_REPLY => round_trip::<Statistics>(body).map(drop),
        kind::PROLOG_COMPLETE => round_trip::<PrologComplete>(body).map(drop),
        kind::FOR_STEP => {
            let version = body.version;
            round_trip::<ForStep>(body)
                .map(|it| drop(round_trip::<PmiMessage>(Reader::new(version, &it.data.0))))
        }
        kind::ATTACH => round_trip::<Attach>(body).map(drop),
        kind::FILE_BLOCK => round_trip_block(body),
        kind::PONG => round_trip::<Pong>(body).map(drop),
        kind::REBOOT => round_trip::<Reboot>(body).map(drop),
        kind::POWER_ACTION => round_trip::<PowerAction>(body).map(drop),
        kind::MEMORY_CHANGE => round_trip::<MemoryChange>(body).map(drop),
        kind::MEMORY_CHANGED => round_trip::<MemoryChanged>(body).map(drop),
        kind::ADDRESSES => round_trip::<NodeAddresses>(body).map(drop),
        kind::CONFIG_REPLY | kind::RECONFIGURE_WITH_FILES => {
            round_trip::<ConfigFiles>(body).map(drop)
        }
        kind::SETTINGS_REPLY => round_trip::<Rest>(body).map(|it| it.strings().for_each(drop)),
        _ => None,
    }
    .is_some()
}

/// Whether `bytes` starts with a header. If so, asserts that the forwarded frame has the same header.
pub fn frame(mut bytes: &[u8]) -> bool {
    let Ok(header) = Header::pull(&mut bytes) else { return false };
    let passed_on = header.frame(bytes);
    let mut rest = &passed_on[4..];
    let expected =
        Header { forwarding: None, body_length: bytes.len().try_into().unwrap(), ..header };
    assert_eq!((Header::pull(&mut rest), rest), (Ok(expected), bytes));
    true
}
