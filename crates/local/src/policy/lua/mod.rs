//! The helper process: it reads the script, gives up its privileges, and runs the script once.

mod confinement;
mod crane;
mod interpreter;
mod job_desc;
mod progress;
mod source;

use std::sync::Arc;

use anyhow::Context;

use super::protocol::{Ending, Fault, Task};
use progress::Progress;

pub fn main() -> anyhow::Result<()> {
    let Task { script, call } = progress::receive()?;
    let progress = Arc::new(Progress::new(script.keeps_debug_lines));
    let text = match source::read(&script) {
        Ok(text) => text,
        Err(error) => progress.finish(Ending::Failed(Fault::nowhere(format!("{error:#}")))),
    };
    let lua = interpreter::new(&progress)?;
    confinement::drop_privileges().context("cannot give up its privileges")?;
    progress.clone().finish_after(script.timeout).context("cannot start its timer")?;
    confinement::limit_resources(&script).context("cannot limit its resources")?;
    // `lua` is never dropped, since that would run the script's finalisers after its verdict.
    progress.finish(interpreter::run(&lua, &text, call, script.memory, &progress))
}
