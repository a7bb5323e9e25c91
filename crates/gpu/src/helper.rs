//! Runs the GPU helper process, with a timeout.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use tokio::io::AsyncReadExt;
use tokio::process::Command;

use super::work::ScanOptions;
use super::{Done, GpuScan, HelperError, NvmlOperation, Work};
use jobfence_types::{Gpu, config};

const EXIT_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Helper {
    config: config::Gpu,
    /// Each helper holds a lock on this file until it exits. So hung helpers do not pile up, and a helper
    /// of an earlier daemon cannot create a slice that our scan misses.
    lock: Option<PathBuf>,
}

impl Helper {
    pub fn new(config: config::Gpu, lock: Option<PathBuf>) -> Self {
        Self { config, lock }
    }

    /// Scans the GPUs. The error is a message that is shown to users.
    pub async fn scan(
        &self,
        probe: Option<PathBuf>,
        skipped: Vec<String>,
    ) -> Result<GpuScan, String> {
        let options = ScanOptions {
            probe,
            mps_control: self.config.mps.then(|| self.config.mps_control.clone()),
            skipped,
            tolerated_programs: self.config.tolerated_programs.clone(),
            requires_fabric: self.config.require_fabric,
        };
        self.ask(&Work::GpuScan(options)).await.map_err(|failure| failure.reason)
    }

    pub async fn carry_out(&self, cards: Vec<Gpu>, operations: &[NvmlOperation]) -> Vec<Done> {
        self.ask(&Work::Operations { cards, operations: operations.to_vec() })
            .await
            .unwrap_or_else(|failure| vec![Err(failure); operations.len()])
    }

    /// For a caller that has no runtime.
    pub fn block_on<T>(work: impl Future<Output = T>) -> io::Result<T> {
        Ok(tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work))
    }

    async fn ask<T: DeserializeOwned>(&self, work: &Work) -> Result<T, HelperError> {
        let failed = |left_nothing| {
            move |error: io::Error| HelperError {
                reason: format!("the GPU helper failed: {error}"),
                left_nothing,
            }
        };
        let hung = format!("NVML gave no answer in {}", self.config.timeout);
        let lock = self.take_lock().await.map_err(failed(true))?.ok_or_else(|| HelperError {
            reason: format!("{hung}, and the helper does not die of SIGKILL"),
            left_nothing: true,
        })?;
        let mut command = Command::from(work.command(&self.config).map_err(failed(true))?);
        let mut child = command
            .stdin(lock)
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .map_err(failed(true))?;
        // `command` holds a copy of the lock's descriptor.
        drop(command);
        let mut output = Vec::new();
        let ended = async {
            child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?.read_to_end(&mut output).await?;
            child.wait().await
        };
        match tokio::time::timeout(self.config.timeout.0, ended).await {
            Ok(status) => {
                Work::answer(&String::from_utf8_lossy(&output), status.map_err(failed(false))?)
            }
            Err(_) => {
                child.start_kill().map_err(failed(false))?;
                Err(HelperError { reason: hung, left_nothing: false })
            }
        }
    }

    async fn take_lock(&self) -> io::Result<Option<Stdio>> {
        let Some(path) = &self.lock else { return Ok(Some(Stdio::null())) };
        let file = File::options().append(true).create(true).mode(0o600).open(path)?;
        let deadline = Instant::now() + self.config.timeout.0 + EXIT_TIMEOUT;
        while Instant::now() < deadline {
            match file.try_lock() {
                Ok(()) => return Ok(Some(file.into())),
                Err(TryLockError::WouldBlock) => tokio::time::sleep(EXIT_TIMEOUT / 300).await,
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
        Ok(None)
    }
}
