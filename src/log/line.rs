//! Formats one log event. All text is escaped and truncated, since users control much of it.

use std::fmt::Debug;

use jiff::Timestamp;
use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::{Event, Level};

use jobfence_types::printable;

/// Maximum length of a value, in characters, so that a journald entry fits in one datagram.
const MAX_VALUE: usize = 4000;

pub struct Line {
    pub level: Level,
    message: String,
    /// The fields, formatted as ` name=value` text.
    details: String,
    pub fields: Vec<(&'static str, Value)>,
}

impl Line {
    pub fn of(event: &Event) -> Self {
        let level = *event.metadata().level();
        let mut line =
            Self { level, message: String::new(), details: String::new(), fields: Vec::new() };
        event.record(&mut line);
        line
    }

    /// The message, and then each field.
    pub fn summary(&self) -> String {
        format!("{}{}", self.message, self.details)
    }

    pub fn as_text(&self) -> String {
        format!("{:.6} {:>5} {}", Timestamp::now(), self.level, self.summary())
    }

    pub fn as_json(&self) -> String {
        let own = [
            ("time", format!("{:.6}", Timestamp::now()).into()),
            ("level", self.level.as_str().to_lowercase().into()),
            ("message", self.message.as_str().into()),
        ];
        let entries = self.fields.iter().cloned().chain(own);
        Value::from(Map::from_iter(entries.map(|(name, value)| (name.to_owned(), value))))
            .to_string()
    }

    fn add(&mut self, field: &Field, shown: &str, value: Value) {
        self.details += &format!(" {}={shown}", field.name());
        self.fields.push((if field.name() == "job" { "job_id" } else { field.name() }, value));
    }
}

fn clip(text: &str) -> String {
    match text.char_indices().nth(MAX_VALUE) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

impl Visit for Line {
    /// Quotes the string, so that it cannot be mistaken for another field.
    fn record_str(&mut self, field: &Field, value: &str) {
        let value = clip(value);
        self.add(field, &printable(&format!("{value:?}")), printable(&value).into());
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.add(field, &value.to_string(), value.into());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        let text = printable(&clip(&format!("{value:?}")));
        if field.name() == "message" {
            self.message = text;
        } else {
            // Ids arrive formatted by `Display`. Store them as numbers, as the API does.
            let value = text.parse::<u64>().map_or_else(|_| text.as_str().into(), Value::from);
            self.add(field, &text, value);
        }
    }
}
