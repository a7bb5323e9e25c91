//! Follows the daemon's stream of events.

use std::time::Duration;

use anyhow::Context;

use super::client::Client;
use super::http::Response;
use jobfence_types::{Cursor, Event, JobId, Report};

pub enum StreamItem {
    Event(Box<Event>),
    Nothing,
    HangUp,
}

pub struct EventStream<'a> {
    client: &'a Client,
    body: Response,
    cursor: Option<Cursor>,
    job: Option<JobId>,
}

impl<'a> EventStream<'a> {
    pub fn open(
        client: &'a Client,
        after: Option<Cursor>,
        job: Option<JobId>,
    ) -> anyhow::Result<Self> {
        let query =
            [after.map(|cursor| format!("after={cursor}")), job.map(|id| format!("job={id}"))];
        let path =
            format!("/v1/events?{}", query.into_iter().flatten().collect::<Vec<_>>().join("&"));
        Ok(Self { client, body: client.stream(&path)?, cursor: after, job })
    }

    pub fn next(&mut self, timeout: Duration) -> anyhow::Result<StreamItem> {
        loop {
            while let Some(end) = self.body.unread.windows(2).position(|pair| pair == b"\n\n") {
                let block = String::from_utf8(self.body.unread.drain(..end + 2).collect())?;
                let field = |name| block.lines().find_map(|line| line.strip_prefix(name));
                self.cursor = field("id:").and_then(|id| id.parse().ok()).or(self.cursor);
                if let Some(data) = field("data:") {
                    return Ok(StreamItem::Event(
                        serde_json::from_str(data).context("cannot understand an event")?,
                    ));
                }
            }
            match self.body.fill_within(timeout) {
                Ok(true) => {}
                Ok(false) => return Ok(StreamItem::Nothing),
                Err(_) => return Ok(StreamItem::HangUp),
            }
        }
    }

    /// Reconnects, and continues after the last event received.
    pub fn resume(&mut self) -> anyhow::Result<()> {
        *self = Self::open(self.client, self.cursor, self.job)?;
        Ok(())
    }
}

/// Calls `meanwhile` every `pace` until the job has ended, and returns its report.
pub fn await_end(
    client: &Client,
    id: JobId,
    pace: Duration,
    mut meanwhile: impl FnMut() -> anyhow::Result<()>,
) -> anyhow::Result<Report> {
    // Open the event stream before reading the report, so that the job's end cannot be missed in between.
    let mut events = EventStream::open(client, None, Some(id))?;
    loop {
        let report = client.report(id)?;
        if report.verdict.state.has_ended() {
            return Ok(report);
        }
        loop {
            match events.next(pace)? {
                StreamItem::Nothing => meanwhile()?,
                StreamItem::Event(event)
                    if event.job().is_some_and(|job| job.id == id && job.state.has_ended()) =>
                {
                    break;
                }
                StreamItem::Event(_) => {}
                StreamItem::HangUp => {
                    events = EventStream::open(client, None, Some(id))?;
                    break;
                }
            }
        }
    }
}
