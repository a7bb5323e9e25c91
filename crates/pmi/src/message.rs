//! The syntax of PMI's requests and replies.

use std::fmt::Display;

use anyhow::{Context, ensure};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};

/// A value has at most 1 KiB, but an abort's text may be longer.
const MAX_BYTES: u64 = 64 << 10;
const LENGTH_DIGITS: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dialect {
    /// A line of `key=value`, parted by spaces. Each program starts with this.
    Pmi1,
    /// A length in decimal, then `key=value;` repeated.
    Pmi2,
}

/// Its fields, in order. The first is the command.
#[derive(Debug, PartialEq)]
pub struct Message(Vec<(String, String)>);

impl Message {
    pub fn new(command: &str) -> Self {
        Self(Vec::new()).with("cmd", command)
    }

    pub fn with(mut self, key: &str, value: impl Display) -> Self {
        self.0.push((key.to_owned(), value.to_string()));
        self
    }

    pub fn command(&self) -> &str {
        self.0.first().map_or("", |(_, command)| command)
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.iter().find(|(name, _)| name == key).map(|(_, value)| &**value)
    }

    pub fn require(&self, key: &str) -> anyhow::Result<&str> {
        self.get(key).with_context(|| format!("its request {:?} has no {key}", self.command()))
    }

    /// `text` has no length and no newline.
    pub fn parse(dialect: Dialect, mut text: &str) -> anyhow::Result<Self> {
        let mut fields = Vec::new();
        while !text.trim_start().is_empty() {
            let (key, rest) =
                text.trim_start().split_once('=').context("a field of its request has no value")?;
            let end = match dialect {
                // These come last, and may have spaces.
                Dialect::Pmi1 if ["value", "port", "message", "error_msg"].contains(&key) => None,
                Dialect::Pmi1 => rest.find(' '),
                Dialect::Pmi2 => {
                    Some(end_of_value(rest).context("a field of its request has no end")?)
                }
            };
            let (value, rest) = rest.split_at(end.unwrap_or(rest.len()));
            fields.push((key.to_owned(), value.to_owned()));
            text = rest.get(1..).unwrap_or_default();
        }
        Ok(Self(fields))
    }

    pub fn encode(&self, dialect: Dialect) -> String {
        let fields = Vec::from_iter(self.0.iter().map(|(key, value)| format!("{key}={value}")));
        match dialect {
            Dialect::Pmi1 => fields.join(" ") + "\n",
            Dialect::Pmi2 => {
                let body = fields.join(";") + ";";
                format!("{:<LENGTH_DIGITS$}{body}", body.len())
            }
        }
    }

    /// `None` once the task has closed its socket, even in the middle of a request.
    pub async fn read(
        input: &mut (impl AsyncBufRead + Unpin),
    ) -> anyhow::Result<Option<(Dialect, Self)>> {
        let Ok([first, ..]) = input.fill_buf().await else { return Ok(None) };
        // Each request is judged anew, since a script may run one program after another on the same socket.
        let dialect = if first.is_ascii_alphabetic() { Dialect::Pmi1 } else { Dialect::Pmi2 };
        let mut bytes = Vec::new();
        let is_whole = match dialect {
            Dialect::Pmi1 => {
                let is_read = input.take(MAX_BYTES).read_until(b'\n', &mut bytes).await.is_ok();
                ensure!(
                    (bytes.len() as u64) < MAX_BYTES,
                    "its request is longer than {MAX_BYTES} bytes"
                );
                is_read && bytes.pop() == Some(b'\n')
            }
            Dialect::Pmi2 => {
                let mut digits = [0; LENGTH_DIGITS];
                if input.read_exact(&mut digits).await.is_err() {
                    return Ok(None);
                }
                let length: u64 = String::from_utf8_lossy(&digits)
                    .trim()
                    .parse()
                    .context("its request has no length")?;
                ensure!(length <= MAX_BYTES, "its request is longer than {MAX_BYTES} bytes");
                input
                    .take(length)
                    .read_to_end(&mut bytes)
                    .await
                    .is_ok_and(|count| count as u64 == length)
            }
        };
        if !is_whole {
            return Ok(None);
        }
        let text = str::from_utf8(&bytes).context("its request is not text")?;
        Ok(Some((dialect, Self::parse(dialect, text)?)))
    }
}

/// A doubled `;` belongs to the value. It stays doubled, since only another rank reads the value.
fn end_of_value(text: &str) -> Option<usize> {
    let mut semicolons = text.match_indices(';').map(|(place, _)| place).peekable();
    loop {
        let place = semicolons.next()?;
        if semicolons.next_if_eq(&(place + 1)).is_none() {
            return Some(place);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::FutureExt;

    fn read(text: &str) -> Result<Option<(Dialect, Message)>, String> {
        Message::read(&mut text.as_bytes())
            .now_or_never()
            .unwrap()
            .map_err(|error| error.to_string())
    }

    #[test]
    fn values_keep_their_spaces_and_semicolons() {
        let cases = [
            (Dialect::Pmi1, "cmd=put key=k value=a b=c;\n", "a b=c;"),
            (Dialect::Pmi2, "28    cmd=put;key=k;value=a;;b c=;", "a;;b c="),
            (Dialect::Pmi2, "21    cmd=put;key=k;value=;", ""),
        ];
        for (dialect, text, value) in cases {
            let expected = Message::new("put").with("key", "k").with("value", value);
            assert_eq!(expected.encode(dialect), text);
            assert_eq!(read(text), Ok(Some((dialect, expected))));
            assert!((0..text.len()).all(|length| read(&text[..length]) == Ok(None)));
        }
    }

    #[test]
    fn a_bad_request_is_named() {
        let long = "x".repeat(70_000);
        let cases = [
            ("hello\n", "no value"),
            (&long, "longer than"),
            ("999999", "longer than"),
            ("1.5   cmd=a;", "no length"),
            ("5     cmd=a", "no end"),
        ];
        for (text, part) in cases {
            assert!(read(text).unwrap_err().contains(part), "{part}");
        }
    }
}
