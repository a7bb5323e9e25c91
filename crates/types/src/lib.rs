//! Plain data that all other crates share, and the configuration file.

mod array;
mod checks;
pub mod config;
mod cpus;
mod dependency;
pub mod document;
mod event;
mod gpu_offer;
mod gpu_share;
mod gpus;
mod ids;
mod level;
mod mail;
mod open_mode;
mod output;
mod queue_attributes;
mod ranks;
mod reading;
mod report;
mod request;
mod request_key;
mod result;
mod signal;
mod size;
mod slice;
mod span;
mod spec;
mod tasks;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
mod text;
mod usage;
mod value;
mod verdict;

pub use array::{Array, ArrayTask, JobRef};
pub use checks::{
    Invalid, check_comment, check_label, check_no_directives, check_path, first_directive,
};
pub use cpus::{CpuSet, CpuShare};
pub use dependency::{Condition, Dependency, Term};
pub use event::{Cursor, Event, Happening};
pub use gpu_offer::{CardOffer, GpuOffer, SliceOffer};
pub use gpu_share::{GpuShare, SHARE_OVERHEAD, ShareSize};
pub use gpus::{Gpu, GpuFault, GpuRequest, GpuUsage, Gres};
pub use ids::{JobId, StepId, Uid};
pub use level::{Enforcement, Level};
pub use mail::{MailType, check_address};
pub use open_mode::OpenMode;
pub use output::OutputNames;
pub use queue_attributes::{
    DEFAULT_PARTITION, JobChange, Licences, PendingReason, QueueAttributes, Requeued,
};
pub use ranks::Ranks;
pub use reading::{Reading, Timings, Xids};
pub use report::{Allocation, Report, RequeueMode, StepReport, Summary};
pub use request::{CpuRequest, IoLimits, Offer, Request};
pub use request_key::RequestKey;
pub use result::JobResult;
pub use signal::{Signal, Steps, Warning};
pub use size::Bytes;
pub use slice::{Slice, Spot, is_profile_name};
pub use span::{Span, TimeLimit};
pub use spec::{Rlimit, Spec, StepSpec, Umask, program_name};
pub use tasks::{Reach, Spread, Task, TaskSet, TasksReport};
pub use text::{OsText, printable};
pub use usage::{Efficiency, FullFileSystem, Lack, Usage};
pub use verdict::{Cause, State, Verdict};
