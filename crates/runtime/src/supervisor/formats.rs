//! Compatibility tests against sample messages that released versions wrote.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::protocol::{Envelope, Reply};
use crate::launch::{FromClient, ToClient};

fn has_all_of(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => {
            old.iter().all(|(key, old)| new.get(key).is_some_and(|new| has_all_of(new, old)))
        }
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| has_all_of(new, old))
        }
        _ => new == old,
    }
}

/// Each line must parse, and serialize again with every field and value that it had.
fn assert_kept<T: Serialize + DeserializeOwned>(lines: &str) {
    for line in lines.lines() {
        let again = serde_json::to_value(serde_json::from_str::<T>(line).unwrap()).unwrap();
        assert!(has_all_of(&again, &serde_json::from_str(line).unwrap()), "{line}\n{again}");
    }
}

#[test]
fn version_1_is_read_and_written_whole() {
    assert_kept::<Envelope>(include_str!("../../../../tests/formats/requests-1.jsonl"));
    assert_kept::<Reply>(include_str!("../../../../tests/formats/replies-1.jsonl"));
    assert_kept::<ToClient>(include_str!("../../../../tests/formats/attach-to-client-1.jsonl"));
    assert_kept::<FromClient>(include_str!("../../../../tests/formats/attach-from-client-1.jsonl"));
}
