//! The process that calls one SPANK plugin's `job_prolog` or `job_epilog`. To its chain it is one more program.

use anyhow::Context as _;

use super::variables::CONTEXT;
use jobfence_spank::{Callback, Context, Job, Stack};
use jobfence_types::{Plugin, StepPlugins, Uid};

pub const PLUGIN_ROLE: &str = "spank-hook";

/// It reads the plugin from stdin, and the job from the hook's variables.
pub fn run_plugin() -> anyhow::Result<()> {
    let plugin: Plugin = serde_json::from_reader(std::io::stdin())?;
    let number = |name| anyhow::Ok(std::env::var(name).context(name)?.parse()?);
    let (id, uid, gid) =
        (number("SLURM_JOB_ID")?, Uid(number("SLURM_JOB_UID")?), number("SLURM_JOB_GID")?);
    let job =
        Job { id, uid, gid, groups: Vec::new(), argv: Vec::new(), step: StepPlugins::default() };
    let mut stack = Stack::new(Context::Hook, Some(job));
    stack.load(&plugin, &drop)?;
    let is_prolog = std::env::var(CONTEXT)?.starts_with("prolog");
    stack.call(if is_prolog { Callback::JobProlog } else { Callback::JobEpilog }, None, &drop)
}
