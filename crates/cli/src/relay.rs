//! Carries bytes between our terminal and a fresh pty for the step, so that a job never holds
//! the terminal of whoever started it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;

use nix::fcntl::OFlag;
use nix::poll::PollFlags;
use nix::pty::{PtyMaster, grantpt, posix_openpt, ptsname_r, unlockpt};
use nix::sys::termios::{self, LocalFlags, OutputFlags, SetArg, SpecialCharacterIndices, Termios};
use nix::unistd::{getpgrp, getsid, tcgetpgrp};

use jobfence_runtime::launch::Terminal;
use jobfence_sys as sys;
use jobfence_types::{Signal, Uid};

pub struct Relay {
    pub mode: Terminal,
    real: File,
    master: PtyMaster,
    /// Held open, so that the master never reports POLLHUP.
    pub slave: File,
    pub wants_keyboard: bool,
    /// While the terminal is in raw mode: its original settings, and the raw ones that we set.
    saved: Option<(Termios, Termios)>,
    typed: Vec<u8>,
    hung_up: bool,
}

/// Whether `fd` is our session's controlling terminal.
pub fn is_our_terminal(fd: BorrowedFd) -> bool {
    termios::tcgetsid(fd).is_ok_and(|session| Ok(session) == getsid(None))
}

impl Relay {
    /// `None` if we have no terminal. Even with stdio redirected, a job may want `/dev/tty`.
    pub fn open() -> io::Result<Option<Self>> {
        let open = |path: &str| {
            File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open(path)
        };
        let Ok(real) = open("/dev/tty") else { return Ok(None) };
        let input = is_our_terminal(io::stdin().as_fd());
        let master =
            posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        grantpt(&master)?;
        unlockpt(&master)?;
        let slave = open(&ptsname_r(&master)?)?;

        let piped = nix::sys::stat::fstat(io::stdout())?.st_mode & libc::S_IFMT;
        let piped = matches!(piped, libc::S_IFIFO | libc::S_IFSOCK);
        let mode = if input && !piped && tcgetpgrp(&real) == Ok(getpgrp()) {
            Terminal::Foreground
        } else {
            Terminal::OnDemand
        };
        let mut settings = termios::tcgetattr(&real)?;
        if mode == Terminal::OnDemand {
            // Use the pty's defaults: a pager or the shell's line editor may have changed the real terminal's modes.
            settings = termios::tcgetattr(&slave)?;
            // The real terminal keeps OPOST, since others write to it too, so the pty must not add CRs as well.
            settings.output_flags.remove(OutputFlags::OPOST);
        }
        termios::tcsetattr(&slave, SetArg::TCSANOW, &settings)?;
        let relay = Self {
            mode,
            real,
            master,
            slave,
            wants_keyboard: false,
            saved: None,
            typed: Vec::new(),
            hung_up: false,
        };
        relay.resize()?;
        Ok(Some(relay))
    }

    /// Lets the job open its terminal by name, when root starts it for another user.
    pub fn give_to(&self, uid: Uid) -> io::Result<()> {
        std::os::unix::fs::fchown(&self.slave, Some(uid.0), None)
    }

    pub fn resize(&self) -> io::Result<()> {
        sys::copy_window_size(self.real.as_fd(), self.master.as_fd())
    }

    pub fn has_keyboard(&self) -> bool {
        self.saved.is_some()
    }

    /// Enters raw mode if the job wants input. Returns false if it does, but we are in the background.
    pub fn retake_keyboard(&mut self) -> io::Result<bool> {
        if !self.wants_keyboard || self.has_keyboard() || self.hung_up {
            return Ok(true);
        }
        if tcgetpgrp(&self.real) != Ok(getpgrp()) {
            return Ok(false);
        }
        self.take_keyboard().map(|()| true)
    }

