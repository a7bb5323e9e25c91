//! The configured TLS clients, and authenticating them by their pinned certificates.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, SignatureScheme};
use tokio::sync::Mutex;

use super::files::Certificate;
use crate::api::allowed_users::AllowedUsers;
use crate::api::error::ApiError;
use crate::api::limits::UserLimits;
use jobfence_types::config::{self, TlsClient};

const ALLOWED_USERS_FRESH_FOR: Duration = Duration::from_secs(30);
/// Long enough for the requests that queued behind a failed lookup to share its answer.
const FAILURE_FRESH_FOR: Duration = Duration::from_secs(1);

type Lookup = Result<Arc<AllowedUsers>, ApiError>;

pub struct Client {
    pub config: TlsClient,
    pub certificate: Certificate,
    pub allowance: Arc<UserLimits>,
    /// The cached user lookup, and when it expires.
    known: Mutex<Option<(Lookup, Instant)>>,
}

impl Client {
    pub fn new(config: TlsClient, certificate: Certificate, limits: &config::Api) -> Self {
        let allowance = Arc::new(UserLimits::new(limits));
        Self { config, certificate, allowance, known: Mutex::default() }
    }

    pub async fn allowed_users(&self) -> Lookup {
        // The lock is held across the lookup, so that each client has at most one helper process at a time.
        let mut known = self.known.lock().await;
        if let Some((lookup, stale_at)) = &*known
            && Instant::now() < *stale_at
        {
            return lookup.clone();
        }
        let lookup = AllowedUsers::look_up(&self.config).await.map(Arc::new);
        let fresh_for = if lookup.is_ok() { ALLOWED_USERS_FRESH_FOR } else { FAILURE_FRESH_FOR };
        *known = Some((lookup.clone(), Instant::now() + fresh_for));
        lookup
    }
}

pub struct Clients {
    pub all: Vec<Arc<Client>>,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl Clients {
    pub fn owner_of(&self, shown: &CertificateDer) -> Option<&Arc<Client>> {
        self.all.iter().find(|client| client.certificate.der == *shown)
    }
}

/// rustls requires `Debug` of a `ClientCertVerifier`.
impl std::fmt::Debug for Clients {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_list().entries(self.all.iter().map(|client| &client.config.name)).finish()
    }
}

/// Certificates are public, so only the handshake signature proves that the peer holds the private key.
impl ClientCertVerifier for Clients {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        shown: &CertificateDer,
        _issuers: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        let client =
            self.owner_of(shown).ok_or(CertificateError::ApplicationVerificationFailure)?;
        match Timestamp::now() {
            now if now < client.certificate.valid_from => Err(CertificateError::NotValidYet.into()),
            now if now > client.certificate.valid_until => Err(CertificateError::Expired.into()),
            _ => Ok(ClientCertVerified::assertion()),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, shown, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, shown, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
