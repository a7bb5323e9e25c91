//! The node: admission, the allocator, the journal, recovery, drain and events.
//!
//! [`Node`] is the interface that controllers use. A controller decides what runs and when;
//! the node decides whether it can be fenced, and fences it.

mod accounts;
mod allocator;
mod assignment;
mod available_gpus;
mod controller;
mod counters;
mod error;
mod gpus;
mod inventory;
mod jobs;
mod journal;
mod journal_recovery;
mod mig_manager;
mod node;
mod notifier;
mod outcomes;
mod placement;
mod ports;
mod queue_update;
mod quota;
mod registry;
mod snapshot;
mod started;
mod state_dir;
mod status;
mod submission;
mod supervisor_query;
mod time_share;
mod unqueued;
mod wait;
mod wall_clock;

pub use accounts::{Caller, LOOKUP_ROLE, find_account, find_account_with_groups, look_up_user};
pub use assignment::{
    AssignableCard, AssignedGpus, Assignment, Device, Fraction, GpuAssignment, PossibleSlice,
};
pub use controller::{Controller, Gap, LicenceStatus, Probe, QueueStatus, Severity};
pub use error::{Error, Result};
pub use inventory::Inventory;
pub use journal::{AttemptFilter, Filter, StateEntry};
pub use node::{Events, Node};
pub use outcomes::Outcomes;
pub use placement::place_near;
pub use ports::choose_ports;
pub use queue_update::{Stage, Supply, Update};
pub use registry::{Accepted, Wait};
pub use snapshot::{JobsByGpu, RunningJob, Snapshot};
pub use state_dir::StateDir;
pub use status::{
    Drain, DrainCause, GpuList, GpuStatus, NodeState, SliceOrigin, SliceStatus, Status,
};
pub use submission::{Reopened, Submission};
pub use time_share::TimeShare;
