//! One job's life. The supervisor is a process of its own, with one thread and no runtime, so
//! that the job needs no daemon.

mod assigned;
mod beginning;
mod clock;
mod ending;
mod environment;
mod errands;
mod further;
mod hooks;
mod idleness;
mod isolation;
mod life;
mod mps;
mod notices;
mod orders;
mod outcome;
mod plan;
mod protocol;
mod readings;
mod reporting;
mod salvage;
mod share;
mod step;
mod task_set;
mod timekeeping;
mod verdict;
mod wakeups;

use std::fs::File;
use std::os::unix::net::UnixListener;
use std::time::Duration;

use anyhow::Context;

pub use beginning::UNBUILT_FENCE;
pub use outcome::{Outcome, OutcomeFile};
pub use plan::{Admitted, Plan, ROLE, Rules};
pub use protocol::{Bulletin, Envelope, Order, Reply};
pub use task_set::Relay;

use crate::job::Report;
use crate::launch::Channel;
use crate::sys::Inherited;

/// The entry point of `jobfence supervise`, which `Plan::spawn` starts.
pub fn main(relay: Relay) -> anyhow::Result<()> {
    let mut inherited = Inherited::claim();
    let mut next = || inherited.next().context("this command is for jobfence's own use");
    let plan = Plan::read(File::from(next()?))?;
    nix::sys::prctl::set_name(c"jobfence")?;
    std::env::set_current_dir("/")?;
    let mut link = Link::default();
    if plan.has_daemon {
        link.listener = Some(UnixListener::from(next()?));
        link.outcome = Some(OutcomeFile::from(File::from(next()?)));
    }
    let client = plan.run.attached.then(&mut next).transpose()?;
    let client = client.map(|socket| Channel::untrusted(socket.into())).transpose()?;
    life::live(plan, client, link, relay)
}

/// The supervisor's ties to a daemon. A job that runs without one has none.
#[derive(Default)]
struct Link {
    listener: Option<UnixListener>,
    outcome: Option<OutcomeFile>,
    watcher: Option<Channel>,
}

impl Link {
    /// A daemon that is not keeping up is cut off; it connects again and gets the latest.
    fn publish(&mut self, news: &impl serde::Serialize) {
        self.watcher.take_if(|watcher| !watcher.offer(news));
    }

    fn save(&self, report: &mut Report, awaits_epilog: bool) {
        if let Some(Err(error)) =
            self.outcome.as_ref().map(|file| file.record(report, awaits_epilog))
        {
            report.note(format!("the outcome could not be saved: {error}"));
        }
    }

    /// Makes the ending durable, and gives the daemon a moment to journal it, so that a client
    /// that hears of it from us finds it there too.
    fn conclude(&mut self, report: &mut Report) {
        self.save(report, false);
        self.publish(report);
        if let Some(watcher) = &self.watcher {
            // It hangs up when it is done. The file serves if it never does.
            drop(crate::sys::wait_for(
                &[(watcher, nix::poll::PollFlags::POLLIN)],
                Duration::from_secs(2),
            ));
        }
    }
}
