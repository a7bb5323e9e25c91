//! What a step's relay is told. It may run in a supervisor of an earlier release, and the journal keeps it.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::controller::slurm::auth::MungeConfig;
use crate::controller::slurm::launch::Launch;
use crate::controller::slurm::link;
use crate::controller::slurm::wire::numbers::{code, step};
use crate::controller::slurm::wire::{StepName, Wire, encode};
use crate::job::{OsText, Uid};

pub(super) const VERSION: u32 = 1;
pub(super) const TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Serialize, Deserialize)]
pub struct IoConfig {
    pub version: u32,
    pub node: String,
    /// As in `12.batch`.
    pub step: String,
    pub uid: Uid,
    #[serde(rename = "seal")]
    pub munge: MungeConfig,
    /// With the key that opens its I/O connection. A batch script has none.
    pub srun: Option<(Srun, OsText)>,
    /// For the node that has the terminal.
    pub window: Option<Window>,
    pub appends: bool,
    /// Whether srun gets whole lines. If not, stdout is a terminal, so that programs flush.
    pub is_buffered: bool,
    /// Of the rank before each line of a file. srun labels what it gets by itself.
    pub label_width: Option<usize>,
    /// Lines for the first task's stderr.
    pub remarks: Vec<String>,
    pub tasks: Vec<Streams>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Srun {
    pub job: u32,
    pub step: u32,
    pub component: u32,
    /// The node's place among the step's.
    pub node_index: u32,
    pub ranks: Vec<u32>,
    pub replies: SocketAddr,
    pub streams: SocketAddr,
    pub signals_are_success: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Window {
    pub resizes: Option<SocketAddr>,
    pub columns: u16,
    pub rows: u16,
}

#[derive(Serialize, Deserialize)]
pub struct Streams {
    pub rank: u32,
    pub input: Place,
    pub output: Place,
    pub error: Place,
}

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Place {
    Srun,
    Nowhere,
    File(OsText),
}

impl IoConfig {
    pub fn new(launch: &Launch, open_mode: u8, tasks: Vec<Streams>) -> Self {
        let (site, StepName { job, step, .. }) = (&launch.view.site, &launch.job_credential.step);
        Self {
            version: VERSION,
            node: site.name.clone(),
            step: match *step {
                step::BATCH => format!("{job}.batch"),
                step::INTERACTIVE => format!("{job}.interactive"),
                number => format!("{job}.{number}"),
            },
            uid: launch.account.uid,
            munge: site.munge.clone(),
            srun: None,
            window: None,
            appends: open_mode == 1 || (open_mode == 0 && site.appends_output),
            is_buffered: true,
            label_width: None,
            remarks: Vec::new(),
            tasks,
        }
    }

    /// Those that it writes, and those that it reads.
    pub fn files(&self) -> (Vec<OsText>, Vec<OsText>) {
        let outputs =
            self.tasks.iter().flat_map(|task| [&task.output, &task.error]).filter_map(Place::path);
        (
            outputs.cloned().collect(),
            self.tasks.iter().filter_map(|task| task.input.path()).cloned().collect(),
        )
    }
}

impl Place {
    pub fn path(&self) -> Option<&OsText> {
        if let Self::File(path) = self { Some(path) } else { None }
    }
}

impl Srun {
    pub fn name(&self) -> StepName {
        StepName { component: self.component, ..StepName::new(self.job, self.step) }
    }

    /// The wait status as srun has asked to hear it.
    pub fn reported(&self, status: u32) -> u32 {
        if self.signals_are_success && status & 0x7f != 0 && status != code::OUT_OF_MEMORY {
            0
        } else {
            status
        }
    }

    /// Only the job's user can decode the token.
    pub async fn tell(
        &self,
        munge: &MungeConfig,
        uid: Uid,
        kind: u16,
        body: &(impl Wire + Sync),
    ) -> anyhow::Result<()> {
        let frame = munge.frame(kind, &encode(body), uid).await?;
        Ok(link::exchange(self.replies, &frame, TIMEOUT).await.map(drop)?)
    }
}
