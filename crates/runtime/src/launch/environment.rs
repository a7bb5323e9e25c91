//! Parses and sets environment variables.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use jobfence_types::OsText;

pub type Environment = BTreeMap<String, OsText>;

pub type Variable = (&'static str, Option<OsText>);

/// Converts `value` to the value of a `Variable`.
pub fn text(value: impl ToString) -> Option<OsText> {
    Some(value.to_string().into())
}

/// Sets each variable, or removes it if its value is `None`.
pub fn set_variables<T: Into<OsText>>(
    env: &mut Environment,
    variables: impl IntoIterator<Item = (&'static str, Option<T>)>,
) {
    for (name, value) in variables {
        match value {
            Some(value) => env.insert(name.to_owned(), value.into()),
            None => env.remove(name),
        };
    }
}

/// Reads `NAME=value`. `None` if the name is empty or not UTF-8.
pub fn split_variable(entry: &[u8]) -> Option<(String, OsText)> {
    let equals = entry.iter().position(|byte| *byte == b'=').filter(|at| *at > 0)?;
    let name = str::from_utf8(&entry[..equals]).ok()?;
    Some((name.to_owned(), OsStr::from_bytes(&entry[equals + 1..]).into()))
}
