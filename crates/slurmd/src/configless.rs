//! Fetches a configless site's files from slurmctld, and keeps them where the node's commands look.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use simple_dns::rdata::RData;

use super::controllers::{Contact, Controllers, pinned_version};
use super::site::{self, Authentication};
use jobfence_slurm_proto::conf::{self, Endpoint, Line, Statement};
use jobfence_slurm_proto::jwt::ANYONE;
use jobfence_slurm_proto::wire::numbers::kind;
use jobfence_slurm_proto::wire::{ConfigFile, ConfigFiles, ConfigRequest};
use jobfence_types::Uid;
use jobfence_types::config::{self, Config};

/// Slurm's commands follow this link if they find no other `slurm.conf`.
const LINK: &str = "/run/slurm/conf";
const SRV_NAME: &std::ffi::CStr = c"_slurmctld._tcp";
const FOR_A_NODE: u32 = 1;

/// Where a configless node finds slurmctld.
#[derive(Clone)]
pub enum Server {
    Named(Vec<Endpoint>),
    InDns,
}

impl Server {
    /// `None` if the node has a `slurm.conf` of its own.
    pub fn of(config: &Config) -> anyhow::Result<Option<Self>> {
        let from_variable = std::env::var("SLURM_CONF_SERVER").ok().filter(|it| !it.is_empty());
        if let Some(list) = from_variable.as_ref().or(config.slurm.flags.conf_server.as_ref()) {
            return Ok(Some(Self::Named(conf::conf_servers(list).context("--conf-server")?)));
        }
        let has_file = site::named_file(config).is_some() || Path::new(site::DEFAULT_FILE).exists();
        Ok((!has_file).then_some(Self::InDns))
    }

    /// May block on DNS.
    pub fn contact(&self, config: &Config) -> anyhow::Result<Contact> {
        let info = config.slurm.flags.auth_info.clone().map(|info| ("AuthInfo".to_owned(), info));
        let info = conf::authentication(&Line {
            place: "--authinfo".to_owned(),
            pairs: Vec::from_iter(info),
        });
        Ok(Contact {
            hosts: match self {
                Self::Named(hosts) => hosts.clone(),
                Self::InDns => look_up().with_context(|| {
                    format!(
                        "there is no {}, no --conf-server, and no DNS SRV record _slurmctld._tcp",
                        site::DEFAULT_FILE
                    )
                })?,
            },
            authenticator: Authentication::without_settings(&info)?.authenticator(),
            reader: ANYONE,
            timeout: Duration::from_secs(10),
            pinned: pinned_version(config)?,
        })
    }
}

fn look_up() -> anyhow::Result<Vec<Endpoint>> {
    let answer = jobfence_sys::search_srv(SRV_NAME)?;
    let packet = simple_dns::Packet::parse(&answer)?;
    let mut records =
        Vec::from_iter(packet.answers.iter().filter_map(|record| match &record.rdata {
            RData::SRV(srv) => Some(srv),
            _ => None,
        }));
    ensure!(!records.is_empty(), "the name has records of other types only");
    records.sort_by_key(|srv| srv.priority);
    Ok(records
        .into_iter()
        .map(|srv| Endpoint { host: srv.target.to_string(), port: srv.port })
        .collect())
}

pub async fn fetch(controllers: &Controllers, contact: &Contact) -> anyhow::Result<ConfigFiles> {
    let reply = controllers
        .ask(contact, kind::CONFIG, &ConfigRequest { flags: FOR_A_NODE, port: 0 })
        .await?;
    if let Some(code) = reply.as_code() {
        bail!(
            "slurmctld hands out no configuration (code {code}); it needs SlurmctldParameters=enable_configless"
        );
    }
    reply.read(kind::CONFIG_REPLY)
}

/// A directory with the files that slurmctld sent.
#[derive(Clone)]
pub struct Cache(pub PathBuf);

impl Cache {
    /// The one that slurmd would use.
    pub fn in_spool(files: &ConfigFiles, node: &str) -> anyhow::Result<Self> {
        let spool = site::expand_path(&files.spool.lossy(), node);
        ensure!(spool.is_absolute(), "SlurmdSpoolDir={} is not an absolute path", spool.display());
        Ok(Self(spool.join("conf-cache")))
    }

