//! Slurm's patterns in the names of output files.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use super::OsText;

/// What Slurm expands `%a` to for a job that is not in an array.
const NO_ARRAY_INDEX: u32 = u32::MAX - 1;

/// The values that the `%` codes expand to.
pub struct OutputNames<'a> {
    pub job: u64,
    pub name: &'a str,
    pub user: &'a str,
    pub node: &'a str,
    /// The array's job, and this job's index in it.
    pub array: Option<(u64, u32)>,
    /// `None` for a batch script.
    pub step: Option<u32>,
    pub node_index: u32,
    pub task: u32,
}

impl<'a> OutputNames<'a> {
    /// Expands `%j` (job id), `%u` (user), `%x` (job name), `%N` (node), `%%` and the codes for tasks and
    /// arrays. `%6j` pads with zeros, other codes stay as they are, and a backslash turns expansion off.
    pub fn expand(&self, pattern: &OsText) -> OsText {
        let mut rest = pattern.as_bytes();
        let mut name = Vec::new();
        if rest.contains(&b'\\') {
            name.extend(rest.iter().filter(|byte| **byte != b'\\'));
            rest = &[];
        }
        while let [first, tail @ ..] = rest {
            let tail_digits = if *first == b'%' {
                tail.iter().take_while(|b| b.is_ascii_digit()).count()
            } else {
                0
            };
            let (digits, after) = tail.split_at(tail_digits);
            let width = String::from_utf8_lossy(digits).parse().unwrap_or(0).min(10);
            match after.first().filter(|_| *first == b'%').and_then(|code| self.value(*code, width))
            {
                Some(value) => {
                    name.extend(value.bytes());
                    rest = &after[1..];
                }
                None => {
                    name.push(*first);
                    rest = tail;
                }
            }
        }
        OsText(OsString::from_vec(name))
    }

    fn value(&self, code: u8, width: usize) -> Option<String> {
        let (array, index) = self.array.unwrap_or((self.job, NO_ARRAY_INDEX));
        Some(match (code, self.step) {
            (b'J', Some(step)) => format!("{:0width$}.{step}", self.job),
            (b'j' | b'J', _) => format!("{:0width$}", self.job),
            (b'A', _) => format!("{array:0width$}"),
            (b'a', _) => format!("{index:0width$}"),
            (b'b', _) => format!("{:0width$}", index % 10),
            (b'n', _) => format!("{:0width$}", self.node_index),
            (b't', _) => format!("{:0width$}", self.task),
            (b's', Some(step)) => format!("{step:0width$}"),
            (b's', None) => "batch".to_owned(),
            (b'u', _) => self.user.to_owned(),
            // A job's name must not be able to put the file in another directory.
            (b'x', _) => self.name.replace('/', "_"),
            (b'N', _) => self.node.to_owned(),
            (b'%', _) => "%".to_owned(),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Report;

    #[test]
    fn expands_known_codes_only() {
        let job = Report::sample();
        let expand =
            |pattern: &str| OutputNames::of(&job, "node1").expand(&pattern.into()).to_string();
        assert_eq!(expand("%x-%j-%4j-%u-%N-%%-%q-%"), "train-7-0007-alice-node1-%-%q-%");
        assert_eq!(expand("%J-%A-%a-%b-%n-%3t-%s-%r"), "7-7-4294967294-4-0-000-batch-%r");
        assert_eq!(expand("a\\%j"), "a%j");
        let task = OutputNames {
            array: Some((5, 12)),
            step: Some(1),
            task: 3,
            ..OutputNames::of(&job, "")
        };
        assert_eq!(task.expand(&"%J-%A-%a-%b-%2t-%s".into()), "7.1-5-12-2-03-1".into());
    }
}
