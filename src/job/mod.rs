//! Plain data that every other module speaks in. No I/O.

mod array;
mod cpus;
mod dependency;
pub mod document;
mod event;
mod gpu_offer;
mod gpu_share;
mod gpus;
mod ids;
mod mail;
mod output;
mod ranks;
mod reading;
mod report;
mod request;
mod signal;
mod size;
mod slice;
mod span;
mod spec;
mod tasks;
mod text;
mod ticket;
mod value;

pub use array::{Array, ArrayTask, JobRef};
pub use cpus::{CpuSet, CpuShare};
pub use dependency::{Condition, Dependency, Term};
pub use event::{Cursor, Event, Happening};
pub use gpu_offer::{CardOffer, GpuOffer, SliceOffer};
pub use gpu_share::{GpuShare, SHARE_OVERHEAD, ShareSize};
pub use gpus::{Gpu, GpuFault, GpuRequest, GpuUsage, Gres};
pub use ids::{JobId, StepId, Uid};
pub use mail::{MailType, check_address};
pub use output::OutputNames;
pub use ranks::Ranks;
pub use reading::{Reading, Timings, Xids};
pub use report::{
    Allocation, Cause, Comeback, Efficiency, Enforcement, Level, Report, State, StepReport,
    Summary, Usage, Verdict,
};
pub use request::{CpuRequest, IoLimits, Offer, Request};
pub use signal::{Signal, Steps, Warning};
pub use size::Bytes;
pub use slice::{Slice, Spot, is_profile_name};
pub use span::{Span, TimeLimit};
pub use spec::{
    Invalid, Rlimit, Spec, StepSpec, Umask, check_comment, check_label, check_path, program_name,
};
pub use tasks::{Reach, Spread, Task, TaskSet, TasksReport};
pub use text::{OsText, printable};
pub use ticket::{DEFAULT_PARTITION, JobChange, Licences, Requeued, Standing, Ticket};
