//! One event, with all its text made harmless: users choose much of it.

use std::fmt::Debug;

use jiff::Timestamp;
use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::{Event, Level};

use crate::job::printable;

/// In characters. An entry for journald should fit in one datagram.
const MAX_VALUE: usize = 4000;

pub struct Line {
    pub level: Level,
    message: String,
    /// The fields, as people read them.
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
    /// In quotes, so that it cannot pass for a further field.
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
            // Ids come through `Display`, and are numbers in the API too.
            let value = text.parse::<u64>().map_or_else(|_| text.as_str().into(), Value::from);
            self.add(field, &text, value);
        }
    }
}
