//! Resolves the users that a TLS client may act for through the name service (NSS).

use super::error::{ApiError, ErrorCode};
use jobfence_node::{self as node, Caller};
use jobfence_runtime::launch::{Account, Who};
use jobfence_types::config::TlsClient;
use jobfence_types::{Invalid, Uid};

const ROOT_GROUP: u32 = 0;

/// The users that one TLS client may act for. Never includes root or the daemon's own user.
pub struct AllowedUsers {
    pub client: String,
    users: Vec<User>,
}

struct User {
    as_configured: String,
    name: String,
    caller: Caller,
}

impl AllowedUsers {
    /// Fails if any user's lookup fails: with a user left out, the client would silently miss that user's events.
    pub async fn look_up(client: &TlsClient) -> Result<Self, ApiError> {
        let mut allowed_users = Self { client: client.name.clone(), users: Vec::new() };
        for user in &client.users {
            allowed_users.add(user, node::find_account(&Who::Name(user.clone())).await?)?;
        }
        Ok(allowed_users)
    }

    fn add(&mut self, user: &str, entry: Option<Account>) -> Result<(), ApiError> {
        let unfit = |code, why| {
            let client = &self.client;
            let fix = "remove that user from api.tls.clients";
            ApiError::new(code, format!("client {client} is to act for {user:?}, {why}; {fix}"))
        };
        let Some(account) = entry else {
            return Err(unfit(ErrorCode::Unavailable, "whom the name service does not know"));
        };
        let caller = Caller { uid: account.uid, gid: account.gid };
        if caller.is_admin() {
            return Err(unfit(ErrorCode::Forbidden, "who is root, or runs the daemon"));
        }
        if caller.gid == ROOT_GROUP {
            return Err(unfit(ErrorCode::Forbidden, "whose jobs would run in root's group"));
        }
        self.users.push(User { as_configured: user.to_owned(), name: account.name, caller });
        Ok(())
    }

    pub fn caller_with(&self, uid: Uid) -> Option<Caller> {
        self.users.iter().map(|user| user.caller).find(|caller| caller.uid == uid)
    }

    /// Picks the named user without an NSS lookup, so that a client cannot probe for other accounts.
    pub fn caller_for(&self, named: Option<&str>) -> Result<Caller, ApiError> {
        let choice = || {
            let names: Vec<_> = self.users.iter().map(|user| user.as_configured.as_str()).collect();
            format!("name one of {}", names.join(", "))
        };
        match (named, self.users.as_slice()) {
            (None, [only]) => Ok(only.caller),
            (None, _) => {
                let problem = format!("client {} has several users; {}", self.client, choice());
                Err(Invalid::new("user", problem).into())
            }
            (Some(name), users) => {
                let found = users.iter().find(|user| user.is_called(name));
                found.map(|user| user.caller).ok_or_else(|| {
                    let refusal = format!("client {} may not act for {name:?}", self.client);
                    ApiError::new(ErrorCode::Forbidden, format!("user: {refusal}; {}", choice()))
                })
            }
        }
    }
}

impl User {
    fn is_called(&self, name: &str) -> bool {
        name == self.as_configured || name == self.name || name == self.caller.uid.to_string()
    }
}
