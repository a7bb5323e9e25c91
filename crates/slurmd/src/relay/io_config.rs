//! A relay's I/O configuration. It is journalled, and may be read by a supervisor from an earlier release.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::link;
use jobfence_slurm_proto::auth::Signer;
use jobfence_slurm_proto::munge::MungeConfig;
use jobfence_slurm_proto::sack;
use jobfence_slurm_proto::wire::numbers::code;
use jobfence_slurm_proto::wire::{StepName, Version, Wire, encode};
use jobfence_types::{OsText, Uid};

pub const VERSION: u32 = 1;
/// The version of a step that needs what the first release's supervisor lacks, so that it refuses the step.
pub const WITH_ADDITIONS: u32 = 2;
/// How long a daemon may be down: Slurm's default `SlurmdTimeout`, after which the job is ended anyway.
pub(super) const DAEMON_TIMEOUT: Duration = Duration::from_secs(300);
pub(super) const TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Serialize, Deserialize)]
pub struct IoConfig {
    pub version: u32,
    pub node: String,
    /// The step's name, such as `12.batch`.
    pub step: String,
    pub uid: Uid,
    #[serde(rename = "seal")]
    pub munge: MungeConfig,
    /// Under `auth/slurm`, the socket that signs in munged's place.
    #[serde(default)]
    pub sack: Option<PathBuf>,
    /// srun's addresses, and the key that authenticates the I/O connection. `None` for a batch script.
    pub srun: Option<(Srun, OsText)>,
    /// Set only on the node that has the step's terminal.
    pub window: Option<Window>,
    pub appends: bool,
    /// Whether output goes to srun in whole lines. If not, stdout is a pty, so that programs flush.
    pub is_buffered: bool,
    /// The width of the rank label on each line written to a file. srun labels the output that it receives itself.
    pub label_width: Option<usize>,
    /// Lines for the first task's stderr.
    pub remarks: Vec<String>,
    pub tasks: Vec<Streams>,
    /// Whether srun waits for the tasks' pids, for a parallel debugger.
    #[serde(default)]
    pub is_debugged: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mpi: Option<Mpi>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub x11: Option<X11>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Srun {
    /// The version in which srun launched the step.
    #[serde(default)]
    pub protocol: Version,
    #[serde(default)]
    pub unique: u64,
    /// Whether an OOM kill here must end the step on its other nodes.
    #[serde(default)]
    pub oom_kills_step: bool,
    pub job: u32,
    pub step: u32,
    pub component: u32,
    /// This node's index among the step's nodes.
    pub node_index: u32,
    pub ranks: Vec<u32>,
    pub replies: SocketAddr,
    pub streams: SocketAddr,
    pub signals_are_success: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub socket: Option<StepSocket>,
}

/// The abstract socket on which a relay gets messages from the daemon.
#[derive(Clone, Serialize, Deserialize)]
pub struct StepSocket {
    pub name: String,
    /// The job that other nodes' MPI messages name: the first component, in a heterogeneous job. It is srun's word.
    pub mpi_job: Option<u32>,
}

/// The first byte of a message on a `StepSocket`.
pub mod message {
    pub const PMI2: u8 = 0;
    pub const PMIX: u8 = 1;
    /// Of a slurmd's own kind of PMIx.
    pub const FOREIGN_PMIX: u8 = 2;
    /// A `Reader`, in JSON.
    pub const ATTACH: u8 = 3;
}

/// A `sattach`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Reader {
    pub srun: Srun,
    pub uid: Uid,
    pub key: OsText,
}

pub type Address = (String, u16);

