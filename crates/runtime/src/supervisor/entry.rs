//! The start of a supervisor's process.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;

use anyhow::Context;

use super::life;
use super::link::Link;
use super::outcome::OutcomeFile;
use super::plan::Plan;
use super::steps::Relay;
use jobfence_sys::{Channel, Inherited};

/// The entry point of `jobfence supervise`, which `Plan::spawn` starts.
pub fn main(relay: Relay) -> anyhow::Result<()> {
    let inherited = Inherited::claim();
    init_process()?;
    supervise(inherited, relay)
}

pub fn init_process() -> anyhow::Result<()> {
    nix::sys::prctl::set_name(c"jobfence")?;
    Ok(std::env::set_current_dir("/")?)
}

pub fn supervise(mut given: impl Iterator<Item = OwnedFd>, relay: Relay) -> anyhow::Result<()> {
    let mut next = || given.next().context("this command is for jobfence's own use");
    let plan = Plan::read(File::from(next()?))?;
    let mut link = Link::default();
    if plan.has_daemon {
        link.listener = Some(UnixListener::from(next()?));
        link.outcome = Some(OutcomeFile::from(File::from(next()?)));
    }
    let client = plan.run.attached.then(&mut next).transpose()?;
    let client = client.map(|socket| Channel::untrusted(socket.into())).transpose()?;
    life::run_job(plan, client, link, relay)
}
