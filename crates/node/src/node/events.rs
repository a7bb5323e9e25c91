//! Reads the event stream: from the journal until the reader has caught up, and then from the live channel.

use std::collections::VecDeque;

use tokio::sync::broadcast;

use crate::{Node, Result};
use jobfence_types::{Cursor, Event};

pub struct Events {
    node: Node,
    /// The cursor of the last event returned.
    pub cursor: Cursor,
    backlog: VecDeque<Event>,
    live: Option<broadcast::Receiver<Event>>,
}

impl Node {
    /// Events after `cursor`, or from now on.
    pub async fn events(&self, cursor: Option<Cursor>) -> Result<Events> {
        Events::open(self.clone(), cursor).await
    }
}

impl Events {
    async fn open(node: Node, after: Option<Cursor>) -> Result<Self> {
        let (cursor, backlog, live) =
            node.with(move |registry| registry.events_after(after)).await?;
        Ok(Self { node, cursor, backlog: backlog.into(), live })
    }

    /// Fails if the reader fell so far behind that its next event was pruned from the journal.
    pub async fn next(&mut self) -> Result<Event> {
        loop {
            let event = match (self.backlog.pop_front(), &mut self.live) {
                (None, Some(live)) => live.recv().await.ok(),
                (event, _) => event,
            };
            match event {
                Some(event) => {
                    self.cursor = event.cursor;
                    return Ok(event);
                }
                None => *self = Self::open(self.node.clone(), Some(self.cursor)).await?,
            }
        }
    }
}
