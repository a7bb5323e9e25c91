//! What a node's tasks share: their keys and values, and the fence that they wait in.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;
use tokio::sync::watch;

use crate::world::{OtherNodes, Pair, World};

/// For the whole step. The relay has little memory, and Slurm carries a fence in one message of at most 16 MiB.
const MAX_BYTES: usize = 12 << 20;
/// About what a pair takes beside its text.
const PAIR_BYTES: usize = 64;

#[derive(Default)]
struct Table {
    values: BTreeMap<String, String>,
    bytes: usize,
}

impl Table {
    fn insert(&mut self, (key, value): Pair) {
        let (of_key, of_value) = (key.len() + PAIR_BYTES, value.len());
        self.bytes += of_key + of_value;
        self.bytes -= self.values.insert(key, value).map_or(0, |old| of_key + old.len());
    }
}

#[derive(Default)]
pub struct State {
    shared: Table,
    /// Seen on this node only.
    node_attributes: Table,
    /// The keys that have been put here since the last fence.
    unsent: BTreeSet<String>,
    fences: u64,
    pub in_fence: usize,
    /// The ranks that are between PMI's `init` and `finalize`.
    pub joined: BTreeSet<u32>,
}

pub struct Store<'a, O> {
    pub world: &'a World,
    pub others: &'a O,
    pub state: watch::Sender<State>,
    task_count: usize,
}

impl<'a, O: OtherNodes> Store<'a, O> {
    pub fn new(world: &'a World, others: &'a O, task_count: usize) -> Self {
        let mut state = State::default();
        state.shared.insert(("PMI_process_mapping".to_owned(), world.mapping.clone()));
        Self { world, others, state: watch::Sender::new(state), task_count }
    }

    pub async fn wait_until(&self, condition: impl FnMut(&State) -> bool) {
        // This fails only without a sender, and `self` has it.
        drop(self.state.subscribe().wait_for(condition).await);
    }

    /// Changes the state without waking the tasks that wait, of which there may be thousands.
    pub fn change_quietly(&self, change: impl FnOnce(&mut State)) {
        self.state.send_if_modified(|state| {
            change(state);
            false
        });
    }

    fn check_size(&self) -> anyhow::Result<()> {
        let state = self.state.borrow();
        let bytes = state.shared.bytes + state.node_attributes.bytes;
        ensure!(bytes <= MAX_BYTES, "the ranks have put more than {} MiB", MAX_BYTES >> 20);
        Ok(())
    }

    pub fn put(&self, key: &str, value: &str) -> anyhow::Result<()> {
        self.change_quietly(|state| {
            state.shared.insert((key.to_owned(), value.to_owned()));
            state.unsent.insert(key.to_owned());
        });
        self.check_size()
    }

    pub fn get(&self, key: &str) -> Option<String> {
        self.state.borrow().shared.values.get(key).cloned()
    }

    pub fn put_on_node(&self, key: &str, value: &str) -> anyhow::Result<()> {
        self.state
            .send_modify(|state| state.node_attributes.insert((key.to_owned(), value.to_owned())));
        self.check_size()
    }

    pub async fn get_on_node(&self, key: &str, waits: bool) -> Option<String> {
        self.wait_until(|state| !waits || state.node_attributes.values.contains_key(key)).await;
        self.state.borrow().node_attributes.values.get(key).cloned()
    }

    /// The last of the node's tasks to enter does the exchange with the other nodes.
    pub async fn fence(&self) -> anyhow::Result<()> {
        let (passed, mut own) = (self.state.borrow().fences, None);
        self.state.send_if_modified(|state| {
            state.in_fence += 1;
            own = (state.in_fence == self.task_count).then(|| std::mem::take(&mut state.unsent));
            state.in_fence == 1
        });
        if let Some(own) = own {
            let own = own.into_iter().filter_map(|key| self.get(&key).map(|value| (key, value)));
            let all = self.others.fence(own.collect()).await?;
            self.state.send_modify(|state| {
                all.into_iter().for_each(|pair| state.shared.insert(pair));
                (state.in_fence, state.fences) = (0, passed + 1);
            });
            self.check_size()?;
        }
        self.wait_until(|state| state.fences > passed).await;
        Ok(())
    }
}
