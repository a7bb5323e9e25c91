//! A blocking HTTP client for the daemon's socket. An async runtime would double a command's start-up time.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};

use jobfence_sys::Channel;

pub const SWITCHING_PROTOCOLS: u16 = 101;

pub struct Request<'a> {
    pub method: &'a str,
    pub path: &'a str,
    pub body: &'a [u8],
    pub upgrade: Option<&'a str>,
    /// Sent as the `Idempotency-Key` header, since a daemon of an earlier release would reject it in the body.
    pub key: Option<&'a str>,
}

pub struct Response {
    pub status: u16,
    length: Option<usize>,
    stream: UnixStream,
    /// Body bytes that have been received but not yet consumed.
    pub unread: Vec<u8>,
}

impl Request<'_> {
    /// `timeout` applies to each socket operation, not to the whole request.
    pub fn send(&self, to: &Path, timeout: Option<Duration>) -> io::Result<Response> {
        let flags = SockFlag::SOCK_CLOEXEC;
        let stream = UnixStream::from(socket(AddressFamily::Unix, SockType::Stream, flags, None)?);
        stream.set_write_timeout(timeout)?;
        stream.set_read_timeout(timeout)?;
        connect(stream.as_raw_fd(), &UnixAddr::new(to)?)
            .map_err(|errno| explained(errno.into()))?;
        // HTTP/1.0 avoids chunked responses, but an upgrade needs 1.1.
        let version = self.upgrade.map_or("1.0".to_owned(), |protocol| {
            format!("1.1\r\nconnection: upgrade\r\nupgrade: {protocol}")
        });
        let Self { method, path, body, .. } = self;
        let key = self.key.map(|key| format!("idempotency-key: {key}\r\n")).unwrap_or_default();
        let head = format!(
            "{method} {path} HTTP/{version}\r\nhost: jobfence\r\n{key}content-type: application/json\r\ncontent-length: {}\r\n\r\n",
            body.len()
        );
        match (&stream).write_all(&[head.as_bytes(), body].concat()) {
            // After EPIPE or a reset, still read: the daemon may have sent an error before it closed.
            Err(error) if !is_hang_up(&error) => Err(explained(error)),
            _ => Response::receive(stream).map_err(explained),
        }
    }
}

impl Response {
    fn receive(stream: UnixStream) -> io::Result<Self> {
        let mut response = Self { status: 0, length: None, stream, unread: Vec::new() };
        loop {
            response.fill()?;
            let mut headers = [httparse::EMPTY_HEADER; 32];
            let mut head = httparse::Response::new(&mut headers);
            if let httparse::Status::Complete(size) =
                head.parse(&response.unread).map_err(io::Error::other)?
            {
                let length =
                    head.headers.iter().find(|it| it.name.eq_ignore_ascii_case("content-length"));
                response.length = length.and_then(|it| str::from_utf8(it.value).ok()?.parse().ok());
                response.status = head.code.unwrap_or_default();
                response.unread.drain(..size);
                return Ok(response);
            }
        }
    }

    /// Reads once. A closed connection is `UnexpectedEof`.
    fn fill(&mut self) -> io::Result<()> {
        let mut buffer = [0; 8192];
        match self.stream.read(&mut buffer) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(length) => self.unread.extend(&buffer[..length]),
            // A read with a timeout fails with EINTR after Ctrl-Z.
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// For a body that is a stream. False if nothing came in time.
    pub fn fill_within(&mut self, timeout: Duration) -> io::Result<bool> {
        self.stream.set_read_timeout(Some(timeout.max(Duration::from_micros(1))))?;
        match self.fill() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
            result => result.map(|()| true),
        }
    }

    pub fn into_body(mut self) -> io::Result<Vec<u8>> {
        while self.length.is_none_or(|length| self.unread.len() < length) {
            match self.fill() {
                Err(error) if self.length.is_none() && is_hang_up(&error) => break,
                result => result.map_err(explained)?,
            }
        }
        Ok(self.unread)
    }

    pub fn into_channel(self) -> io::Result<Channel> {
        self.stream.set_read_timeout(None)?;
        self.stream.set_write_timeout(None)?;
        Ok(Channel::resumed(self.stream, self.unread))
    }
}

pub fn is_hang_up(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
    )
}

fn explained(error: io::Error) -> io::Error {
    if is_hang_up(&error) {
        let cause = "it hung up, as it does when it stops or you have too many connections";
        io::Error::new(error.kind(), cause)
    } else if error.kind() == ErrorKind::WouldBlock {
        io::Error::new(error.kind(), "it gave no answer")
    } else {
        error
    }
}