    pub fn main_file(&self) -> PathBuf {
        self.0.join("slurm.conf")
    }

    /// Each file is replaced atomically, since commands may be reading it.
    pub fn write(&self, files: &ConfigFiles) -> anyhow::Result<()> {
        let write = || {
            DirBuilder::new().recursive(true).mode(0o755).create(&self.0)?;
            config::ensure_trusted(&self.0, slurm_user_in(files)?)?;
            let all = || files.files.0.iter().flatten();
            for name in all().map(|file| file.name.lossy()) {
                ensure!(
                    !name.contains('/') && !["", ".", ".."].contains(&&*name),
                    "slurmctld sent a file named {name:?}"
                );
            }
            all().try_for_each(|file| self.write_one(file).with_context(|| file.name.lossy()))
        };
        write().with_context(|| format!("cannot keep Slurm's files in {}", self.0.display()))
    }

    fn write_one(&self, file: &ConfigFile) -> io::Result<()> {
        let path = self.0.join(file.name.lossy());
        if file.exists == 0 {
            return match fs::remove_file(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
                removed => removed,
            };
        }
        let mut fresh = tempfile::NamedTempFile::new_in(&self.0)?;
        fresh.write_all(file.text.bytes())?;
        let mode = if file.is_executable == 0 { 0o644 } else { 0o755 };
        fresh.as_file().set_permissions(Permissions::from_mode(mode))?;
        fresh.as_file().sync_all()?;
        Ok(fresh.persist(path).map(drop)?)
    }

    pub fn link_for_commands(&self) -> anyhow::Result<()> {
        let link = || {
            let directory = Path::new(LINK).with_file_name("");
            DirBuilder::new().recursive(true).mode(0o755).create(&directory)?;
            let fresh = tempfile::Builder::new()
                .make_in(directory, |path| std::os::unix::fs::symlink(&self.0, path))?;
            anyhow::Ok(fresh.persist(LINK)?)
        };
        link().with_context(|| format!("cannot make the link {LINK}"))
    }
}

/// SlurmUser may own the directories above the cache, as on Debian. The key may be in an included file.
fn slurm_user_in(files: &ConfigFiles) -> anyhow::Result<Uid> {
    let mut settings = Line { place: "slurmctld's files".to_owned(), pairs: Vec::new() };
    for file in files.files.0.iter().flatten().filter(|file| file.is_executable == 0) {
        // Some files have another syntax, such as YAML.
        for statement in conf::statements(Path::new(""), file.text.bytes()).unwrap_or_default() {
            if let Statement::Pairs(line) = statement {
                settings.pairs.extend(line.pairs);
            }
        }
    }
    site::slurm_user(&settings)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn the_cache_follows_the_files_and_takes_no_path() {
        let directory = tempfile::tempdir().unwrap();
        let cache = Cache(directory.path().join("conf-cache"));
        let write = |files: &[(&str, u8, u8)]| {
            let file = |&(name, exists, is_executable): &(&str, _, _)| ConfigFile {
                exists,
                is_executable,
                name: name.into(),
                text: "".into(),
            };
            let mut all = ConfigFiles::default();
            all.files.0 = Some(files.iter().map(file).collect());
            cache.write(&all)
        };
        let mode = |name| cache.0.join(name).metadata().ok().map(|file| file.mode() & 0o777);
        write(&[("gres.conf", 1, 0), ("prolog", 1, 1), ("oci.conf", 0, 0)]).unwrap();
        assert_eq!(["gres.conf", "prolog", "oci.conf"].map(mode), [Some(0o644), Some(0o755), None]);
        for name in ["../a", "/a", "..", ""] {
            assert!(
                write(&[("gres.conf", 0, 0), (name, 1, 1)]).is_err() && mode("gres.conf").is_some()
            );
        }
        write(&[("gres.conf", 0, 0)]).unwrap();
        assert_eq!(mode("gres.conf"), None);
    }
}
