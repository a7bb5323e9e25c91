//! jobfence runs jobs inside a cgroup v2 fence, and reports how they truly ended.
//!
//! Each module may import only those listed before it in `docs/architecture.md`.
#![cfg_attr(
    not(test),
    deny(clippy::unwrap_used, clippy::expect_used, clippy::print_stdout, clippy::print_stderr)
)]

mod api;
mod check;
mod cli;
mod config;
mod controller;
mod fence;
mod gpu;
mod hooks;
mod job;
mod launch;
mod log;
mod metrics;
mod node;
mod service;
mod supervisor;
mod sys;

fn main() -> std::process::ExitCode {
    cli::main()
}

/// Property tests try the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