    /// Puts the terminal in raw mode. In the background this stops us with SIGTTOU, as it would the bare command.
    pub fn take_keyboard(&mut self) -> io::Result<()> {
        self.wants_keyboard = true;
        if self.has_keyboard() || self.hung_up {
            return Ok(());
        }
        termios::tcdrain(&self.real)?;
        let saved = termios::tcgetattr(&self.real)?;
        let mut raw = saved.clone();
        termios::cfmakeraw(&mut raw);
        if self.mode == Terminal::OnDemand {
            raw.output_flags = saved.output_flags;
        }
        termios::tcsetattr(&self.real, SetArg::TCSADRAIN, &raw)?;
        self.saved = Some((saved, termios::tcgetattr(&self.real)?));
        self.resize()
    }

    pub fn release_keyboard(&mut self) -> io::Result<()> {
        match self.saved.take() {
            // Restore only if unchanged: another `run` on this terminal may have restored the original settings.
            Some((saved, raw)) if !self.hung_up && termios::tcgetattr(&self.real)? == raw => {
                Ok(termios::tcsetattr(&self.real, SetArg::TCSADRAIN, &saved)?)
            }
            _ => Ok(()),
        }
    }

    /// The descriptors to poll: the pty master, then the real terminal if we should read from it.
    pub fn interests(&self) -> Vec<(BorrowedFd<'_>, PollFlags)> {
        let room = if self.typed.is_empty() { PollFlags::empty() } else { PollFlags::POLLOUT };
        let keyboard = (self.has_keyboard() && self.typed.is_empty())
            .then(|| (self.real.as_fd(), PollFlags::POLLIN));
        [(self.master.as_fd(), PollFlags::POLLIN | room)].into_iter().chain(keyboard).collect()
    }

    /// Reads the keyboard, and says which signal the keys will make the pty send.
    pub fn read_keys(&mut self) -> io::Result<Option<Signal>> {
        let mut buffer = [0; 4096];
        match self.real.read(&mut buffer) {
            Ok(length @ 1..) => self.typed.extend(&buffer[..length]),
            // The terminal hung up. The job learns of that through SIGHUP.
            _ => (self.hung_up, self.saved) = (true, None),
        }
        let mut settings = termios::tcgetattr(&self.slave)?;
        let keys = [
            (SpecialCharacterIndices::VINTR, libc::SIGINT),
            (SpecialCharacterIndices::VQUIT, libc::SIGQUIT),
            (SpecialCharacterIndices::VSUSP, libc::SIGTSTP),
        ];
        let pressed = keys
            .into_iter()
            .find(|(key, _)| self.typed.contains(&settings.control_chars[*key as usize]));
        let pressed = pressed.filter(|_| settings.local_flags.contains(LocalFlags::ISIG));
        // If the pty is no task's controlling terminal, the supervisor sends the signal. That can overtake the key,
        // which would then discard what the tasks' handlers have printed. So only the input is discarded.
        if pressed.is_some() && !tcgetpgrp(&self.master).is_ok_and(|group| group.as_raw() > 0) {
            settings.local_flags.insert(LocalFlags::NOFLSH);
            termios::tcsetattr(&self.slave, SetArg::TCSANOW, &settings)?;
            termios::tcflush(&self.slave, termios::FlushArg::TCIFLUSH)?;
        }
        Ok(pressed.map(|(_, signal)| Signal(signal)))
    }

    /// Copies pending input to the pty and output to the terminal. Returns whether there was any output.
    pub fn pump(&mut self) -> io::Result<bool> {
        let unless_busy = |result: io::Result<usize>| match result {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
            result => result,
        };
        if !self.typed.is_empty() {
            let written = unless_busy(self.master.write(&self.typed))?;
            self.typed.drain(..written);
        }
        let mut buffer = [0; 16384];
        let length = unless_busy(self.master.read(&mut buffer))?;
        // With the terminal gone, output is dropped, so that the job does not block on it.
        self.hung_up = self.hung_up || self.real.write_all(&buffer[..length]).is_err();
        Ok(length > 0)
    }

    /// Flushes the job's pending output, and restores the terminal's settings.
    pub fn pause(&mut self) -> io::Result<()> {
        // A pty buffers far less than 64 reads; the bound is for a job that is still writing.
        for _ in 0..64 {
            if !self.pump()? {
                break;
            }
        }
        self.release_keyboard()
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        if let Err(error) = self.release_keyboard() {
            super::say(format!("cannot restore the terminal (`reset` will): {error}"));
        }
    }
}
