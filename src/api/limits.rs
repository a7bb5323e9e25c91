//! What one user may take of the daemon. Root is not limited.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::error::{ApiError, ErrorCode};
use crate::config;
use crate::job::Uid;
use crate::node::Caller;

/// Seconds' worth of requests that may come at once.
const BURST_SECONDS: f64 = 5.0;
/// Bounds the memory that one user's request bodies take, and their name lookups.
const BODIES_AT_ONCE: usize = 4;

pub struct Users {
    limits: config::Api,
    users: HashMap<Uid, Arc<User>>,
}

struct User {
    connections: Arc<Semaphore>,
    bodies: Arc<Semaphore>,
    bucket: Mutex<Bucket>,
}

struct Bucket {
    per_second: f64,
    tokens: f64,
    filled_at: Instant,
}

impl Bucket {
    fn fill(&mut self, now: Instant) -> bool {
        let most = self.per_second * BURST_SECONDS;
        self.tokens =
            (self.tokens + self.per_second * (now - self.filled_at).as_secs_f64()).min(most);
        self.filled_at = now;
        self.tokens >= most
    }
}

/// One connection's caller. It counts against that user for as long as any clone lives.
#[derive(Clone)]
pub struct Peer {
    pub caller: Caller,
    user: Arc<User>,
    _connection: Option<Arc<OwnedSemaphorePermit>>,
}

impl Users {
    pub fn new(limits: config::Api) -> Self {
        Self { limits, users: HashMap::new() }
    }

    pub fn connect(&mut self, caller: Caller) -> Result<Peer, ApiError> {
        let now = Instant::now();
        // A user with no connection and a full bucket is the same as one never seen.
        self.users.retain(|_, user| Arc::strong_count(user) > 1 || !user.bucket().fill(now));
        let most = self.limits.connections_per_user.get();
        let per_second = f64::from(self.limits.requests_per_second.get());
        let user = self.users.entry(caller.uid).or_insert_with(|| {
            Arc::new(User {
                connections: Arc::new(Semaphore::new(most as usize)),
                bodies: Arc::new(Semaphore::new(if caller.is_root() {
                    Semaphore::MAX_PERMITS
                } else {
                    BODIES_AT_ONCE
                })),
                bucket: Mutex::new(Bucket {
                    per_second,
                    tokens: per_second * BURST_SECONDS,
                    filled_at: now,
                }),
            })
        });
        let permit =
            (!caller.is_root()).then(|| user.connections.clone().try_acquire_owned()).transpose();
        let full = |_| {
            ApiError::new(
                ErrorCode::RateLimited,
                format!("you have {most} connections open, which is the limit; close some"),
            )
        };
        Ok(Peer { caller, user: user.clone(), _connection: permit.map_err(full)?.map(Arc::new) })
    }
}

impl User {
    fn bucket(&self) -> std::sync::MutexGuard<'_, Bucket> {
        self.bucket.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Peer {
    /// Whether it may read and steer this user's jobs.
    pub fn acts_for(&self, owner: Uid) -> bool {
        self.caller.uid == owner || self.caller.is_root()
    }

    pub fn count_request(&self) -> Result<(), ApiError> {
        let mut bucket = self.user.bucket();
        bucket.fill(Instant::now());
        if bucket.tokens < 1.0 && !self.caller.is_root() {
            let message = format!(
                "you are over the limit of {} requests a second; slow down",
                bucket.per_second
            );
            return Err(ApiError::new(ErrorCode::RateLimited, message));
        }
        bucket.tokens = (bucket.tokens - 1.0).max(0.0);
        Ok(())
    }

    pub async fn turn_to_send_body(&self) -> Option<OwnedSemaphorePermit> {
        self.user.bodies.clone().acquire_owned().await.ok()
    }
}
