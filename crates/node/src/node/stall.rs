//! Detects that the registry thread is stuck, for example because the state disk hangs.

use crate::{Error, Node};
use jobfence_types::Span;

/// Half of the CLI's request timeout.
const TIMEOUT: Span = Span::seconds(30);
const FIRST_LOOK: Span = Span::seconds(5);

/// The registry thread's CPU time in clock ticks. `None` if it cannot be read from `/proc`.
fn registry_ticks() -> Option<u64> {
    let threads = procfs::process::Process::myself().ok()?.tasks().ok()?;
    let mut all = threads.filter_map(|thread| thread.ok()?.stat().ok());
    all.find(|thread| thread.comm == "registry").map(|thread| thread.utime + thread.stime)
}

impl Node {
    /// Waits until the node is stalled, and returns the error to send to waiting clients.
    pub async fn stall(&self) -> Error {
        // This node holds the sender, so the wait cannot fail.
        drop(self.is_stalled.subscribe().wait_for(|is_stalled| *is_stalled).await);
        Error::Unavailable(format!(
            "{}; a change that you asked for may yet be made",
            self.stall_message()
        ))
    }

    pub(super) async fn with_stall_detection<T>(&self, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        let (mut ticks, mut timeout) = (None, FIRST_LOOK.0);
        loop {
            if let Ok(done) = tokio::time::timeout(timeout, &mut work).await {
                return done;
            }
            // If its CPU time has advanced, the thread is busy and not stuck.
            let now = Some(registry_ticks());
            if std::mem::replace(&mut ticks, now) == now {
                break;
            }
            timeout = TIMEOUT.0 - FIRST_LOOK.0;
        }
        tracing::error!("{}", self.stall_message());
        self.is_stalled.send_replace(true);
        let done = work.await;
        self.is_stalled.send_replace(false);
        tracing::info!("the node answers again");
        done
    }

    fn stall_message(&self) -> String {
        format!(
            "the node has not answered for {TIMEOUT}, so the disk of {} may hang; running jobs go on under their limits",
            self.state_dir.journal.display()
        )
    }
}
