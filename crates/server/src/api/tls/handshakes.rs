//! Limits the descriptors, time and log lines that unauthenticated TLS peers can use.

use std::cmp::Reverse;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::sync::{Arc, Mutex, PoisonError};

use ratelimit::Ratelimiter;
use tokio::task::AbortHandle;

use crate::api::limits::rate_limiter;
use jobfence_types::Span;

const MAX_CONCURRENT: usize = 64;
const TIMEOUT: Span = Span::seconds(10);
const LINES_PER_SECOND: NonZeroU32 = NonZeroU32::new(1).unwrap();

pub struct Handshakes {
    /// Oldest first.
    unfinished: Vec<(SocketAddr, AbortHandle)>,
    log: RefusalLog,
}

impl Handshakes {
    pub fn new(log: RefusalLog) -> Self {
        Self { unfinished: Vec::new(), log }
    }

    pub fn begin(&mut self, from: SocketAddr, work: impl Future<Output = ()> + Send + 'static) {
        self.make_room();
        let log = self.log.clone();
        let task = tokio::spawn(async move {
            if tokio::time::timeout(TIMEOUT.0, work).await.is_err() {
                log.note(from, &format!("it was not admitted within {TIMEOUT}"));
            }
        });
        self.unfinished.push((from, task.abort_handle()));
    }

    /// At the limit, aborts the oldest handshake of the host that has the most. Refusing new
    /// connections instead would let a few idle ones lock out every client.
    fn make_room(&mut self) {
        self.unfinished.retain(|(_, task)| !task.is_finished());
        if self.unfinished.len() < MAX_CONCURRENT {
            return;
        }
        let hosts = || self.unfinished.iter().map(|(from, _)| from.ip());
        let crowd = |host| hosts().filter(|other| *other == host).count();
        if let Some((index, _)) = hosts().enumerate().min_by_key(|(_, host)| Reverse(crowd(*host)))
        {
            let (from, task) = self.unfinished.remove(index);
            task.abort();
            self.log.note(from, &format!("it gave way, since {MAX_CONCURRENT} were unfinished"));
        }
    }
}

#[derive(Clone)]
pub struct RefusalLog(Arc<Mutex<Lines>>);

struct Lines {
    rate: Ratelimiter,
    left_out: u64,
}

impl RefusalLog {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Lines { rate: rate_limiter(LINES_PER_SECOND), left_out: 0 })))
    }

    pub fn note(&self, from: SocketAddr, cause: &str) {
        let mut lines = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if lines.rate.try_wait().is_ok() {
            let unlogged = Some(std::mem::take(&mut lines.left_out)).filter(|count| *count > 0);
            tracing::warn!(%from, unlogged, "refused a TLS connection: {cause}");
        } else {
            lines.left_out += 1;
        }
    }
}
