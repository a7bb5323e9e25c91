//! Gives each task its stdin. If several read the step's, each gets a copy.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd, RawFd};

use anyhow::Context;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::mpsc;

use super::config::{Place, RelayConfig};
use crate::launch::{open_input, path_here};

/// One descriptor for each task.
pub fn open(config: &RelayConfig, further: &[(RawFd, OwnedFd)]) -> anyhow::Result<Vec<OwnedFd>> {
    let is_shared = config.tasks.iter().filter(|task| task.input == Place::Step).count() > 1;
    let own = io::stdin().as_fd().try_clone_to_owned()?;
    let (mut inputs, mut copies) = (Vec::new(), Vec::new());
    for task in &config.tasks {
        inputs.push(match task.input.path() {
            Some(path) => {
                let file = path_here(&path, further).and_then(|path| open_input(&path));
                file.with_context(|| format!("cannot open the input file {path}"))?.into()
            }
            None if is_shared => {
                let (theirs, ours) = io::pipe()?;
                copies.push(pipe::Sender::from_owned_fd(ours.into())?);
                theirs.into()
            }
            None => own.try_clone()?,
        });
    }
    if is_shared {
        tokio::spawn(broadcast(read_on_thread(own.into())?, copies));
    }
    Ok(inputs)
}

/// A thread does the reading, since the descriptor is shared with other processes and its flags must stay.
fn read_on_thread(mut input: File) -> io::Result<mpsc::Receiver<Vec<u8>>> {
    let (sender, receiver) = mpsc::channel(1);
    std::thread::Builder::new().spawn(move || {
        let mut buffer = [0; 16 * 1024];
        loop {
            let goes_on = match input.read(&mut buffer) {
                Ok(length @ 1..) => sender.blocking_send(buffer[..length].to_vec()).is_ok(),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    let readable = PollFd::new(input.as_fd(), PollFlags::POLLIN);
                    poll(&mut [readable], PollTimeout::NONE).is_ok()
                }
                // An error counts as EOF, as when a terminal hangs up.
                _ => false,
            };
            if !goes_on {
                return;
            }
        }
    })?;
    Ok(receiver)
}

async fn broadcast(mut input: mpsc::Receiver<Vec<u8>>, mut copies: Vec<pipe::Sender>) {
    while !copies.is_empty()
        && let Some(data) = input.recv().await
    {
        let mut open = Vec::new();
        for mut copy in copies {
            // An error means that the task has closed its stdin.
            let is_open = copy.write_all(&data).await.is_ok();
            open.extend(is_open.then_some(copy));
        }
        copies = open;
    }
}
