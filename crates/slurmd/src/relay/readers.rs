//! Copies a step's output for each `sattach`. One that is too slow loses output, and is told so.

use std::collections::VecDeque;
use std::sync::Mutex;

use tokio::sync::mpsc;

use super::connection::{Packet, notice};
use crate::lock::lock;

/// How many of the last packets a new reader gets, as under slurmd.
const REPLAYED: usize = 128;
/// How many packets a reader may be behind. With `MAX_READERS`, this limits them to 16 MiB.
const MAX_BEHIND: usize = 2048;
const MAX_READERS: usize = 8;

#[derive(Default)]
pub struct Readers(Mutex<State>);

#[derive(Default)]
struct State {
    recent: VecDeque<Packet>,
    /// Each with whether it has lost output that it has yet to be told of.
    attached: Vec<(mpsc::Sender<Packet>, bool)>,
}

impl Readers {
    pub fn publish(&self, packet: &Packet) {
        let state = &mut *lock(&self.0);
        if state.recent.len() == REPLAYED {
            state.recent.pop_front();
        }
        state.recent.push_back(packet.clone());
        state.attached.retain_mut(|(reader, is_behind)| {
            // The last place is kept for the notice. After that nothing is queued until the reader has caught up.
            let next = match (reader.capacity(), *is_behind) {
                (room, true) if room < MAX_BEHIND / 2 => return !reader.is_closed(),
                (room, _) => {
                    *is_behind = room <= 1;
                    if *is_behind {
                        notice("jobfence: this reader is too slow, and some output is left out\n")
                    } else {
                        packet.clone()
                    }
                }
            };
            !matches!(reader.try_send(next), Err(mpsc::error::TrySendError::Closed(_)))
        });
    }

    /// A queue that starts with the last output. With too many readers, it says that instead and ends.
    pub fn attach(&self) -> (mpsc::Sender<Packet>, mpsc::Receiver<Packet>) {
        let (state, (sender, receiver)) = (&mut *lock(&self.0), mpsc::channel(MAX_BEHIND));
        state.attached.retain(|(reader, _)| !reader.is_closed());
        let first = if state.attached.len() < MAX_READERS {
            state.attached.push((sender.clone(), false));
            state.recent.clone()
        } else {
            [notice(&format!("jobfence: the step has {MAX_READERS} readers already\n"))].into()
        };
        // The queue is new, and has room for these.
        first.into_iter().for_each(|packet| drop(sender.try_send(packet)));
        (sender, receiver)
    }

    /// There is no more output.
    pub fn close(&self) {
        lock(&self.0).attached.clear();
    }
}
