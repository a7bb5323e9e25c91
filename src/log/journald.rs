//! Sends log entries over journald's native protocol. `tracing-journald` is not used because it leaves the fields
//! out of `MESSAGE`: plain `journalctl` would show "ended" with no job and no reason.

use std::io;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use tracing::Level;

use super::line::Line;

const SOCKET: &str = "/run/systemd/journal/socket";
/// Write timeout on journald's socket. When it expires, the line goes to stderr, which has a buffer.
const TIMEOUT: Duration = Duration::from_secs(1);

pub struct Journald(UnixDatagram);

impl Journald {
    pub fn connect() -> io::Result<Self> {
        let socket = UnixDatagram::unbound()?;
        socket.set_write_timeout(Some(TIMEOUT))?;
        // Probe with an empty entry, which journald drops. Entries are sent by path, since the socket may be recreated.
        socket.send_to(&[], SOCKET)?;
        Ok(Self(socket))
    }

    /// Values in a `Line` contain no newline, so they cannot inject a field.
    pub fn send(&self, line: &Line) -> io::Result<()> {
        let priority = match line.level {
            Level::ERROR => libc::LOG_ERR,
            Level::WARN => libc::LOG_WARNING,
            Level::INFO => libc::LOG_INFO,
            _ => libc::LOG_DEBUG,
        };
        let mut entry = format!(
            "MESSAGE={}\nPRIORITY={priority}\nSYSLOG_IDENTIFIER=jobfence\n",
            line.summary()
        );
        for (name, value) in &line.fields {
            let value = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            entry += &format!("{}={value}\n", name.to_uppercase());
        }
        self.0.send_to(entry.as_bytes(), SOCKET).map(drop)
    }
}

/// Whether stderr is connected to journald. `JOURNAL_STREAM` may be inherited, so it is compared with stderr's inode.
pub fn reads_stderr() -> bool {
    let stream =
        nix::sys::stat::fstat(io::stderr()).map(|it| format!("{}:{}", it.st_dev, it.st_ino));
    stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
}
