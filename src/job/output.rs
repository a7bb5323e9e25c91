//! Slurm's patterns in the names of output files.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use super::{OsText, Report};

/// What Slurm prints outside an array.
const NO_ARRAY_INDEX: u32 = u32::MAX - 1;

/// Expands `%j` (job id), `%u` (user), `%x` (job name), `%N` (node), `%%` and the codes for tasks and
/// arrays. `%6j` pads with zeros, other codes stay as they are, and a backslash turns expansion off.
pub fn expand_output_pattern(pattern: &OsText, job: &Report, node: &str) -> OsText {
    let mut rest = pattern.as_bytes();
    let mut name = Vec::new();
    if rest.contains(&b'\\') {
        name.extend(rest.iter().filter(|byte| **byte != b'\\'));
        rest = &[];
    }
    while let [first, tail @ ..] = rest {
        let (digits, after) = tail.split_at(tail.iter().take_while(|b| b.is_ascii_digit()).count());
        let width = String::from_utf8_lossy(digits).parse().unwrap_or(0).min(10);
        let value = match (first, after.first()) {
            (b'%', Some(b'j' | b'J' | b'A')) => format!("{:0width$}", job.id.0),
            (b'%', Some(b'n' | b't')) => format!("{:0width$}", 0),
            (b'%', Some(b'a')) => format!("{NO_ARRAY_INDEX:0width$}"),
            (b'%', Some(b'b')) => format!("{:0width$}", NO_ARRAY_INDEX % 10),
            (b'%', Some(b's')) => "batch".to_owned(),
            (b'%', Some(b'u')) => job.user.clone(),
            // A name is not a path: it must not lead out of the directory.
            (b'%', Some(b'x')) => job.name.replace('/', "_"),
            (b'%', Some(b'N')) => node.to_owned(),
            (b'%', Some(b'%')) => "%".to_owned(),
            _ => {
                name.push(*first);
                rest = tail;
                continue;
            }
        };
        name.extend(value.bytes());
        rest = &after[1..];
    }
    OsText(OsString::from_vec(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expands_known_codes_only() {
        let expand = |pattern: &str| {
            expand_output_pattern(&pattern.into(), &Report::sample(), "node1").to_string()
        };
        assert_eq!(expand("%x-%j-%4j-%u-%N-%%-%q-%"), "train-7-0007-alice-node1-%-%q-%");
        assert_eq!(expand("%J-%A-%a-%b-%n-%3t-%s-%r"), "7-7-4294967294-4-0-000-batch-%r");
        assert_eq!(expand("a\\%j"), "a%j");
    }
}
