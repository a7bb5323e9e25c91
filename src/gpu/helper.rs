//! Running the helper, with a deadline.

use std::io;
use std::process::Stdio;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};

use super::Survey;
use crate::config;

pub const ROLE: &str = "survey-gpus";
const DEATH_PATIENCE: Duration = Duration::from_secs(1);

pub struct Helper {
    config: config::Gpu,
    /// One that has missed its deadline. No other starts until it is gone.
    overdue: Option<Child>,
}

impl Helper {
    pub fn new(config: config::Gpu) -> Self {
        Self { config, overdue: None }
    }

    /// The error is a sentence for the node's users.
    pub async fn survey(&mut self) -> Result<Survey, String> {
        self.try_survey()
            .await
            .unwrap_or_else(|error| Err(format!("the GPU helper failed: {error}")))
    }

    async fn try_survey(&mut self) -> io::Result<Result<Survey, String>> {
        let hung = format!("NVML gave no answer in {}", self.config.timeout);
        if let Some(child) = &mut self.overdue {
            if tokio::time::timeout(DEATH_PATIENCE, child.wait()).await.is_err() {
                return Ok(Err(format!("{hung}, and the helper does not die of SIGKILL")));
            }
            self.overdue = None;
        }
        let mut command = Command::new("/proc/self/exe");
        command.arg0("jobfence").arg(ROLE).arg(&self.config.nvml_library).kill_on_drop(true);
        let mut child =
            command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let (mut answer, mut complaint) = (Vec::new(), Vec::new());
        let (mut stdout, mut stderr) =
            child.stdout.take().zip(child.stderr.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        let finish = async {
            let (out, err) = (stdout.read_to_end(&mut answer), stderr.read_to_end(&mut complaint));
            futures_util::future::try_join(out, err).await?;
            child.wait().await
        };
        let Ok(status) = tokio::time::timeout(self.config.timeout.0, finish).await else {
            child.start_kill()?;
            self.overdue = Some(child);
            return Ok(Err(hung));
        };
        let status = status?;
        if status.success() {
            return Ok(Ok(serde_json::from_slice(&answer)?));
        }
        let complaint = String::from_utf8_lossy(&complaint);
        let own_words = complaint.lines().rev().find_map(|line| line.strip_prefix("jobfence: "));
        Ok(Err(
            own_words.map_or_else(|| format!("the GPU helper crashed ({status})"), str::to_owned)
        ))
    }

    /// For a command that has no runtime.
    pub fn survey_once(config: config::Gpu) -> io::Result<Result<Survey, String>> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(runtime.block_on(Self::new(config).survey()))
    }
}
