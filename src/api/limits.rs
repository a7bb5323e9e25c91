//! What one user or remote client may take of the daemon. Root is not limited.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::bucket::Bucket;
use super::error::{ApiError, ErrorCode};
use crate::config;
use crate::job::Uid;

/// Bounds the memory that one user's request bodies take, and their name lookups.
const BODIES_AT_ONCE: usize = 4;

/// What all the connections of one user or client share.
pub struct Allowance {
    is_unlimited: bool,
    most_connections: u32,
    connections: Arc<Semaphore>,
    bodies: Arc<Semaphore>,
    requests: Mutex<Bucket>,
}

/// One connection. It counts against its allowance for as long as any clone lives.
#[derive(Clone)]
pub struct Seat {
    allowance: Arc<Allowance>,
    _connection: Option<Arc<OwnedSemaphorePermit>>,
}

/// The allowances of the node's own users.
pub struct Users {
    limits: config::Api,
    users: HashMap<Uid, Arc<Allowance>>,
}

impl Allowance {
    pub fn new(limits: &config::Api) -> Self {
        let most_connections = limits.connections_per_user.get();
        Self {
            is_unlimited: false,
            most_connections,
            connections: Arc::new(Semaphore::new(most_connections as usize)),
            bodies: Arc::new(Semaphore::new(BODIES_AT_ONCE)),
            requests: Mutex::new(Bucket::new(limits.requests_per_second.get())),
        }
    }

    fn unlimited(self) -> Self {
        Self {
            is_unlimited: true,
            bodies: Arc::new(Semaphore::new(Semaphore::MAX_PERMITS)),
            ..self
        }
    }

    pub fn connect(self: &Arc<Self>) -> Result<Seat, ApiError> {
        let permit =
            (!self.is_unlimited).then(|| self.connections.clone().try_acquire_owned()).transpose();
        let most = self.most_connections;
        let full = |_| {
            ApiError::new(
                ErrorCode::RateLimited,
                format!("you have {most} connections open, which is the limit; close some"),
            )
        };
        Ok(Seat { allowance: self.clone(), _connection: permit.map_err(full)?.map(Arc::new) })
    }

    fn requests(&self) -> MutexGuard<'_, Bucket> {
        self.requests.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Users {
    pub fn new(limits: config::Api) -> Self {
        Self { limits, users: HashMap::new() }
    }

    pub fn connect(&mut self, uid: Uid) -> Result<Seat, ApiError> {
        // A user with no connection and a full bucket is the same as one never seen.
        self.users.retain(|_, user| Arc::strong_count(user) > 1 || !user.requests().is_full());
        let fresh = || {
            let allowance = Allowance::new(&self.limits);
            Arc::new(if uid == Uid::ROOT { allowance.unlimited() } else { allowance })
        };
        self.users.entry(uid).or_insert_with(fresh).connect()
    }
}

impl Seat {
    pub fn count_request(&self) -> Result<(), ApiError> {
        let mut requests = self.allowance.requests();
        if self.allowance.is_unlimited || requests.take() {
            return Ok(());
        }
        let message = format!(
            "you are over the limit of {} requests a second; slow down",
            requests.per_second
        );
        Err(ApiError::new(ErrorCode::RateLimited, message))
    }

    pub async fn turn_to_send_body(&self) -> Option<OwnedSemaphorePermit> {
        self.allowance.bodies.clone().acquire_owned().await.ok()
    }
}
