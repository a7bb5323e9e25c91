//! Requests to the API server. They are few, so each has a connection of its own.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST, USER_AGENT};
use hyper::{Method, Request, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::net::TcpStream;

use crate::kubeconfig::Access;
use jobfence_types::config::Config;
use jobfence_types::printable;

/// In DeviceClasses, and in the selectors of claims.
pub const DRIVER: &str = "jobfence";
pub const RESOURCES: &str = "/apis/resource.k8s.io/v1";
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: usize = 16 << 20;
const WATCH_SECONDS: u64 = 300;

pub struct Api {
    kubeconfig: Option<PathBuf>,
    pub node_name: String,
}

/// The server's answer to a request that it has not carried out.
#[derive(Debug)]
pub struct Refusal {
    pub status: StatusCode,
    message: String,
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "the API server answers {}: {}", self.status, self.message)
    }
}

impl std::error::Error for Refusal {}

pub fn status_of(error: &anyhow::Error) -> Option<StatusCode> {
    error.downcast_ref::<Refusal>().map(|refusal| refusal.status)
}

impl Api {
    /// Fails if the credentials cannot be read.
    pub fn new(config: &Config) -> anyhow::Result<Self> {
        let kubeconfig = config.kubernetes.kubeconfig.clone();
        tls(&Access::read(kubeconfig.as_deref())?)?;
        // As kubelet names it.
        let host = nix::unistd::gethostname()?.to_string_lossy().to_lowercase();
        Ok(Self { kubeconfig, node_name: config.node.name.clone().unwrap_or(host) })
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<T> {
        self.send(Method::GET, path, None).await
    }

    pub async fn send<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> anyhow::Result<T> {
        let exchange = async {
            Ok(serde_json::from_slice(&read(self.open(method, path, body).await?).await?)?)
        };
        tokio::time::timeout(TIMEOUT, exchange).await.context("the API server does not answer")?
    }

    /// Returns when the list at `path`, which has a query, has changed since `version`, or after some minutes.
    pub async fn watch(&self, path: &str, version: &str) -> anyhow::Result<()> {
        let path =
            format!("{path}&watch=1&resourceVersion={version}&timeoutSeconds={WATCH_SECONDS}");
        let first_event = async {
            self.open(Method::GET, &path, None).await?.frame().await.transpose()?;
            Ok(())
        };
        let timeout = Duration::from_secs(WATCH_SECONDS) + TIMEOUT;
        tokio::time::timeout(timeout, first_event).await.unwrap_or(Ok(()))
    }

    async fn open(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> anyhow::Result<Incoming> {
        let access = Access::read(self.kubeconfig.as_deref())?;
        let server: Uri =
            access.server.parse().with_context(|| format!("{:?} is no URL", access.server))?;
        let authority = server.authority().filter(|_| server.scheme_str() == Some("https"));
        let authority = authority.with_context(|| format!("{server} is no https URL"))?;
        let host = authority.host().trim_matches(['[', ']']);
        let connect = async {
            let name =
                ServerName::try_from(access.server_name.as_deref().unwrap_or(host).to_owned())?;
            let stream = TcpStream::connect((host, authority.port_u16().unwrap_or(443))).await?;
            let stream =
                tokio_rustls::TlsConnector::from(tls(&access)?).connect(name, stream).await?;
            anyhow::Ok(hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?)
        };
        let (mut sender, connection) =
            connect.await.with_context(|| format!("cannot reach {authority}"))?;
        // It ends with the reply's body, which also gets its error.
        tokio::spawn(connection);
        let mut request = Request::builder()
            .method(method)
            .uri(format!("{}{path}", server.path().trim_end_matches('/')))
            .header(HOST, authority.as_str())
            .header(USER_AGENT, DRIVER)
            .header(CONTENT_TYPE, "application/json");
        if let Some(token) = &access.token {
            request = request.header(AUTHORIZATION, format!("Bearer {token}"));
        }
        let body = Full::<Bytes>::from(body.map(Value::to_string).unwrap_or_default());
        let (head, body) = sender.send_request(request.body(body)?).await?.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        let reply: Value = serde_json::from_slice(&read(body).await?).unwrap_or_default();
        Err(Refusal {
            status: head.status,
            message: printable(reply["message"].as_str().unwrap_or_default()),
        }
        .into())
    }
}

async fn read(body: Incoming) -> anyhow::Result<Bytes> {
    let whole = Limited::new(body, MAX_REPLY_BYTES).collect().await;
    Ok(whole.map_err(anyhow::Error::from_boxed)?.to_bytes())
}

fn tls(access: &Access) -> anyhow::Result<Arc<ClientConfig>> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(&access.authority).flatten());
    anyhow::ensure!(
        !roots.is_empty(),
        "the cluster's certificate authority has no PEM certificate"
    );
    #[expect(deprecated, reason = "it lacks post-quantum key exchange, as the manual says")]
    let builder =
        ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots);
    let Some((certificate, key)) = &access.certificate_and_key else {
        return Ok(builder.with_no_client_auth().into());
    };
    let chain = CertificateDer::pem_slice_iter(certificate)
        .collect::<Result<_, _>>()
        .context("the client certificate")?;
    Ok(builder
        .with_client_auth_cert(
            chain,
            PrivateKeyDer::from_pem_slice(key).context("the client key")?,
        )?
        .into())
}
