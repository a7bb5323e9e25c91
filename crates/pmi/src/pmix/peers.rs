//! Fences and fetches between nodes. A fence's data goes up a tree and comes down whole, so each node sends and
//! receives it a bounded number of times.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use futures_util::future::try_join_all;
use tokio::sync::watch;

use super::messages::{MAX_DATA, PeerMessage, Ticket, Topic, too_much};
use jobfence_types::PmixWorld;

const TREE_WIDTH: usize = 16;
/// Data goes in parts of this size, so that sending to several nodes takes little memory.
const PART: usize = 256 << 10;
const FIRST_PROBE: Duration = Duration::from_secs(1);
const MAX_PROBE_PAUSE: Duration = Duration::from_secs(16);

pub trait Transport {
    /// Returns once that node has the message, which may reach it twice. An error is final, and says why.
    fn send(&self, node: usize, message: Vec<u8>) -> impl Future<Output = anyhow::Result<()>>;
}

/// For a step that has no other node.
pub struct NoPeers;

impl Transport for NoPeers {
    async fn send(&self, _: usize, _: Vec<u8>) -> anyhow::Result<()> {
        bail!("the step has no other node")
    }
}

/// What has arrived, by topic and sender, with the length that it will have.
type Inbox = BTreeMap<(Topic, usize), (Vec<u8>, usize)>;

pub struct Peers<'a, T> {
    world: &'a PmixWorld,
    transport: &'a T,
    inbox: watch::Sender<Inbox>,
    /// How many fences each set of ranks has had.
    fences: RefCell<BTreeMap<Option<Vec<u32>>, u64>>,
    /// By rank. Without it, fetching from all ranks would take the square of their number.
    node_of: OnceCell<BTreeMap<u32, usize>>,
}

impl<'a, T: Transport> Peers<'a, T> {
    pub fn new(world: &'a PmixWorld, transport: &'a T) -> Self {
        Self {
            world,
            transport,
            inbox: watch::Sender::default(),
            fences: RefCell::default(),
            node_of: OnceCell::new(),
        }
    }

    /// Takes the fields of a `PeerMessage::Data`. A part that is repeated is ignored.
    pub fn receive(
        &self,
        key: (Topic, usize),
        offset: usize,
        total: usize,
        part: Vec<u8>,
    ) -> anyhow::Result<()> {
        ensure!(total <= MAX_DATA && offset.saturating_add(part.len()) <= total, too_much());
        self.inbox.send_modify(|inbox| {
            let (bytes, _) = inbox.entry(key).or_insert((Vec::new(), total));
            if bytes.len() == offset {
                bytes.extend(part);
            }
        });
        Ok(())
    }

    /// Returns the data of all nodes that have any of `ranks`, joined.
    pub fn fence(
        &self,
        ranks: Option<Vec<u32>>,
        mut data: Vec<u8>,
    ) -> impl Future<Output = anyhow::Result<Vec<u8>>> {
        let nodes = self.world.nodes_of(ranks.as_deref());
        let number = *self
            .fences
            .borrow_mut()
            .entry(ranks.clone())
            .and_modify(|count| *count += 1)
            .or_default();
        let topic = Topic::Fence { ranks, number };
        async move {
            let place = nodes
                .iter()
                .position(|node| *node == self.world.own_node)
                .context("a fence has no local rank")?;
            let children = || nodes.iter().skip(place * TREE_WIDTH + 1).take(TREE_WIDTH);
            for part in try_join_all(children().map(|child| self.expect(*child, &topic))).await? {
                data.extend(part);
            }
            if let Some(parent) = place.checked_sub(1).map(|before| nodes[before / TREE_WIDTH]) {
                self.send_data(parent, &topic, &std::mem::take(&mut data)).await?;
                data = self.expect(parent, &topic).await?;
            }
            try_join_all(children().map(|child| self.send_data(*child, &topic, &data))).await?;
            Ok(data)
        }
    }

    /// `None` if there is no such rank, or it has no data.
    pub async fn fetch(&self, rank: u32, ticket: Ticket) -> anyhow::Result<Option<Vec<u8>>> {
        let from = self.world.own_node;
        let node_of = self.node_of.get_or_init(|| {
            let nodes = self.world.nodes.iter().enumerate();
            nodes
                .flat_map(|(node, (_, ranks))| ranks.iter().map(move |rank| (*rank, node)))
                .collect()
        });
        let Some(&node) = node_of.get(&rank).filter(|node| **node != from) else {
            return Ok(None);
        };
        self.send(node, &PeerMessage::Fetch { rank, from, ticket }).await?;
        Ok(Some(self.expect(node, &Topic::Fetch(ticket)).await?).filter(|data| !data.is_empty()))
    }