/// This node's place in a step with `--mpi`. All components of a heterogeneous step count as one.
#[derive(Clone, Serialize, Deserialize)]
pub struct Mpi {
    pub job: u32,
    pub step: u32,
    /// The world rank of the first task of this node's component.
    pub first_rank: u32,
    /// Each slurmctld, and who may decode a token for it.
    pub controllers: (Vec<Address>, Uid),
    pub protocol: Protocol,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Protocol {
    Pmi2(Pmi),
    Pmix(Pmix),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Pmi {
    pub size: u32,
    pub mapping: String,
    pub srun: SocketAddr,
    pub node_index: u32,
    pub nodes_below: u32,
    /// The node above. `None` reports to srun.
    pub parent: Option<Address>,
    /// Where a slurmd has the step's socket.
    pub path: String,
}

impl Pmi {
    /// srun gives these variables to the nodes, and tasks do not get them.
    pub const FOR_THE_NODE: [&str; 3] =
        ["SLURM_PMI2_SRUN_PORT", "SLURM_PMI2_STEP_NODES", "SLURM_PMI2_PROC_MAPPING"];
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Pmix {
    /// Each node's, if it is known.
    pub addresses: Vec<Option<Address>>,
    /// Where srun takes the code of an abort.
    pub abort_agent: Option<SocketAddr>,
}

impl Pmix {
    /// How the path in our messages starts. No slurmd has such a socket.
    pub const PATH: &str = "/dev/null/jobfence-pmix";
}

impl Mpi {
    /// `None` for PMIx.
    pub fn pmi_world(&self) -> Option<jobfence_pmi::World> {
        let Protocol::Pmi2(Pmi { size, mapping, .. }) = &self.protocol else { return None };
        Some(jobfence_pmi::World {
            name: format!("{}.{}", self.job, self.step),
            size: *size,
            mapping: mapping.clone(),
        })
    }
}

/// How a job's X clients reach the user's display.
#[derive(Clone, Serialize, Deserialize)]
pub struct X11 {
    /// The `salloc` or `srun` that made the allocation, and its protocol.
    pub allocator: Address,
    pub protocol: Version,
    pub job: u32,
    /// A host and port there, or a socket's path.
    pub target: Address,
    /// In hexadecimal.
    pub cookie: String,
    /// Unset, the step gets a file of its own.
    pub authority: Option<OsText>,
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
    /// Signs as the job's user.
    pub fn signer(&self) -> Box<dyn Signer> {
        match self.sack.clone() {
            Some(socket) => Box::new(sack::Client { socket, hash: self.munge.hash }),
            None => Box::new(self.munge.clone()),
        }
    }

    /// For `TaskSet::relay`. `has_additions` is true for a step with plugins or a container.
    pub fn into_value(mut self, has_additions: bool) -> serde_json::Result<serde_json::Value> {
        self.version = if has_additions || self.mpi.is_some() || self.x11.is_some() {
            WITH_ADDITIONS
        } else {
            VERSION
        };
        serde_json::to_value(self)
    }

    /// The number of tasks whose stdout goes to srun, and of those whose stderr does.
    pub fn streams_to_srun(&self) -> (u32, u32) {
        let count = |place: fn(&Streams) -> &Place| {
            self.tasks.iter().map(|task| u32::from(*place(task) == Place::Srun)).sum()
        };
        (count(|task| &task.output), count(|task| &task.error))
    }

    /// The tasks' output files and input files.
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
        StepName { unique: self.unique, job: self.job, step: self.step, component: self.component }
    }

    /// The wait status to report: 0 for a signal other than an OOM kill, if srun asked for that.
    pub fn reported(&self, status: u32) -> u32 {
        if self.signals_are_success && status & 0x7f != 0 && status != code::OUT_OF_MEMORY {
            0
        } else {
            status
        }
    }

    /// Sends srun a message, with a token that only the job's user can decode.
    pub async fn tell(
        &self,
        signer: &dyn Signer,
        uid: Uid,
        kind: u16,
        body: &(impl Wire + Sync),
    ) -> anyhow::Result<()> {
        let frame = signer.frame(self.protocol, kind, &encode(self.protocol, body), uid).await?;
        Ok(link::exchange(self.replies, &frame, TIMEOUT).await.map(drop)?)
    }
}
