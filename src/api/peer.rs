//! Who sent a request, and whom it may act for.

use std::sync::Arc;

use super::allowed_users::AllowedUsers;
use super::error::{ApiError, ErrorCode};
use super::limits::Seat;
use crate::job::{Report, Spec, Uid};
use crate::node::Caller;

#[derive(Clone)]
pub enum Identity {
    /// A process on this node.
    Local(Caller),
    /// A TLS client.
    Remote(Arc<AllowedUsers>),
}

#[derive(Clone)]
pub struct Peer {
    pub identity: Identity,
    pub seat: Seat,
}

impl Peer {
    /// For the log, which names a peer by this or by `client`.
    pub fn uid(&self) -> Option<u32> {
        match &self.identity {
            Identity::Local(caller) => Some(caller.uid.0),
            Identity::Remote(_) => None,
        }
    }

    pub fn client(&self) -> Option<&str> {
        match &self.identity {
            Identity::Local(_) => None,
            Identity::Remote(allowed_users) => Some(&allowed_users.client),
        }
    }

    /// Whether it may read and steer this user's jobs.
    pub fn acts_for(&self, owner: Uid) -> bool {
        self.acting_for(owner).is_some()
    }

    /// As whom it does so. A remote client has the owner's rights, and no more.
    pub fn acting_for(&self, owner: Uid) -> Option<Caller> {
        match &self.identity {
            Identity::Local(caller) => (caller.uid == owner || caller.is_root()).then_some(*caller),
            Identity::Remote(allowed_users) => allowed_users.caller_with(owner),
        }
    }

    /// Whether it may see this user's jobs in a list. The node's own users see everyone's.
    pub fn may_list(&self, owner: Uid) -> bool {
        matches!(self.identity, Identity::Local(_)) || self.acts_for(owner)
    }

    pub fn as_admin(&self) -> Option<Caller> {
        match self.identity {
            Identity::Local(caller) if caller.is_admin() => Some(caller),
            _ => None,
        }
    }

    /// Who submits this spec. A remote client does so as the user that the spec is for.
    pub fn caller_for(&self, spec: &Spec) -> Result<Caller, ApiError> {
        if spec.attach {
            self.ensure_can_attach()?;
        }
        match &self.identity {
            Identity::Local(caller) => Ok(*caller),
            Identity::Remote(allowed_users) => allowed_users.caller_for(spec.user.as_deref()),
        }
    }

    pub fn ensure_can_attach(&self) -> Result<(), ApiError> {
        match self.identity {
            Identity::Local(_) => Ok(()),
            Identity::Remote(_) => Err(ApiError::new(
                ErrorCode::Forbidden,
                "attaching and further steps pass descriptors, which only the node's Unix socket \
                 can carry; submit a job that writes to files",
            )),
        }
    }

    /// What to call it, where it has acted on this job.
    pub fn name_in(&self, job: &Report) -> String {
        match &self.identity {
            Identity::Local(caller) if caller.is_root() => "root".to_owned(),
            Identity::Local(_) => job.user.clone(),
            Identity::Remote(allowed_users) => {
                format!("the remote client {}", allowed_users.client)
            }
        }
    }
}
