//! Limits on connections, request rate and daemon time, per user or TLS client. Root is exempt.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use ratelimit::Ratelimiter;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::error::{ApiError, ErrorCode};
use jobfence_node::TimeShare;
use jobfence_types::{Uid, config};

/// Request bodies in flight per user. Bounds the memory that they take, and the user's concurrent name lookups.
const BODIES_AT_ONCE: usize = 4;
/// Seconds' worth of a rate that may be used at once.
const BURST_SECONDS: u64 = 5;

#[expect(clippy::expect_used, reason = "it fails only if the burst is 0, or above the maximum")]
pub fn rate_limiter(per_second: NonZeroU32) -> Ratelimiter {
    let rate = u64::from(per_second.get());
    let burst = rate * BURST_SECONDS;
    Ratelimiter::builder(rate)
        .max_tokens(burst)
        .initial_available(burst)
        .build()
        .expect("a valid burst")
}

/// The limits that all connections of one user or client share.
pub struct UserLimits {
    is_unlimited: bool,
    most_connections: u32,
    connections: Arc<Semaphore>,
    bodies: Arc<Semaphore>,
    requests: Ratelimiter,
    last_request: Mutex<Instant>,
    time: Arc<TimeShare>,
}

/// Permit for one connection. It counts against the connection limit until its last clone is dropped.
#[derive(Clone)]
pub struct ConnectionPermit {
    allowance: Arc<UserLimits>,
    _connection: Option<Arc<OwnedSemaphorePermit>>,
}

/// The limits of each local user, by uid.
pub struct Users {
    limits: config::Api,
    users: HashMap<Uid, Arc<UserLimits>>,
}

impl UserLimits {
    pub fn new(limits: &config::Api) -> Self {
        let most_connections = limits.connections_per_user.get();
        Self {
            is_unlimited: false,
            most_connections,
            connections: Arc::new(Semaphore::new(most_connections as usize)),
            bodies: Arc::new(Semaphore::new(BODIES_AT_ONCE)),

            requests: rate_limiter(limits.requests_per_second),
            last_request: Mutex::new(Instant::now()),
            time: Arc::default(),
        }
    }

    fn unlimited(self) -> Self {
        Self {
            is_unlimited: true,
            bodies: Arc::new(Semaphore::new(Semaphore::MAX_PERMITS)),
            ..self
        }
    }

    pub fn connect(self: &Arc<Self>) -> Result<ConnectionPermit, ApiError> {
        let permit =
            (!self.is_unlimited).then(|| self.connections.clone().try_acquire_owned()).transpose();
        let most = self.most_connections;
        let full = |_| {
            ApiError::new(
                ErrorCode::RateLimited,
                format!("you have {most} connections open, which is the limit; close some"),
            )
        };
        Ok(ConnectionPermit {
            allowance: self.clone(),
            _connection: permit.map_err(full)?.map(Arc::new),
        })
    }
}

impl Users {
    pub fn new(limits: config::Api) -> Self {
        Self { limits, users: HashMap::new() }
    }

    pub fn connect(&mut self, uid: Uid) -> Result<ConnectionPermit, ApiError> {
        // Forget users with no connection and no used quota: their state equals a fresh entry.
        self.users.retain(|_, user| {
            let quiet_for =
                user.last_request.lock().unwrap_or_else(PoisonError::into_inner).elapsed();
            Arc::strong_count(user) > 1
                || quiet_for.as_secs() < BURST_SECONDS
                || !user.time.is_unused()
        });
        let fresh = || {
            let allowance = UserLimits::new(&self.limits);
            Arc::new(if uid == Uid::ROOT { allowance.unlimited() } else { allowance })
        };
        self.users.entry(uid).or_insert_with(fresh).connect()
    }
}

impl ConnectionPermit {
    /// Runs `task`, and charges its time to this user's share of the daemon's time.
    pub async fn run_metered<T>(&self, task: impl Future<Output = T>) -> T {
        if self.allowance.is_unlimited {
            return task.await;
        }
        self.allowance.time.clone().run_metered(task).await
    }

    pub fn count_request(&self) -> Result<(), ApiError> {
        if !self.allowance.time.debt().is_zero() {
            let message = "your requests have taken more than your share of the daemon's time; send fewer, or smaller ones";
            return Err(ApiError::new(ErrorCode::RateLimited, message));
        }
        *self.allowance.last_request.lock().unwrap_or_else(PoisonError::into_inner) =
            Instant::now();
        if self.allowance.is_unlimited || self.allowance.requests.try_wait().is_ok() {
            return Ok(());
        }
        let message = format!(
            "you are over the limit of {} requests a second; slow down",
            self.allowance.requests.rate()
        );
        Err(ApiError::new(ErrorCode::RateLimited, message))
    }

    pub async fn acquire_body_permit(&self) -> Option<OwnedSemaphorePermit> {
        let turn = self.allowance.bodies.clone().acquire_owned().await.ok();
        // Many requests may have passed `count_request` before the first of them was charged.
        self.allowance.time.wait_out_debt().await;
        turn
    }
}
