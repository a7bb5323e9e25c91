//! The client side of an attached step: passes our stdio to it, and forwards keys, signals and job control.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use nix::poll::PollFlags;
use nix::sys::signal::{self, SigSet};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, dup2_stdin, dup2_stdout, geteuid};

use super::relay::{Relay, is_our_terminal};
use jobfence_runtime::launch::{
    Descriptors, FromClient, MAX_FURTHER_DESCRIPTORS, Terminal, ToClient,
};
use jobfence_sys::{self as sys, Channel, Inherited, wait_for};
use jobfence_types::{Report, Signal, StepId, Uid};

const PASSED_ON: [signal::Signal; 9] = [
    signal::SIGHUP,
    signal::SIGINT,
    signal::SIGQUIT,
    signal::SIGTERM,
    signal::SIGUSR1,
    signal::SIGUSR2,
    signal::SIGALRM,
    signal::SIGWINCH,
    signal::SIGTSTP,
];
/// Signals stay blocked for this long during a launch. After that they kill us, like any waiting command.
const LAUNCH_HOLDS_SIGNALS: Duration = Duration::from_secs(5);
/// A wait shorter than this is not worth a message.
const QUIET_WAIT: Duration = Duration::from_secs(1);

pub enum AttachOutcome {
    Ended(StepId, Box<Report>),
    LostWhileWaiting,
    LostWhileRunning,
}

pub struct Foreground {
    relay: Option<Relay>,
    /// Inherited descriptors other than stdio, such as the pipe of a `<(…)`. Held until they are sent to the step.
    inherited: Vec<OwnedFd>,
    /// The last signal that a key raised on the job's pty, and that our own process group therefore did not get.
    pub typed: Option<Signal>,
    /// Said just before the step starts.
    pub greeting: Option<String>,
}

impl Foreground {
    pub fn new() -> anyhow::Result<Self> {
        let inherited = Inherited::claim_all()?;
        ensure!(
            inherited.len() <= MAX_FURTHER_DESCRIPTORS,
            "{} descriptors are open beside stdio, and a job can be given {MAX_FURTHER_DESCRIPTORS}",
            inherited.len()
        );
        Ok(Self {
            inherited,
            typed: None,
            greeting: None,
            relay: Relay::open()
                .map_err(|error| anyhow::anyhow!("cannot make a terminal for the job: {error}"))?,
        })
    }

    pub fn terminal(&self) -> Option<Terminal> {
        self.relay.as_ref().map(|relay| relay.mode)
    }

    /// Serves the step until it ends. `on_delay` is called once if it does not start soon.
    pub fn follow_step(
        &mut self,
        mut step: Channel,
        owner: Uid,
        on_delay: impl FnOnce(),
    ) -> anyhow::Result<AttachOutcome> {
        if !step.has_unread() && wait_for(&[(&step, PollFlags::POLLIN)], QUIET_WAIT)? == [false] {
            on_delay();
        }
        match step.receive() {
            // As with sudo, descriptors other than stdio are not passed to another user's job.
            Ok(ToClient::SendDescriptors { takes_further }) => {
                self.inherited.retain(|_| takes_further && owner.0 == geteuid().as_raw())
            }
            Ok(ToClient::Ended { step, report }) => return Ok(AttachOutcome::Ended(step, report)),
            Ok(ToClient::Refused { reason }) => bail!(reason),
            Ok(other) => bail!("the job began with {other:?}, which this release does not expect"),
            Err(_) => return Ok(AttachOutcome::LostWhileWaiting),
        }
        self.greeting.take().into_iter().for_each(super::say);
        let mut wanted = SigSet::empty();
        for signal in PASSED_ON {
            // Under nohup, the bare command would not get SIGHUP either.
            if !sys::is_ignored(Signal(signal as i32))? {
                wanted.add(signal);
            }
        }
        wanted.thread_block()?;
        self.hand_over(&step, owner)?;
        let parting = self.serve(&mut step, &wanted);
        self.relay.as_mut().map(Relay::pause).transpose()?;
        if !matches!(parting, Ok(AttachOutcome::Ended(..))) {
            wanted.thread_unblock()?;
        }
        parting
    }

