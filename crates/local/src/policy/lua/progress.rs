//! Tracks the script's current line and output, and sends the result to the daemon.

use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::de::DeserializeOwned;

use super::super::protocol::{Ending, Fault, FromHelper};
use super::super::transcript::{Severity, Transcript, one_line};
use jobfence_types::Span;

pub struct Progress {
    /// The line that ran last, or 0 if none has run.
    line: AtomicUsize,
    transcript: Mutex<Transcript>,
    keeps_debug_lines: bool,
}

impl Progress {
    pub fn new(keeps_debug_lines: bool) -> Self {
        Self { line: 0.into(), transcript: Mutex::default(), keeps_debug_lines }
    }

    pub fn reach(&self, line: usize) {
        self.line.store(line, Ordering::Relaxed);
    }

    /// A failure at the line that ran last.
    pub fn fault(&self, problem: &str) -> Fault {
        let line = Some(self.line.load(Ordering::Relaxed)).filter(|line| *line > 0);
        Fault { line, problem: one_line(problem) }
    }

    pub fn log(&self, severity: Severity, text: &str) {
        if severity != Severity::Debug || self.keeps_debug_lines {
            self.transcript().log(severity, text);
        }
    }

    pub fn tell_user(&self, text: &str) {
        self.transcript().tell_user(text);
    }

    fn transcript(&self) -> MutexGuard<'_, Transcript> {
        self.transcript.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sends the result and exits. If the script and the timer thread race, only the first result is sent.
    pub fn finish(&self, ending: Ending) -> ! {
        let mut transcript = self.transcript();
        let sent = send(&FromHelper::Done(ending, std::mem::take(&mut transcript)));
        std::process::exit(sent.is_err().into())
    }

    /// Enforces the timeout from a thread. An error raised in Lua could be caught by `pcall`, and would not
    /// interrupt a script that is inside `string.find`.
    pub fn finish_after(self: Arc<Self>, timeout: Span) -> io::Result<()> {
        let keep_time = move || {
            std::thread::sleep(timeout.0);
            let problem = format!("it was still running after {timeout} (policy.timeout)");
            self.finish(Ending::Failed(self.fault(&problem)))
        };
        std::thread::Builder::new().spawn(keep_time).map(drop)
    }
}

pub fn send(message: &FromHelper) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    io::stdout().write_all(&line)
}

pub fn receive<T: DeserializeOwned>() -> io::Result<T> {
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}
