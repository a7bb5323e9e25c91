//! A real shell on a real pty.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use nix::pty::{Winsize, openpty};

use super::User::Alice;
use super::{Fixture, TIMEOUT};

pub struct Screen {
    shell: Child,
    pub keyboard: File,
    shown: Arc<Mutex<String>>,
}

impl Screen {
    pub fn open(fixture: &Fixture) -> Self {
        Self::through(|line| fixture.shell(Alice, line))
    }

    /// `runner` makes the command that runs a shell line.
    pub fn through(runner: impl FnOnce(&str) -> Command) -> Self {
        let pty = openpty(&Winsize { ws_row: 31, ws_col: 201, ws_xpixel: 0, ws_ypixel: 0 }, None)
            .unwrap();
        // Copies, since the originals would be inherited by other tests' children.
        let slave = || pty.slave.try_clone().unwrap();
        let keyboard = File::from(pty.master.try_clone().unwrap());
        let mut command = runner("PS1='prompt> ' exec setsid -c bash --norc --noediting -i");
        let shell = command.stdin(slave()).stdout(slave()).stderr(slave()).spawn().unwrap();
        let shown = Arc::new(Mutex::new(String::new()));
        let (mut display, sink) = (keyboard.try_clone().unwrap(), shown.clone());
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = display.read(&mut buffer) {
                sink.lock().unwrap().push_str(&String::from_utf8_lossy(&buffer[..length]));
            }
        });
        let mut screen = Self { shell, keyboard, shown };
        screen.press("", "prompt> ");
        screen
    }

    /// Types, waits for `expected`, and returns what came before it.
    #[track_caller]
    pub fn press(&mut self, keys: &str, expected: &str) -> String {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
        let deadline = Instant::now() + TIMEOUT / 4;
        loop {
            let mut shown = self.shown.lock().unwrap();
            if let Some(at) = shown.find(expected) {
                return shown.drain(..at + expected.len()).take(at).collect();
            }
            assert!(Instant::now() < deadline, "no {expected:?} in {shown:?}");
            drop(shown);
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
    }

    /// Waits until `run` has put our terminal in raw mode.
    pub fn await_raw(&self) {
        use nix::sys::termios::{LocalFlags, tcgetattr};
        super::until("the terminal is raw", || {
            !tcgetattr(&self.keyboard).unwrap().local_flags.contains(LocalFlags::ISIG)
        });
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        self.shell.kill().unwrap();
        self.shell.wait().unwrap();
    }
}
