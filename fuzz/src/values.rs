//! The types that are written as text. Each input is tried as every type of its group.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::slurm::view::notation::Units;
use crate::slurm::view::pick::JobSelector;
use jobfence_types::*;

/// The client, the journal and the supervisor all pass values on in this way.
pub fn survives_json<T: Serialize + DeserializeOwned + PartialEq + Debug>(value: &T) {
    let json = serde_json::to_string(value).unwrap();
    assert_eq!(serde_json::from_str::<T>(&json).as_ref().expect(&json), value);
}

fn stored<T>(text: &str) -> Option<T>
where
    T: FromStr<Err: Display> + Serialize + DeserializeOwned + PartialEq + Debug,
{
    let shown = |error: &T::Err| assert!(!error.to_string().contains(char::is_control), "{error}");
    text.parse().inspect(survives_json).inspect_err(shown).ok()
}

fn shown<T>(text: &str)
where
    T: FromStr<Err: Display + Debug> + Display + Serialize + DeserializeOwned + PartialEq + Debug,
{
    if let Some(value) = stored::<T>(text) {
        assert_eq!(value.to_string().parse::<T>().unwrap(), value);
    }
}

pub fn units(bytes: &[u8]) {
    let text = &*String::from_utf8_lossy(bytes);
    shown::<Span>(text);
    shown::<TimeLimit>(text);
    shown::<CpuShare>(text);
    shown::<Signal>(text);
    shown::<Warning>(text);
    shown::<GpuRequest>(text);
    shown::<Gres>(text);
    shown::<JobRef>(text);
    stored::<Umask>(text);
    // A size is shown rounded.
    if let Some(size) = stored::<Bytes>(text) {
        assert!(size.to_string().ends_with('B'));
        assert_eq!(Units::Fitting.asked(size) == "0", size.0 == 0);
    }
}

pub fn lists(bytes: &[u8]) {
    let text = &*String::from_utf8_lossy(bytes);
    shown::<CpuSet>(text);
    shown::<Array>(text);
    shown::<Dependency>(text);
    shown::<Licences>(text);
    shown::<MailType>(text);
    shown::<Constraint>(text);
    stored::<Mount>(text);
    stored::<PortRange>(text);
    for pick in JobSelector::list(text).unwrap_or_default() {
        let again = JobSelector::list(&pick.to_string()).unwrap();
        assert_eq!(
            again.iter().map(JobSelector::to_string).collect::<Vec<_>>(),
            [pick.to_string()]
        );
    }

    let names = OutputNames {
        job: 7,
        name: "../x",
        user: "alice",
        node: "n1",
        array: Some((5, 2)),
        step: None,
        node_index: 0,
        task: 1,
    };
    let slashes = |bytes: &[u8]| bytes.iter().filter(|byte| **byte == b'/').count();
    let expanded = names.expand(&text.into());
    assert_eq!(slashes(expanded.as_bytes()), slashes(bytes), "a name leads out of its directory");
}
