//! What a node's tasks share: their keys and values, and the fence that they wait in.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;
use tokio::sync::watch;

use crate::world::{OtherNodes, Pair, World};

/// For all of a node's tasks. The relay has little memory, and Slurm carries a whole fence in one message.
const MAX_BYTES: usize = 8 << 20;
/// About what a pair takes beside its text.
const PAIR_BYTES: usize = 64;

#[derive(Default)]
pub struct State {
    values: BTreeMap<String, String>,
    /// Seen on this node only.
    node_attributes: BTreeMap<String, String>,
    /// Those put here since the last fence.
    unsent: Vec<Pair>,
    put_bytes: usize,
    fences: u64,
    pub in_fence: usize,
    /// The ranks that have begun to use PMI.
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
        let values = [("PMI_process_mapping".to_owned(), world.mapping.clone())].into();
        Self {
            world,
            others,
            state: watch::Sender::new(State { values, ..State::default() }),
            task_count,
        }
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

    fn charge(&self, key: &str, value: &str) -> anyhow::Result<Pair> {
        self.change_quietly(|state| state.put_bytes += key.len() + value.len() + PAIR_BYTES);
        let most = MAX_BYTES >> 20;
        ensure!(
            self.state.borrow().put_bytes <= MAX_BYTES,
            "the node's ranks have put more than {most} MiB"
        );
        Ok((key.to_owned(), value.to_owned()))
    }

    pub fn put(&self, key: &str, value: &str) -> anyhow::Result<()> {
        let pair = self.charge(key, value)?;
        self.change_quietly(|state| {
            state.values.extend([pair.clone()]);
            state.unsent.push(pair);
        });
        Ok(())
    }

    pub fn get(&self, key: &str) -> Option<String> {
        self.state.borrow().values.get(key).cloned()
    }

    pub fn put_on_node(&self, key: &str, value: &str) -> anyhow::Result<()> {
        let pair = self.charge(key, value)?;
        self.state.send_modify(|state| state.node_attributes.extend([pair]));
        Ok(())
    }

    pub async fn get_on_node(&self, key: &str, waits: bool) -> Option<String> {
        self.wait_until(|state| !waits || state.node_attributes.contains_key(key)).await;
        self.state.borrow().node_attributes.get(key).cloned()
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
            let all = self.others.fence(own).await?;
            self.state.send_modify(|state| {
                state.values.extend(all);
                (state.in_fence, state.fences) = (0, passed + 1);
            });
        }
        self.wait_until(|state| state.fences > passed).await;
        Ok(())
    }
}
