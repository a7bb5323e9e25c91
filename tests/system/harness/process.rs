//! Running commands, in the foreground and in the background.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc;

use nix::sys::signal::Signal;
use serde_json::Value;

use super::{TIMEOUT, assert_has, until};

#[derive(Debug)]
pub struct Ran {
    pub status: ExitStatus,
    pub out: String,
    pub err: String,
}

impl Ran {
    /// Its output, if it succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        assert!(self.status.success(), "{self:#?}");
        self.out.trim_end().to_owned()
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|_| panic!("no JSON: {self:#?}"))
    }

    #[track_caller]
    pub fn fails(self, code: i32, message: &str) {
        assert_eq!(self.status.code(), Some(code), "{self:#?}");
        assert_has(self.err, message);
    }
}

pub trait RunExt {
    fn feed(&mut self, input: &[u8]) -> Ran;
    fn background(&mut self) -> Background;

    fn run(&mut self) -> Ran {
        self.feed(b"")
    }
}

impl RunExt for Command {
    fn feed(&mut self, input: &[u8]) -> Ran {
        let mut child = self
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let (mut stdin, input, pid) = (child.stdin.take().unwrap(), input.to_vec(), child.id());
        // The command may stop reading early.
        std::thread::spawn(move || stdin.write_all(&input).is_ok());
        let (done, result) = mpsc::channel();
        std::thread::spawn(move || done.send(child.wait_with_output().unwrap()).is_ok());
        let output = result.recv_timeout(2 * TIMEOUT).unwrap_or_else(|_| {
            super::kill(pid.into(), Signal::SIGKILL);
            panic!("{self:?} hung")
        });
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Ran { status: output.status, out: text(&output.stdout), err: text(&output.stderr) }
    }

    fn background(&mut self) -> Background {
        let mut child = self.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)).is_ok()
        });
        Background { child, lines }
    }
}

/// Killed when dropped.
pub struct Background {
    child: Child,
    lines: mpsc::Receiver<String>,
}

impl Background {
    /// `None` once its output is closed.
    #[track_caller]
    pub fn next_line(&self) -> Option<String> {
        match self.lines.recv_timeout(TIMEOUT) {
            Err(mpsc::RecvTimeoutError::Timeout) => panic!("gave up waiting for a line"),
            line => line.ok(),
        }
    }

    #[track_caller]
    pub fn line(&self) -> String {
        self.next_line().expect("the output ended")
    }

    pub fn send(&mut self, line: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    pub fn pid(&self) -> i64 {
        self.child.id().into()
    }

    pub fn signal(&self, signal: Signal) {
        super::kill(self.pid(), signal);
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        until("the command exits", || self.has_exited());
        self.child.wait().unwrap()
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}
