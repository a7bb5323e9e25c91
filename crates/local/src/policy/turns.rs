//! Limits concurrent policy runs, both per user and in total.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use anyhow::Context;
use tokio::sync::{Mutex, OwnedMutexGuard, Semaphore, SemaphorePermit};

use jobfence_types::{Span, Uid};

const MAX_CONCURRENT: usize = 4;
/// Two such waits (per user, then global) plus the longest run must fit in a client's 1-minute timeout.
const TIMEOUT: Span = Span::seconds(15);

pub struct Turns {
    places: Semaphore,
    users: Mutex<HashMap<Uid, Weak<Mutex<()>>>>,
}

pub type UserTurn = OwnedMutexGuard<()>;

impl Turns {
    pub fn new() -> Self {
        Self { places: Semaphore::new(MAX_CONCURRENT), users: Mutex::default() }
    }

    /// Takes the user's lock. With one run per user, jobs that make the script hang delay only that user.
    pub async fn of_user(&self, user: Uid) -> anyhow::Result<UserTurn> {
        let mut users = self.users.lock().await;
        users.retain(|_, line| line.strong_count() > 0);
        let line = users.get(&user).and_then(Weak::upgrade).unwrap_or_default();
        users.insert(user, Arc::downgrade(&line));
        drop(users);
        with_timeout(line.lock_owned()).await
    }

    pub async fn place(&self) -> anyhow::Result<SemaphorePermit<'_>> {
        Ok(with_timeout(self.places.acquire()).await??)
    }
}

async fn with_timeout<T>(wait: impl Future<Output = T>) -> anyhow::Result<T> {
    let waited = tokio::time::timeout(TIMEOUT.0, wait).await.ok();
    waited.with_context(|| format!("it has been busy for {TIMEOUT}; try again"))
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn each_user_has_one_turn_and_places_are_few() {
        let turns = Turns::new();
        let users = [1, 1, 2].map(|uid| turns.of_user(Uid(uid)).now_or_never());
        assert_eq!(users.each_ref().map(Option::is_some), [true, false, true]);
        let places = [(); 5].map(|()| turns.place().now_or_never());
        assert_eq!(places.iter().flatten().count(), MAX_CONCURRENT);
        drop((users, places));
        assert!(turns.of_user(Uid(1)).await.is_ok() && turns.place().await.is_ok());
    }
}
