//! Finds the API server and our credentials, in a kubeconfig or in the pod's own service account.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde::de::IgnoredAny;

use jobfence_types::{config, document};

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

#[derive(Debug, PartialEq)]
pub struct Access {
    pub server: String,
    /// The name in the server's certificate, if that is not the one in `server`.
    pub server_name: Option<String>,
    /// These three are PEM.
    pub authority: Vec<u8>,
    pub certificate_and_key: Option<(Vec<u8>, Vec<u8>)>,
    pub token: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Kubeconfig {
    current_context: String,
    contexts: Vec<Named<Pair>>,
    clusters: Vec<Named<Cluster>>,
    users: Vec<Named<User>>,
}

#[derive(Deserialize)]
struct Named<T> {
    name: String,
    #[serde(alias = "context", alias = "cluster", alias = "user")]
    value: T,
}

#[derive(Deserialize)]
struct Pair {
    cluster: String,
    user: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Cluster {
    server: String,
    tls_server_name: Option<String>,
    certificate_authority: Option<PathBuf>,
    certificate_authority_data: Option<String>,
    proxy_url: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct User {
    token: Option<String>,
    #[serde(rename = "tokenFile")]
    token_file: Option<PathBuf>,
    client_certificate: Option<PathBuf>,
    client_certificate_data: Option<String>,
    client_key: Option<PathBuf>,
    client_key_data: Option<String>,
    #[serde(rename = "as")]
    impersonates: Option<IgnoredAny>,
}

impl Access {
    /// Read it for each request, since tokens and certificates are renewed in place.
    pub fn read(kubeconfig: Option<&Path>) -> anyhow::Result<Self> {
        match kubeconfig {
            Some(path) => Self::from_file(path).with_context(|| path.display().to_string()),
            None => Self::of_own_pod()
                .context("this is no pod with a service account; set kubernetes.kubeconfig"),
        }
    }

    fn of_own_pod() -> anyhow::Result<Self> {
        let variable = |name| std::env::var(name).with_context(|| format!("{name} is not set"));
        let (host, port) =
            (variable("KUBERNETES_SERVICE_HOST")?, variable("KUBERNETES_SERVICE_PORT")?);
        let host = if host.contains(':') { format!("[{host}]") } else { host };
        let directory = Path::new(SERVICE_ACCOUNT);
        Ok(Self {
            server: format!("https://{host}:{port}"),
            server_name: None,
            authority: read(&directory.join("ca.crt"))?,
            certificate_and_key: None,
            token: Some(read_token(&directory.join("token"))?),
        })
    }

    fn from_file(path: &Path) -> anyhow::Result<Self> {
        let file: Kubeconfig =
            serde_saphyr::from_str(&document::decode(&config::read_bytes(path)?.0)?)?;
        let Pair { cluster, user } = find(file.contexts, "context", &file.current_context)?;
        let (cluster, user) =
            (find(file.clusters, "cluster", &cluster)?, find(file.users, "user", &user)?);
        ensure!(
            cluster.proxy_url.is_none() && user.impersonates.is_none(),
            "proxy-url and `as` are not supported"
        );
        let beside = |name: PathBuf| path.with_file_name("").join(name);
        let either = |data: Option<String>, name: Option<PathBuf>| match data {
            Some(data) => {
                BASE64_STANDARD.decode(data.trim()).map(Some).context("a …-data key is not base64")
            }
            None => name.map(|name| read(&beside(name))).transpose(),
        };
        let certificate = either(user.client_certificate_data, user.client_certificate)?;
        let certificate_and_key = certificate.zip(either(user.client_key_data, user.client_key)?);
        let token =
            user.token_file.map(|name| read_token(&beside(name))).transpose()?.or(user.token);
        if token.is_none() && certificate_and_key.is_none() {
            bail!(
                "its user needs a token, a tokenFile, or a client certificate and key; exec is not supported"
            );
        }
        Ok(Self {
            server: cluster.server,
            server_name: cluster.tls_server_name,
            authority: either(cluster.certificate_authority_data, cluster.certificate_authority)?
                .context("its cluster needs a certificate-authority")?,
            certificate_and_key,
            token,
        })
    }
}

fn find<T>(all: Vec<Named<T>>, kind: &str, name: &str) -> anyhow::Result<T> {
    let found = all.into_iter().find(|it| it.name == name);
    found.map(|it| it.value).with_context(|| format!("it has no {kind} {name:?}"))
}

fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

fn read_token(path: &Path) -> anyhow::Result<String> {
    Ok(document::decode(&read(path)?)?.trim().to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn access(user: &str) -> Result<Access, String> {
        let directory = tempfile::tempdir().unwrap();
        let text = format!(
            "\u{feff}current-context: b\r\ncontexts:\n- {{name: a, context: {{cluster: x, user: x}}}}\n- name: b\n  context: {{cluster: c, user: u}}\n\
             clusters: [{{name: c, cluster: {{server: 'https://api:6443', certificate-authority-data: Q0E=}}}}]\nusers: [{{name: u, user: {user}}}]"
        );
        std::fs::write(directory.path().join("config"), text).unwrap();
        std::fs::write(directory.path().join("secret"), "abc\n").unwrap();
        Access::read(Some(&directory.path().join("config"))).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn files_are_beside_it_and_what_cannot_be_used_is_named() {
        let found = access("{tokenFile: secret}").unwrap();
        assert_eq!(
            (&*found.server, &*found.authority, found.token.as_deref()),
            ("https://api:6443", &b"CA"[..], Some("abc"))
        );
        let pair = access("{client-certificate: secret, client-key-data: SyA=}")
            .unwrap()
            .certificate_and_key;
        assert_eq!(pair, Some((b"abc\n".to_vec(), b"K ".to_vec())));
        assert!(access("{exec: {command: aws}}").unwrap_err().contains("exec is not supported"));
        assert!(access("{tokenFile: none}").unwrap_err().contains("cannot read"));
    }
}
