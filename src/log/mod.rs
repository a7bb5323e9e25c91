//! Where the daemon's `tracing` events go: to journald, or as text or JSON to stderr.
//!
//! An event names its job as `job`, the job's owner as `user`, and the uid that asked as `by`.

mod journald;
mod line;

use std::io::{self, Write};

use anyhow::Context as _;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::{Layer, Registry, reload};

use crate::config::{self, LogFormat, LogLevel};
use journald::Journald;
use line::Line;

/// Lets the daemon change its log while it runs.
pub struct Log(reload::Handle<Sink, Registry>);

impl Log {
    pub fn start(sink: Sink) -> anyhow::Result<Self> {
        let (layer, handle) = reload::Layer::new(sink);
        tracing::subscriber::set_global_default(Registry::default().with(layer))?;
        Ok(Self(handle))
    }

    pub fn switch_to(&self, sink: Sink) -> anyhow::Result<()> {
        Ok(self.0.reload(sink)?)
    }
}

pub struct Sink {
    level: LevelFilter,
    output: Output,
}

enum Output {
    Journald(Journald),
    Text,
    Json,
}

impl Sink {
    pub fn open(config: config::Log) -> anyhow::Result<Self> {
        let output = match config.format {
            LogFormat::Journald => Output::Journald(
                Journald::connect()
                    .context("log.format: journald does not listen; use \"text\"")?,
            ),
            // Without its socket, the same journal is still reached through stderr.
            LogFormat::Auto if journald::reads_stderr() => {
                Journald::connect().map_or(Output::Text, Output::Journald)
            }
            LogFormat::Auto | LogFormat::Text => Output::Text,
            LogFormat::Json => Output::Json,
        };
        let level = match config.level {
            LogLevel::Error => LevelFilter::ERROR,
            LogLevel::Warn => LevelFilter::WARN,
            LogLevel::Info => LevelFilter::INFO,
            LogLevel::Debug => LevelFilter::DEBUG,
        };
        Ok(Self { level, output })
    }
}

impl<S: Subscriber> Layer<S> for Sink {
    fn enabled(&self, metadata: &Metadata, _: Context<S>) -> bool {
        *metadata.level() <= self.level
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.level)
    }

    fn on_event(&self, event: &Event, _: Context<S>) {
        let line = Line::of(event);
        let text = match &self.output {
            Output::Journald(journald) if journald.send(&line).is_ok() => return,
            Output::Journald(_) | Output::Text => line.as_text(),
            Output::Json => line.as_json(),
        };
        // If stderr is closed there is nobody left to tell.
        drop(io::stderr().write_all((text + "\n").as_bytes()));
    }
}
