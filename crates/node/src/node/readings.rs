//! Asks for the usage of the jobs whose supervisors do not send it unasked.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, timeout_at};

use super::{Node, supervisors};
use crate::snapshot::Snapshot;
use crate::{Error, Result};

/// However many ask us, the supervisors are asked no more often.
const LIFETIME: Duration = Duration::from_secs(1);
/// A supervisor that takes longer keeps its last reading.
const TIMEOUT: Duration = Duration::from_secs(1);

impl Node {
    /// Uses the last GPU scan, and schedules another in time for the next call, assuming a steady call interval.
    pub async fn snapshot(&self) -> Result<Snapshot> {
        // In a task of its own, so that a user who is over their share of time holds up no scrape.
        tokio::spawn(self.clone().renew_readings())
            .await
            .map_err(Error::unavailable("read the jobs' usage"))??;
        self.with(|registry| registry.snapshot()).await
    }

    async fn renew_readings(self) -> Result<()> {
        let mut renewed_at = self.readings_renewed_at.lock().await;
        if renewed_at.is_some_and(|then| then.elapsed() < LIFETIME) {
            return Ok(());
        }
        let attempts = self.with(|registry| Ok(registry.read_on_demand())).await?;
        let deadline = Instant::now() + TIMEOUT;
        let ask = async |attempt| {
            let reading =
                timeout_at(deadline, supervisors::ask_for_reading(&self.state_dir, attempt)).await;
            Some((attempt.id, reading.ok()?.ok()?))
        };
        let readings = join_all(attempts.into_iter().map(ask)).await;
        *renewed_at = Some(Instant::now());
        self.change(|registry| {
            readings
                .into_iter()
                .flatten()
                .for_each(|(id, reading)| registry.take_reading(id, reading))
        })
        .await
    }
}
