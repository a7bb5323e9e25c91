//! JSON lines over a Unix socket.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub struct Channel {
    stream: UnixStream,
    unread: Vec<u8>,
    longest: usize,
}

impl Channel {
    pub fn new(stream: UnixStream) -> Self {
        Self { stream, unread: Vec::new(), longest: 32 << 20 }
    }

    /// Non-blocking and with a small message limit, so that the peer can neither block us nor use up our memory.
    pub fn untrusted(stream: UnixStream) -> io::Result<Self> {
        Self::untrusted_up_to(stream, 8192)
    }

    pub fn untrusted_up_to(stream: UnixStream, longest: usize) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self { longest, ..Self::new(stream) })
    }

    /// For a socket from which the bytes in `unread` have already been read.
    pub fn resumed(stream: UnixStream, unread: Vec<u8>) -> Self {
        Self { unread, ..Self::new(stream) }
    }

    pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        Ok(line)
    }

    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        (&self.stream).write_all(&Self::encode(message)?)
    }

    /// Sends to a peer that is allowed to have disconnected. Returns false if the send fails.
    pub fn offer(&self, message: &impl Serialize) -> bool {
        self.send(message).is_ok()
    }

    pub fn has_unread(&self) -> bool {
        !self.unread.is_empty()
    }

    /// Reads once. A closed connection is `UnexpectedEof`.
    pub fn fill(&mut self) -> io::Result<()> {
        let mut buffer = [0; 4096];
        match self.stream.read(&mut buffer)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ if self.unread.len() > self.longest => {
                Err(io::Error::other("the message is too long"))
            }
            length => {
                self.unread.extend(&buffer[..length]);
                Ok(())
            }
        }
    }

    /// The next message among those already read.
    pub fn take<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        while let Some(end) = self.unread.iter().position(|byte| *byte == b'\n') {
            let line: Vec<u8> = self.unread.drain(..=end).collect();
            // A blank line is the marker that carried descriptors.
            if end > 0 {
                return Ok(Some(serde_json::from_slice(&line)?));
            }
        }
        Ok(None)
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut searched = 0;
        loop {
            if self.unread[searched..].contains(&b'\n')
                && let Some(message) = self.take()?
            {
                return Ok(message);
            }
            searched = self.unread.len();
            self.fill()?;
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
