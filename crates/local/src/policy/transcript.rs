//! Collects one script run's log lines and user messages, with size limits.

use serde::{Deserialize, Serialize};

use jobfence_types::printable;

const MAX_LOG_LINES: usize = 500;
/// Half of the maximum number of notes in a job's report.
const MAX_MESSAGES: usize = 8;
const MAX_LINE: usize = 500;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Error,
    Info,
    Debug,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LogLine {
    pub severity: Severity,
    pub text: String,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Transcript {
    pub log: Vec<LogLine>,
    /// Messages for the user.
    pub messages: Vec<String>,
}

impl Transcript {
    pub fn log(&mut self, severity: Severity, text: &str) {
        let text = match self.log.len() {
            ..MAX_LOG_LINES => one_line(text),
            MAX_LOG_LINES => format!("lines after the first {MAX_LOG_LINES} are left out"),
            _ => return,
        };
        self.log.push(LogLine { severity, text });
    }

    /// The last lines are kept, since the reason for a rejection comes last.
    pub fn tell_user(&mut self, text: &str) {
        for line in text.lines().filter(|line| !line.trim().is_empty()) {
            if self.messages.len() == MAX_MESSAGES {
                self.messages.remove(0);
            }
            self.messages.push(one_line(line));
        }
    }
}

pub fn one_line(text: &str) -> String {
    match text.char_indices().nth(MAX_LINE) {
        Some((end, _)) => printable(&text[..end]) + "…",
        None => printable(text),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_short() {
        let mut said = Transcript::default();
        for count in 1..=1000 {
            said.log(Severity::Info, &"é\n".repeat(count));
            said.tell_user(&format!("first\nmessage {count}"));
        }
        assert_eq!(said.log.len(), MAX_LOG_LINES + 1);
        assert_eq!(said.log[400].text, "é\\n".repeat(MAX_LINE / 2) + "…");
        assert_eq!(said.messages.len(), MAX_MESSAGES);
        assert_eq!(said.messages.last().unwrap(), "message 1000");
    }
}
