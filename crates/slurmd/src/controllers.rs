//! The client of the site's slurmctld hosts: finds the active one, and the protocol to speak to it.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, bail};

use super::link::{Reply, exchange};
use super::lock::lock;
use jobfence_slurm_proto::auth::Authenticator;
use jobfence_slurm_proto::conf::Endpoint;
use jobfence_slurm_proto::wire::numbers::{code, kind};
use jobfence_slurm_proto::wire::{Rest, Version, Wire, encode};
use jobfence_types::Uid;
use jobfence_types::config::Config;

/// All that it takes to send slurmctld a request.
#[derive(Clone)]
pub struct Contact {
    /// The primary first.
    pub hosts: Vec<Endpoint>,
    pub authenticator: Arc<dyn Authenticator>,
    /// Who may decode our tokens.
    pub reader: Uid,
    pub timeout: Duration,
    pub pinned: Option<Version>,
}

pub fn pinned_version(config: &Config) -> anyhow::Result<Option<Version>> {
    let known = |number: u8| {
        Version::from_number(u16::from(number) << 8)
            .with_context(|| format!("slurm.protocol: {number} is not among {}", Version::range()))
    };
    config.slurm.protocol.map(known).transpose()
}

/// What slurmctld says of itself.
pub struct Introduction {
    /// The version in which we speak to it.
    pub version: Version,
    /// Such as `26.05.5`.
    pub release: Option<String>,
    /// The values of its settings, without their keys.
    pub settings: Vec<String>,
}

impl Introduction {
    /// Why the commands of slurmctld's release would not work with this node.
    pub fn unknown_release(&self) -> Option<String> {
        let release = self.release.as_ref().filter(|it| Version::of_release(it).is_none())?;
        Some(format!(
            "slurmctld is Slurm {release}, and this jobfence speaks the protocols {}; that release's srun will be refused",
            Version::range()
        ))
    }
}

fn is_release(text: &str) -> bool {
    matches!(text.as_bytes(), [a, b, b'.', c, d, b'.', e, rest @ ..]
        if [a, b, c, d, e].into_iter().all(u8::is_ascii_digit) && !rest.contains(&b'.'))
}

/// slurmctld refused a request before it read the body.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct NotUnderstood(String);

#[derive(Default)]
pub struct Controllers {
    last_in_charge: AtomicUsize,
    /// `None` until slurmctld has answered, and after it has not understood a request.
    version: Mutex<Option<Version>>,
}

impl Controllers {
    /// The version in which we last spoke to slurmctld.
    pub fn version(&self) -> Option<Version> {
        *lock(&self.version)
    }

    /// Asks slurmctld for its release, and chooses the version for later requests.
    pub async fn introduce(&self, contact: &Contact) -> anyhow::Result<Introduction> {
        // Each release that we know accepts our oldest version, and so logs no error. A later one may not.
        let tries =
            contact.pinned.map_or(vec![Version::OLDEST, Version::NEWEST], |only| vec![only]);
        let mut refusals = Vec::new();
        for tried in tries {
            let reply = match self.ask_in(contact, tried, kind::SETTINGS, &0_i64).await {
                Err(error) if error.is::<NotUnderstood>() => {
                    refusals.push(format!("in {tried}: {error}"));
                    continue;
                }
                reply => reply?.read::<Rest>(kind::SETTINGS_REPLY)?,
            };
            let settings = Vec::from_iter(reply.strings().map(str::to_owned));
            let release = settings.iter().rfind(|text| is_release(text)).cloned();
            // A release that we do not know and that understood us is a later one.
            let newest =
                release.as_ref().map(|it| Version::of_release(it).unwrap_or(Version::NEWEST));
            let version = contact.pinned.or(newest).unwrap_or(tried);
            *lock(&self.version) = Some(version);
            return Ok(Introduction { version, release, settings });
        }
        bail!("slurmctld does not understand us ({}); its log says why", refusals.join("; "))
    }

    /// The caller may retry after any error.
    pub async fn ask(
        &self,
        contact: &Contact,
        kind: u16,
        body: &(impl Wire + Sync),
    ) -> anyhow::Result<Reply> {
        let version = match self.version() {
            Some(version) => version,
            None => self.introduce(contact).await?.version,
        };
        let reply = self.ask_in(contact, version, kind, body).await;
        if reply.as_ref().is_err_and(anyhow::Error::is::<NotUnderstood>) {
            *lock(&self.version) = None;
        }
        reply
    }

    /// Tries each slurmctld, starting with the last active one.
    async fn ask_in(
        &self,
        contact: &Contact,
        version: Version,
        kind: u16,
        body: &(impl Wire + Sync),
    ) -> anyhow::Result<Reply> {
        let (first, body) = (self.last_in_charge.load(Ordering::Relaxed), encode(version, body));
        let (mut failures, mut was_understood) = (Vec::new(), true);
        for (index, host) in
            contact.hosts.iter().enumerate().cycle().skip(first).take(contact.hosts.len())
        {
            // Each attempt needs a new token, since munged accepts one only once.
            let frame = contact.authenticator.frame(version, kind, &body, contact.reader).await?;
            let reply = exchange((&*host.host, host.port), &frame, contact.timeout).await;
            match reply.map_err(Into::into).and_then(ensure_final) {
                Ok(reply) => {
                    self.last_in_charge.store(index, Ordering::Relaxed);
                    return Ok(reply);
                }
                Err(error) => {
                    was_understood &= !error.is::<NotUnderstood>();
                    failures.push(format!("{host}: {error}"));
                }
            }
        }
        let failures = failures.join("; ");
        if was_understood {
            bail!("no slurmctld serves us ({failures})")
        }
        Err(NotUnderstood(failures).into())
    }
}

fn ensure_final(reply: Option<Reply>) -> anyhow::Result<Reply> {
    let reply = reply.ok_or(NotUnderstood("it hung up".to_owned()))?;
    match reply.as_code() {
        Some(code) if code::ON_STANDBY.contains(&code) => bail!("it is on standby"),
        Some(code::BUSY | code::TRY_AGAIN) => bail!("it is busy"),
        Some(code::BAD_TOKEN) => bail!("it refuses our token; compare keys and clocks"),
        Some(code::BAD_VERSION) => bail!(NotUnderstood("it refuses the version".to_owned())),
        _ => Ok(reply),
    }
}

/// Runs requests to slurmctld before the daemon's own runtime exists.
pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_is_told_from_an_address() {
        assert!(["24.11.5", "26.05.10", "25.05.0-0rc1"].into_iter().all(is_release));
        assert!(!["10.10.1.1", "24.11", "auth/munge"].into_iter().any(is_release));
        let of = |release: &str| Introduction {
            version: Version::NEWEST,
            release: Some(release.into()),
            settings: Vec::new(),
        };
        assert_eq!(of("25.11.2").unknown_release(), None);
        assert!(of("26.11.0").unknown_release().unwrap().contains("42 to 45"));
    }
}
