//! What other programs tell us: a TaskProlog, the MPS daemon and the kernel's log.

use crate::fence::oom_record::victim_in;
use crate::hooks::answer::apply_task_prolog_output;
use crate::launch::Environment;
use crate::mps;
use jobfence_types::{Bytes, Spec};

pub fn all(bytes: &[u8]) {
    let mut env = Environment::from([("A".to_owned(), "old".into())]);
    assert!(apply_task_prolog_output(bytes, &mut env).len() <= bytes.len());
    // What a spec may not hold would fail `execve`.
    Spec { command: vec!["true".into()], env, ..Spec::default() }.validate().unwrap();

    let text = &*String::from_utf8_lossy(bytes);
    assert!(mps::pids(text).iter().all(|pid| pid.as_raw() > 0), "this names a group of processes");
    assert!(mps::server_failure(text).is_none_or(|message| !message.contains('\n')));
    let settings = mps::Settings { limit: Bytes::mib(1536), thread_percent: 25 };
    assert!(!settings.are_confirmed_by(text) || text.contains("1G") || text.contains("1536M"));

    assert!(victim_in(text).is_none() || text.contains(";oom-kill:"));
}
