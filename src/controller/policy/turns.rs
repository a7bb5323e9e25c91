//! How many scripts run at once.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use tokio::sync::{Mutex, OwnedMutexGuard, Semaphore, SemaphorePermit};

use crate::job::{Span, Uid};

const MOST_AT_ONCE: usize = 4;
pub const PATIENCE: Span = Span::seconds(25);

/// Each user has at most one of the places, so jobs that make the script hang delay only their own user.
pub struct Turns {
    places: Semaphore,
    users: Mutex<HashMap<Uid, Weak<Mutex<()>>>>,
}

pub struct Turn<'a> {
    _place: SemaphorePermit<'a>,
    _user: OwnedMutexGuard<()>,
}

impl Turns {
    pub fn new() -> Self {
        Self { places: Semaphore::new(MOST_AT_ONCE), users: Mutex::default() }
    }

    /// `None` after [`PATIENCE`].
    pub async fn take(&self, user: Uid) -> Option<Turn<'_>> {
        let mut users = self.users.lock().await;
        users.retain(|_, line| line.strong_count() > 0);
        let line = users.get(&user).and_then(Weak::upgrade).unwrap_or_default();
        users.insert(user, Arc::downgrade(&line));
        drop(users);
        let wait = async {
            let _user = line.lock_owned().await;
            Some(Turn { _user, _place: self.places.acquire().await.ok()? })
        };
        tokio::time::timeout(PATIENCE.0, wait).await.ok()?
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn each_user_gets_one_of_a_few_places() {
        let turns = Turns::new();
        let take = |uid| turns.take(Uid(uid)).now_or_never().flatten();
        let mut held: Vec<_> = [1, 1, 2, 3, 4, 5].map(take).into();
        let granted: Vec<_> = held.iter().map(Option::is_some).collect();
        assert_eq!(granted, [true, false, true, true, true, false]);
        held.remove(0);
        assert!(take(5).is_some());
    }
}
