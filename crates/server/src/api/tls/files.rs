//! Reads certificate and key files, after checking that only root or the daemon's user could have written them.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, ensure};
use jiff::Timestamp;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::ParsedCertificate;
use x509_cert::der::Decode;

use jobfence_types::{Uid, config};

pub struct Certificate {
    pub der: CertificateDer<'static>,
    pub valid_from: Timestamp,
    pub valid_until: Timestamp,
    /// The rest of the chain in the same file.
    pub issuers: Vec<CertificateDer<'static>>,
}

pub fn read_certificate(path: &Path) -> anyhow::Result<Certificate> {
    const FIX: &str = "it holds no PEM certificate; make one with `openssl req -x509`";
    let (text, _) = read_trusted(path)?;
    let mut chain = CertificateDer::pem_slice_iter(&text);
    let der = chain.next().context(FIX)?.context(FIX)?;
    ParsedCertificate::try_from(&der)
        .context("it must be of X.509 version 3; make one with `openssl req -x509`")?;
    let parsed = x509_cert::Certificate::from_der(&der).context(FIX)?;
    let validity = parsed.tbs_certificate().validity();
    let moment =
        |time: x509_cert::time::Time| Timestamp::UNIX_EPOCH.saturating_add(time.to_unix_duration());
    Ok(Certificate {
        valid_from: moment(validity.not_before)?,
        valid_until: moment(validity.not_after)?,
        issuers: chain.collect::<Result<_, _>>().context("a later certificate in it is broken")?,
        der,
    })
}

pub fn read_key(path: &Path) -> anyhow::Result<PrivateKeyDer<'static>> {
    let (text, found) = read_trusted(path)?;
    let mode = found.mode() & 0o777;
    ensure!(mode & 0o077 == 0, "others may read it (mode {mode:o}); run `chmod 600` on it");
    PrivateKeyDer::from_pem_slice(&text)
        .context("it holds no PEM key without a passphrase; make one with `openssl req -nodes`")
}

fn read_trusted(path: &Path) -> anyhow::Result<(Vec<u8>, Metadata)> {
    // Opening a FIFO would block forever.
    ensure!(fs::metadata(path)?.is_file(), "it is not a regular file; name one");
    let (text, found) = config::read_bytes(path)?;
    let found = found.context("it is not a regular file; name one")?;
    config::ensure_was_trusted(path, &found, Uid(nix::unistd::geteuid().as_raw()))?;
    Ok((text, found))
}
