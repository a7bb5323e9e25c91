//! Loads and checks the certificates and the key that `[api.tls]` names.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, bail};
use jiff::{SignedDuration, Timestamp};
use rustls::ServerConfig;
use rustls::server::NoServerSessionStorage;

use super::clients::{Client, Clients};
use super::files::{Certificate, read_certificate, read_key};
use jobfence_types::config;

const EXPIRY_NOTICE: SignedDuration = SignedDuration::from_hours(30 * 24);

pub struct Credentials {
    own: Certificate,
    pub(super) clients: Arc<Clients>,
    pub(super) server: Arc<ServerConfig>,
}

impl Credentials {
    /// An expired or not yet valid certificate is no error here, since it must not lock local users out too.
    pub fn read(tls: &config::Tls, limits: &config::Api) -> anyhow::Result<Self> {
        let place = |key: &str, path: &Path| format!("api.tls.{key}: {}", path.display());
        let own = read_certificate(&tls.certificate)
            .with_context(|| place("certificate", &tls.certificate))?;
        let key = read_key(&tls.key).with_context(|| place("key", &tls.key))?;

        #[expect(deprecated, reason = "it lacks post-quantum key exchange, as the manual says")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let mut clients =
            Clients { all: Vec::new(), algorithms: provider.signature_verification_algorithms };
        for (index, client) in tls.clients.iter().enumerate() {
            let place = place(&format!("clients[{index}].certificate"), &client.certificate);
            let certificate = read_certificate(&client.certificate).context(place.clone())?;
            if let Some(twin) = clients.owner_of(&certificate.der) {
                bail!("{place}: client {} has it too; give each its own", twin.config.name);
            }
            clients.all.push(Arc::new(Client::new(client.clone(), certificate, limits)));
        }
        let clients = Arc::new(clients);

        let chain = [&own.der].into_iter().chain(&own.issuers).cloned().collect();
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(clients.clone())
            .with_single_cert(chain, key)
            .context("it must be the key of api.tls.certificate: Ed25519, P-256, P-384 or RSA")
            .with_context(|| place("key", &tls.key))?;
        // A resumed session would skip the check of the certificate's dates.
        server.session_storage = Arc::new(NoServerSessionStorage {});
        server.send_tls13_tickets = 0;
        Ok(Self { own, clients, server: Arc::new(server) })
    }

    /// A warning for each certificate that is not valid now, or expires soon.
    pub fn validity_warnings(&self) -> Vec<String> {
        let of_clients = (self.clients.all.iter())
            .map(|client| (format!("client {}", client.config.name), &client.certificate));
        let now = Timestamp::now();
        let complain = |(owner, certificate): (String, &Certificate)| {
            let Certificate { valid_from, valid_until, .. } = *certificate;
            let complaint = match now.duration_until(valid_until) {
                _ if now < valid_from => format!("is not valid before {valid_from}"),
                left if left.is_negative() => format!("expired at {valid_until}"),
                left if left < EXPIRY_NOTICE => format!("expires at {valid_until}"),
                _ => return None,
            };
            Some(format!("the certificate of {owner} {complaint}"))
        };
        of_clients.chain([("this node".to_owned(), &self.own)]).filter_map(complain).collect()
    }

    /// An error message for each client whose configured users cannot be resolved or are not allowed.
    pub async fn user_lookup_errors(&self) -> Vec<String> {
        let mut complaints = Vec::new();
        for client in &self.clients.all {
            complaints.extend(client.allowed_users().await.err().map(|error| error.message));
        }
        complaints
    }
}
