//! Running the helper, with a deadline.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use tokio::process::Command;

use super::{Chore, Done, Setback, Survey, Work};
use crate::config;

const DEATH_PATIENCE: Duration = Duration::from_secs(1);

pub struct Helper {
    config: config::Gpu,
    /// Each helper holds a lock on this file until it is gone. So helpers that hang do not pile
    /// up, and one that an earlier daemon started makes no slice behind our back.
    lock: Option<PathBuf>,
}

impl Helper {
    pub fn new(config: config::Gpu, lock: Option<PathBuf>) -> Self {
        Self { config, lock }
    }

    /// The error is a sentence for the node's users.
    pub async fn survey(&self, probe: Option<PathBuf>) -> Result<Survey, String> {
        let mps_control = self.config.mps.then(|| self.config.mps_control.clone());
        self.ask(&Work::Survey { probe, mps_control }).await
    }

    pub async fn carry_out(&self, chores: &[Chore]) -> Vec<Done> {
        self.ask(&Work::Chores(chores.to_vec())).await.unwrap_or_else(|reason| {
            vec![Err(Setback { reason, left_nothing: false }); chores.len()]
        })
    }

    /// For a caller that has no runtime.
    pub fn block_on<T>(work: impl Future<Output = T>) -> io::Result<T> {
        Ok(tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work))
    }

    async fn ask<T: DeserializeOwned>(&self, work: &Work) -> Result<T, String> {
        self.try_to_ask(work)
            .await
            .unwrap_or_else(|error| Err(format!("the GPU helper failed: {error}")))
    }

    async fn try_to_ask<T: DeserializeOwned>(&self, work: &Work) -> io::Result<Result<T, String>> {
        let hung = format!("NVML gave no answer in {}", self.config.timeout);
        let Some(lock) = self.take_lock().await? else {
            return Ok(Err(format!("{hung}, and the helper does not die of SIGKILL")));
        };
        let child = Command::from(work.command(&self.config.nvml_library)?)
            .kill_on_drop(true)
            .stdin(lock)
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()?;
        let Ok(output) =
            tokio::time::timeout(self.config.timeout.0, child.wait_with_output()).await
        else {
            return Ok(Err(hung));
        };
        output.map(|output| Work::answer(&String::from_utf8_lossy(&output.stdout), output.status))
    }

    async fn take_lock(&self) -> io::Result<Option<Stdio>> {
        let Some(path) = &self.lock else { return Ok(Some(Stdio::null())) };
        let file = File::options().append(true).create(true).mode(0o600).open(path)?;
        let deadline = Instant::now() + DEATH_PATIENCE;
        while Instant::now() < deadline {
            match file.try_lock() {
                Ok(()) => return Ok(Some(file.into())),
                Err(TryLockError::WouldBlock) => tokio::time::sleep(DEATH_PATIENCE / 100).await,
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
        Ok(None)
    }
}