    pub async fn send_data(&self, node: usize, topic: &Topic, data: &[u8]) -> anyhow::Result<()> {
        let (from, total) = (self.world.own_node, data.len());
        ensure!(total <= MAX_DATA, too_much());
        for (index, part) in data.chunks(PART).chain(data.is_empty().then_some(data)).enumerate() {
            let message = PeerMessage::Data {
                topic: topic.clone(),
                from,
                offset: index * PART,
                total,
                bytes: part.to_vec(),
            };
            self.send(node, &message).await?;
        }
        Ok(())
    }

    async fn send(&self, node: usize, message: &PeerMessage) -> anyhow::Result<()> {
        self.transport.send(node, postcard::to_stdvec(message)?).await
    }

    /// Waits for a node's data, for as long as the step runs there.
    async fn expect(&self, node: usize, topic: &Topic) -> anyhow::Result<Vec<u8>> {
        let (key, mut arrivals) = ((topic.clone(), node), self.inbox.subscribe());
        let is_whole =
            |inbox: &Inbox| inbox.get(&key).is_some_and(|(bytes, total)| bytes.len() >= *total);
        let lose_node = async {
            let mut pause = FIRST_PROBE;
            loop {
                tokio::time::sleep(pause).await;
                if let Err(error) = self.send(node, &PeerMessage::Probe).await {
                    // Its last message may still be on its way.
                    tokio::time::sleep(FIRST_PROBE).await;
                    return error;
                }
                pause = (pause * 2).min(MAX_PROBE_PAUSE);
            }
        };
        tokio::select! {
            biased;
            arrived = arrivals.wait_for(is_whole) => drop(arrived?),
            error = lose_node => return Err(error),
        }
        let mut taken = None;
        self.inbox.send_if_modified(|inbox| {
            taken = inbox.remove(&key);
            false
        });
        Ok(taken.unwrap_or_default().0)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures_util::future::join_all;
    use tokio::sync::mpsc;

    use super::super::messages::decode;
    use super::*;

    /// Delivers each message twice, and counts the bytes.
    struct Loopback(mpsc::UnboundedSender<(usize, Vec<u8>)>, Cell<usize>);

    impl Transport for Loopback {
        async fn send(&self, node: usize, message: Vec<u8>) -> anyhow::Result<()> {
            self.1.set(self.1.get() + message.len());
            self.0.send((node, message.clone()))?;
            Ok(self.0.send((node, message))?)
        }
    }

    #[tokio::test]
    async fn a_wide_fence_gives_every_node_all_data_once() {
        const EACH: usize = 8000;
        let nodes = Vec::from_iter((0..40).map(|rank| (String::new(), vec![rank])));
        let worlds = Vec::from_iter((0..40).map(|own_node| PmixWorld {
            namespace: String::new(),
            nodes: nodes.clone(),
            own_node,
        }));
        let (sender, mut messages) = mpsc::unbounded_channel();
        let transport = Loopback(sender, Cell::new(0));
        let peers = Vec::from_iter(worlds.iter().map(|world| Peers::new(world, &transport)));
        let deliver = async {
            while let Some((node, message)) = messages.recv().await {
                if let PeerMessage::Data { topic, from, offset, total, bytes } =
                    decode(&message).unwrap()
                {
                    peers[node].receive((topic, from), offset, total, bytes).unwrap();
                }
            }
        };
        let fences = async {
            let all = join_all(
                (0..40).map(|rank| peers[usize::from(rank)].fence(None, vec![rank; EACH])),
            )
            .await;
            let some = join_all(
                [3, 39].map(|rank| peers[usize::from(rank)].fence(Some(vec![3, 39]), vec![rank])),
            )
            .await;
            (all, some)
        };
        let (all, some) =
            tokio::select! { results = fences => results, () = deliver => unreachable!() };
        for data in all.into_iter().map(Result::unwrap) {
            let mut ranks = Vec::from_iter(data.chunks(EACH).map(|part| part[0]));
            ranks.sort_unstable();
            assert_eq!((data.len(), ranks), (40 * EACH, Vec::from_iter(0..40)));
        }
        assert!(some.into_iter().all(|data| data.unwrap() == [3, 39]));
        // Each node's copy, and at most two steps up for each part.
        assert!(transport.1.get() < 42 * 40 * EACH);
    }
}
