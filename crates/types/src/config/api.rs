//! The `[api]` table: limits on each caller, and the TLS listener for remote clients.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::count;
use crate::{Invalid, Uid, check_label};

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Api {
    pub requests_per_second: NonZeroU32,
    pub connections_per_user: NonZeroU32,
    pub tls: Option<Tls>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    pub listen: SocketAddr,
    pub certificate: PathBuf,
    pub key: PathBuf,
    pub clients: Vec<TlsClient>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TlsClient {
    pub name: String,
    pub certificate: PathBuf,
    /// User names or uids.
    pub users: Vec<String>,
}

impl Default for Api {
    fn default() -> Self {
        Self {
            requests_per_second: count::<200>(),
            connections_per_user: count::<256>(),
            tls: None,
        }
    }
}

impl Tls {
    pub(super) fn resolve_beside(&mut self, directory: &Path) {
        let of_clients = self.clients.iter_mut().map(|client| &mut client.certificate);
        for path in of_clients.chain([&mut self.certificate, &mut self.key]) {
            *path = directory.join(&path);
        }
    }

    pub(super) fn validate(&self) -> Result<(), Invalid> {
        if self.clients.is_empty() {
            return Err(Invalid::new(
                "api.tls.clients",
                "nobody could connect; add a client, or remove [api.tls]",
            ));
        }
        for (index, client) in self.clients.iter().enumerate() {
            let field = |key| format!("api.tls.clients[{index}].{key}");
            check_label(&field("name"), &client.name)?;
            if self.clients[..index].iter().any(|earlier| earlier.name == client.name) {
                let problem = format!("{:?} is taken; give each client its own", client.name);
                return Err(Invalid::new(field("name"), problem));
            }
            check_users(&field("users"), &client.users)?;
        }
        Ok(())
    }
}

/// Other names for uid 0 need an NSS lookup, so they are checked on each request instead.
fn check_users(field: &str, users: &[String]) -> Result<(), Invalid> {
    if users.is_empty() {
        return Err(Invalid::new(field, "name at least one user for the client to act for"));
    }
    for user in users {
        check_label(field, user)?;
        if user == "root" || user.parse() == Ok(Uid::ROOT) {
            let problem = format!("a remote client never acts for root; remove {user:?}");
            return Err(Invalid::new(field, problem));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::config::Config;

    fn refusal(clients: &[(&str, &str)]) -> String {
        let table = |(name, users): &(&str, &str)| {
            format!("{{name = {name:?}, certificate = \"c\", users = [{users}]}},")
        };
        let clients: String = clients.iter().map(table).collect();
        let start = "[api.tls]\nlisten = \"[::1]:1\"\ncertificate = \"c\"\nkey = \"k\"";
        Config::parse(&format!("{start}\nclients = [{clients}]")).unwrap_err().to_string()
    }

    #[test]
    fn root_is_refused_however_it_is_written() {
        for root in ["root", "0", "00", "+0", " 0"] {
            let error = refusal(&[("a", "'alice'"), ("b", &format!("'bob', {root:?}"))]);
            assert!(
                error.starts_with("api.tls.clients[1].users: a remote client never"),
                "{error}"
            );
        }
    }

    #[test]
    fn each_client_needs_a_user_and_a_name_of_its_own() {
        assert!(refusal(&[]).contains("nobody could connect"));
        assert!(refusal(&[("a", "")]).contains("at least one user"));
        assert!(refusal(&[("a", "'alice'"), ("a", "'bob'")]).contains("\"a\" is taken"));
    }
}
