//! Limits each user's CPU time on the daemon's two threads. Requests differ in cost a thousandfold, so a limit
//! on their number would not be enough.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nix::time::ClockId;
use tokio::sync::OwnedMutexGuard;

use super::{Error, Result};

/// A user gets 1/`PARTS` of the time.
const PARTS: u32 = 4;
/// Burst allowance: a user may spend their share of this period at once.
const CREDIT: Duration = Duration::from_secs(10);
/// Less than the CLI's timeout, so that one costly request does not make the next time out.
const MAX_DEBT: Duration = Duration::from_secs(5);

/// Requests in progress continue until the debt exceeds this, which gives them priority over new ones.
const OVERDRAFT: Duration = Duration::from_secs(1);

tokio::task_local! {
    static CURRENT_SHARE: Arc<TimeShare>;
}

pub struct TimeShare {
    paid_off_at: Mutex<Instant>,
    turn: Arc<tokio::sync::Mutex<()>>,
}

/// Permit that limits each user to one request in the registry's queue. However many requests a user has in
/// progress, another user's request waits behind at most one of them.
pub(super) struct QueuePermit {
    share: Arc<TimeShare>,
    _held: OwnedMutexGuard<()>,
}

/// The thread's CPU time. Wall time would charge users for a slow disk or a busy node.
fn thread_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default()
}

impl Default for TimeShare {
    fn default() -> Self {
        Self { paid_off_at: Mutex::new(Instant::now()), turn: Arc::default() }
    }
}

impl TimeShare {
    /// Runs `task`, and charges this user for its CPU time, including its work on the registry thread.
    pub async fn run_metered<T>(self: Arc<Self>, task: impl Future<Output = T>) -> T {
        let mut task = pin!(task);
        let metered = poll_fn(|context| self.meter(|| task.as_mut().poll(context)));
        CURRENT_SHARE.scope(self.clone(), metered).await
    }

    /// Runs long work on a blocking thread, so that it delays no other request, and charges the current user for it.
    pub async fn run_blocking<T: Send + 'static>(
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let turn = QueuePermit::take().await;
        let done = tokio::task::spawn_blocking(|| QueuePermit::spend(turn, work)).await;
        done.map_err(Error::unavailable("read the request"))
    }

    /// How long until the user is back within the limit.
    pub fn debt(&self) -> Duration {
        self.paid_off_at().saturating_duration_since(Instant::now() + CREDIT)
    }

    pub fn is_unused(&self) -> bool {
        *self.paid_off_at() <= Instant::now()
    }

    pub async fn wait_out_debt(&self) {
        let debt = self.debt().saturating_sub(OVERDRAFT);
        if !debt.is_zero() {
            tokio::time::sleep(debt).await;
        }
    }

    fn meter<T>(&self, work: impl FnOnce() -> T) -> T {
        let began = thread_time();
        let result = work();
        self.charge(thread_time().saturating_sub(began));
        result
    }

    fn charge(&self, cost: Duration) {
        let (now, mut paid_off_at) = (Instant::now(), self.paid_off_at());
        *paid_off_at = (paid_off_at.max(now) + cost * PARTS).min(now + CREDIT + MAX_DEBT);
    }

    fn paid_off_at(&self) -> MutexGuard<'_, Instant> {
        self.paid_off_at.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl QueuePermit {
    /// Waits for the current user's permit. `None` for root and the daemon itself, which are not limited.
    pub async fn take() -> Option<Self> {
        let share = CURRENT_SHARE.try_with(Arc::clone).ok()?;
        let held = share.turn.clone().lock_owned().await;
        share.wait_out_debt().await;
        Some(Self { share, _held: held })
    }

    pub fn spend<T>(turn: Option<Self>, work: impl FnOnce() -> T) -> T {
        match turn {
            Some(turn) => turn.share.meter(work),
            None => work(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_free_and_a_debt_is_bounded() {
        let share = TimeShare::default();
        share.charge(CREDIT / PARTS);
        assert!(share.debt().is_zero() && !share.is_unused());
        share.charge(Duration::from_secs(3600));
        assert!(!share.debt().is_zero() && share.debt() <= MAX_DEBT);
    }
}
