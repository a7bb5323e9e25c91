//! All ranks of a step, and how one node's server reaches those on other nodes.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::os::fd::RawFd;

/// The number of a task's socket. It is high, so that a script's own redirections leave it alone.
pub const DESCRIPTOR: RawFd = 999;

/// A key and its value.
pub type Pair = (String, String);

#[derive(Clone)]
pub struct World {
    /// `JOB.STEP`
    pub name: String,
    pub size: u32,
    /// Which ranks share a node, in MPICH's notation.
    pub mapping: String,
}

impl World {
    pub fn on_one_node(name: String, size: u32) -> Self {
        Self { name, size, mapping: format!("(vector,(0,1,{size}))") }
    }

    pub fn variables_of(&self, rank: u32) -> [(&'static str, String); 4] {
        [
            ("PMI_FD", DESCRIPTOR.to_string()),
            ("PMI_JOBID", self.name.clone()),
            ("PMI_RANK", rank.to_string()),
            ("PMI_SIZE", self.size.to_string()),
        ]
    }
}

pub trait OtherNodes {
    /// Returns once every node has called it, with the pairs that they gave. Ours need not be among them.
    fn fence(&self, own: Vec<Pair>) -> impl Future<Output = anyhow::Result<Vec<Pair>>>;
    /// Whether the name has been published.
    fn publish(&self, name: &str, port: &str) -> impl Future<Output = anyhow::Result<bool>>;
    fn unpublish(&self, name: &str) -> impl Future<Output = anyhow::Result<bool>>;
    fn look_up(&self, name: &str) -> impl Future<Output = anyhow::Result<Option<String>>>;
}

/// For a step that has no other node.
#[derive(Default)]
pub struct OneNode {
    ports: RefCell<BTreeMap<String, String>>,
}

impl OtherNodes for OneNode {
    async fn fence(&self, _: Vec<Pair>) -> anyhow::Result<Vec<Pair>> {
        Ok(Vec::new())
    }

    async fn publish(&self, name: &str, port: &str) -> anyhow::Result<bool> {
        self.ports.borrow_mut().insert(name.to_owned(), port.to_owned());
        Ok(true)
    }

    async fn unpublish(&self, name: &str) -> anyhow::Result<bool> {
        Ok(self.ports.borrow_mut().remove(name).is_some())
    }

    async fn look_up(&self, name: &str) -> anyhow::Result<Option<String>> {
        Ok(self.ports.borrow().get(name).cloned())
    }
}
