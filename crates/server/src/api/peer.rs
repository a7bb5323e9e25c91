//! Authorization: who sent a request, and which users that peer may act for.

use std::sync::Arc;

use super::allowed_users::AllowedUsers;
use super::error::{ApiError, ErrorCode};
use super::limits::ConnectionPermit;
use jobfence_node::Caller;
use jobfence_types::{Report, Spec, Uid};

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
    pub seat: ConnectionPermit,
}

impl Peer {
    /// A local peer's uid, for the log. A remote peer is logged by `client` instead.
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

    /// Whether the peer may read and control the jobs of `owner`.
    pub fn acts_for(&self, owner: Uid) -> bool {
        self.acting_for(owner).is_some()
    }

    /// The caller as whom the peer acts on the jobs of `owner`. A remote client has only the owner's rights.
    pub fn acting_for(&self, owner: Uid) -> Option<Caller> {
        match &self.identity {
            Identity::Local(caller) => (caller.uid == owner || caller.is_root()).then_some(*caller),
            Identity::Remote(allowed_users) => allowed_users.caller_with(owner),
        }
    }

    /// Whether the peer may see the jobs of `owner` in a list. Local users see everyone's.
    pub fn may_list(&self, owner: Uid) -> bool {
        matches!(self.identity, Identity::Local(_)) || self.acts_for(owner)
    }

    pub fn as_admin(&self) -> Option<Caller> {
        match self.identity {
            Identity::Local(caller) if caller.is_admin() => Some(caller),
            _ => None,
        }
    }

    /// The caller as whom `spec` is submitted. A remote client submits as the user that the spec names.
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

    /// The peer's name for the reason of a job that it has acted on.
    pub fn name_for_reason(&self, job: &Report) -> String {
        match &self.identity {
            Identity::Local(caller) if caller.is_root() => "root".to_owned(),
            Identity::Local(_) => job.user.clone(),
            Identity::Remote(allowed_users) => {
                format!("the remote client {}", allowed_users.client)
            }
        }
    }
}
