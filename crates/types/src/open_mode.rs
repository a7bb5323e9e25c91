//! Whether a job's output files are emptied or appended to.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{OsText, OutputNames, Spec};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum OpenMode {
    Append,
    Truncate,
}

impl OpenMode {
    /// Unless a mode was chosen, only a job's first attempt empties files. Attempts count from 1.
    pub fn appends(chosen: Option<Self>, attempt: u32) -> bool {
        chosen.map_or(attempt > 1, |mode| mode == Self::Append)
    }
}

impl Spec {
    /// The open mode that the submitter chose, if any.
    pub fn open_mode(&self) -> Option<OpenMode> {
        self.append.then_some(OpenMode::Append).or(self.truncate.then_some(OpenMode::Truncate))
    }

    pub fn appends(&self, attempt: u32) -> bool {
        // No task can empty a shared file, since another may have written to it already.
        let shared = self.file_shared_by_tasks().map(|_| OpenMode::Append);
        OpenMode::appends(self.open_mode().or(shared), attempt)
    }

    pub(super) fn shared_file_warning(&self) -> Option<String> {
        let pattern = self.file_shared_by_tasks()?;
        let consequence = match self.open_mode() {
            Some(OpenMode::Append) => return None,
            Some(OpenMode::Truncate) => {
                "and with --open-mode truncate each erases the others' output"
            }
            None => "so they append to their files and do not empty them",
        };
        Some(format!(
            "the array's tasks share the file {pattern}, {consequence}; put %a in its name for a file each"
        ))
    }

    /// The pattern of an output file that several tasks of its array would write.
    fn file_shared_by_tasks(&self) -> Option<&OsText> {
        let indices = self.array.as_ref()?.indices();
        // Compare two tasks with the same last digit, if there are any, since `%b` expands to only that digit.
        let with_digit = |digit| indices.iter().filter(move |index| *index % 10 == digit);
        let alike =
            (0..10).find_map(|digit| with_digit(digit).next().zip(with_digit(digit).nth(1)));
        let (first, second) = alike.or(indices.first().zip(indices.get(1)))?;
        let [one, another] = [(1, *first), (2, *second)].map(|(job, index)| OutputNames {
            job,
            array: Some((1, index)),
            name: "",
            user: "",
            node: "",
            step: None,
            node_index: 0,
            task: 0,
        });
        let mut patterns = self.output.iter().chain(&self.error);
        patterns.find(|pattern| {
            pattern.as_bytes() != b"/dev/null" && one.expand(pattern) == another.expand(pattern)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_emptied_only_where_no_output_is_lost_by_that() {
        let cases = [
            (r#"{}"#, [false, true]),
            (r#"{"append": true}"#, [true, true]),
            (r#"{"truncate": true}"#, [false, false]),
            (r#"{"array": "0-3"}"#, [false, true]),
            (r#"{"array": "3", "output": "out"}"#, [false, true]),
            (r#"{"array": "0-3", "output": "%x-%A.out"}"#, [true, true]),
            (r#"{"array": "0-3", "output": "\\%a"}"#, [true, true]),
            (r#"{"array": "0-3", "output": "%3a", "error": "/dev/null"}"#, [false, true]),
            (r#"{"array": "0-3", "output": "%j", "error": "err"}"#, [true, true]),
            (r#"{"array": "0-9", "output": "%b"}"#, [false, true]),
            (r#"{"array": "0-10", "output": "%b"}"#, [true, true]),
        ];
        for (json, appends) in cases {
            let spec: Spec = serde_json::from_str(json).unwrap();
            assert_eq!([1, 2].map(|attempt| spec.appends(attempt)), appends, "{json}");
        }
    }
}
