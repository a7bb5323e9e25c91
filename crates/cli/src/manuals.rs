//! Man pages and shell completions, made from the command line's grammar.

use std::io::Write;
use std::path::Path;

use anyhow::Context;
use clap::CommandFactory;
use clap_complete::Shell;

use super::args::Cli;

pub fn write_man_pages(directory: &Path) -> anyhow::Result<()> {
    std::fs::create_dir_all(directory)
        .and_then(|()| clap_mangen::generate_to(Cli::command(), directory))
        .with_context(|| directory.display().to_string())
}

pub fn print_completions(shell: Shell) -> anyhow::Result<()> {
    // Given stdout itself, the generator would panic on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "jobfence", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}
