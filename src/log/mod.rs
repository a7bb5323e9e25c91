//! Writes the daemon's `tracing` events to journald, or to stderr as text or JSON.
//!
//! Field names: `job` is the job id, `user` the job's owner, and `by` the uid that made the request.

mod journald;
mod line;

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context as _;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::{Layer, Registry, reload};

use jobfence_types::config::{self, LogFormat, LogLevel};
use journald::Journald;
use line::Line;

/// Handle for changing the log level and format at run time.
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
    file: Option<PathBuf>,
}

enum Output {
    Journald(Journald),
    Text,
    Json,
}

impl Sink {
    pub fn open(config: &config::Log) -> anyhow::Result<Self> {
        let output = match config.format {
            LogFormat::Journald => Output::Journald(
                Journald::connect()
                    .context("log.format: journald does not listen; use \"text\"")?,
            ),
            // If journald's socket is unreachable, text on stderr still ends up in the journal.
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
        if let Some(path) = &config.file
            && let Err(error) = append(path, "")
        {
            tracing::warn!("the log cannot be copied to {}: {error}", path.display());
        }
        Ok(Self { level, output, file: config.file.clone() })
    }
}

/// Opens the file each time, so that it can be rotated without a signal. Follows no link, and waits for no FIFO.
fn append(path: &Path, text: &str) -> io::Result<()> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    File::options()
        .create(true)
        .append(true)
        .mode(0o600)
        .custom_flags(flags)
        .open(path)?
        .write_all(text.as_bytes())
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
        // `open` has warned if the file cannot be written.
        self.file
            .iter()
            .for_each(|path| append(path, &(line.as_text() + "\n")).unwrap_or_default());
        let text = match &self.output {
            Output::Journald(journald) if journald.send(&line).is_ok() => return,
            Output::Journald(_) | Output::Text => line.as_text(),
            Output::Json => line.as_json(),
        };
        // A failed write to stderr cannot be reported anywhere.
        drop(io::stderr().write_all((text + "\n").as_bytes()));
    }
}