    fn hand_over(&mut self, step: &Channel, owner: Uid) -> io::Result<()> {
        let stdio = (io::stdin(), io::stdout(), io::stderr());
        let mut descriptors = vec![stdio.0.as_fd(), stdio.1.as_fd(), stdio.2.as_fd()];
        let inherited = std::mem::take(&mut self.inherited);
        let mut further: Vec<_> = inherited.iter().map(|fd| (fd.as_raw_fd(), fd.as_fd())).collect();
        if let Some(relay) = &self.relay {
            if geteuid().is_root() {
                relay.give_to(owner)?;
            }
            descriptors
                .iter_mut()
                .chain(further.iter_mut().map(|(_, fd)| fd))
                .filter(|fd| is_our_terminal(**fd))
                .for_each(|fd| *fd = relay.slave.as_fd());
            descriptors.push(relay.slave.as_fd());
        }
        match Descriptors::send(step, &descriptors, &further) {
            // The launch has already failed, and its report is waiting to be read.
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset
                ) => {}
            result => result?,
        }
        // Close our stdin and stdout, or the rest of a pipeline would not see EOF when the job closes its copies.
        let null = File::options().read(true).write(true).open("/dev/null")?;
        Ok(dup2_stdin(&null).and_then(|()| dup2_stdout(&null))?)
    }

    fn serve(&mut self, step: &mut Channel, wanted: &SigSet) -> anyhow::Result<AttachOutcome> {
        let signals = SignalFd::with_flags(wanted, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        let began = Instant::now();
        let mut started = false;
        loop {
            while let Some(message) = step.take()? {
                match (message, &mut self.relay) {
                    (ToClient::Ended { step, report }, _) => {
                        return Ok(AttachOutcome::Ended(step, report));
                    }
                    (ToClient::Started, relay) => {
                        started = true;
                        wanted.thread_block()?;
                        if let Some(relay) = relay {
                            relay.wants_keyboard |= relay.mode == Terminal::Foreground;
                            relay.retake_keyboard()?;
                        }
                    }
                    (ToClient::WantsKeyboard, Some(relay)) => relay.take_keyboard()?,
                    (ToClient::Stderr { text }, relay) => {
                        relay.as_mut().map(Relay::pause).transpose()?;
                        // If stderr is closed, there is nowhere to report the error.
                        drop(io::stderr().write_all(text.as_bytes()));
                    }
                    (ToClient::Stopped, _) => self.stop_with(step)?,
                    _ => {}
                }
            }
            if !started && began.elapsed() > LAUNCH_HOLDS_SIGNALS {
                wanted.thread_unblock()?;
            }
            // Poll, since a running process gets no signal when `fg` gives it the terminal.
            let lacks_keyboard =
                self.relay.as_mut().map(Relay::retake_keyboard).transpose()? == Some(false);
            let must_look_again = !started || lacks_keyboard;
            // Until the step starts, the launch child reads the connection, so we must not send signals on it.
            let signal_interest = if started { PollFlags::POLLIN } else { PollFlags::empty() };
            let mut sources =
                vec![(step.as_fd(), PollFlags::POLLIN), (signals.as_fd(), signal_interest)];
            // Output also waits for the start: written before the terminal is raw, it would get each CR twice.
            sources.extend(self.relay.iter().filter(|_| started).flat_map(Relay::interests));
            let ready = wait_for(
                &sources,
                Duration::from_millis(if must_look_again { 200 } else { 3_600_000 }),
            )?;

            if let Some(relay) = self.relay.as_mut().filter(|_| started) {
                if ready.get(3) == Some(&true)
                    && let Some(signal) = relay.read_keys()?
                {
                    self.typed = Some(signal).filter(|it| it.0 != libc::SIGTSTP).or(self.typed);
                    step.offer(&FromClient::Typed { signal });
                }
                relay.pump()?;
            }
            while let Some(info) = if started { signals.read_signal()? } else { None } {
                self.pass_on(Signal(info.ssi_signo.cast_signed()), step)?;
            }
            if ready[0] && step.fill().is_err() {
                return Ok(AttachOutcome::LostWhileRunning);
            }
        }
    }

    fn pass_on(&mut self, signal: Signal, step: &Channel) -> anyhow::Result<()> {
        match (signal.0, &self.relay) {
            (libc::SIGWINCH, Some(relay)) => relay.resize()?,
            // With no terminal the step leads its own session, where SIGTSTP has no effect.
            (libc::SIGTSTP, None) => {
                step.offer(&FromClient::Signal { signal: Signal::STOP });
                self.stop_with(step)?;
            }
            _ => {
                step.offer(&FromClient::Signal { signal });
            }
        }
        Ok(())
    }

    /// Suspends this process until the shell continues it, then continues the step. The job's clock keeps running.
    fn stop_with(&mut self, step: &Channel) -> anyhow::Result<()> {
        // In raw mode Ctrl-Z reached the job alone, and not the rest of our pipeline.
        let whole_group = self.relay.as_ref().is_some_and(Relay::has_keyboard);
        self.relay.as_mut().map(Relay::pause).transpose()?;
        signal::kill(if whole_group { Pid::from_raw(0) } else { Pid::this() }, signal::SIGTSTP)?;
        let before =
            SigSet::from(signal::SIGTSTP).thread_swap_mask(signal::SigmaskHow::SIG_UNBLOCK)?;
        before.thread_set_mask()?;
        step.offer(&FromClient::Signal { signal: Signal::CONT });
        Ok(())
    }
}
