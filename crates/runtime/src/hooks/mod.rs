//! Runs the site's hooks, builds their environment, and parses a TaskProlog's output.

mod answer;
mod chain;
mod login;
mod plugin;
mod root;
mod task;
mod variables;

pub use chain::{Chain, Kind};
pub use login::log_in;
pub use plugin::{PLUGIN_ROLE, run_plugin};
pub use root::{EXIT_TIMEOUT, ROLE, RootRun, run_as_role};
pub use task::{prepare_task, run_task_epilog};
pub use variables::{JobFacts, describe_ending, for_health_check, for_notify, node_name};
