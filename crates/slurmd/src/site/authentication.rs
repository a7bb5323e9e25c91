//! Chooses and sets up the site's `AuthType`.

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;

use jobfence_slurm_proto::auth::{Authenticator, Hash};
use jobfence_slurm_proto::conf::Line;
use jobfence_slurm_proto::munge::MungeConfig;
use jobfence_slurm_proto::slurm_key::{KeyConfig, Keys};
use jobfence_types::Uid;

/// Where a configless node has its key.
pub const DEFAULT_DIRECTORY: &str = "/etc/slurm";

#[derive(Clone)]
pub struct Authentication {
    /// A relay reads the hash from here under either `AuthType`.
    pub munge: MungeConfig,
    /// Set under `auth/slurm`.
    pub key: Option<KeyConfig>,
    pub serves_sack: bool,
    pub sends_identities: bool,
}

/// Whether a plugin's key has this value, with or without its prefix, such as `auth/`.
pub fn names(settings: &Line, key: &str, plugin: &str) -> bool {
    settings.get(key).is_some_and(|value| value.rsplit('/').next() == Some(plugin))
}

impl Authentication {
    /// `info` has the options of `AuthInfo`, and `directory` has `slurm.conf`.
    pub fn read(
        settings: &Line,
        info: &Line,
        directory: &Path,
        slurm_user: Uid,
    ) -> anyhow::Result<Self> {
        let hash = if names(settings, "HashPlugin", "sha3") { Hash::Sha3 } else { Hash::K12 };
        let find = || {
            Keys::find(&[directory, DEFAULT_DIRECTORY.as_ref()]).with_context(|| {
            format!("AuthType=auth/slurm, but {DEFAULT_DIRECTORY} has neither slurm.key nor slurm.jwks")
        })
        };
        let keys =
            names(settings, "AuthType", "slurm").then(|| Keys::read(&find()?, Some(slurm_user)));
        let cluster = settings.get("ClusterName").unwrap_or_default().to_lowercase();
        Ok(Self {
            serves_sack: keys.is_some() && !settings.has_word("AuthInfo", "disable_sack"),
            sends_identities: settings.has_word("AuthInfo", "use_client_ids"),
            ..Self::new(info, hash, keys.transpose()?, cluster)?
        })
    }

    /// For a configless node's first request: a key on the node means `auth/slurm`.
    pub fn without_settings(info: &Line) -> anyhow::Result<Self> {
        let keys = Keys::find(&[DEFAULT_DIRECTORY.as_ref()]).map(|path| Keys::read(&path, None));
        Self::new(info, Hash::K12, keys.transpose()?, "configless".to_owned())
    }

    fn new(info: &Line, hash: Hash, keys: Option<Keys>, cluster: String) -> anyhow::Result<Self> {
        let (ttl, host) = (info.number("ttl")?.unwrap_or(0), jobfence_runtime::hooks::node_name());
        Ok(Self {
            munge: MungeConfig {
                socket: info.get("socket").unwrap_or("/run/munge/munge.socket.2").into(),
                ttl,
                hash,
            },
            key: keys.map(|keys| KeyConfig { keys, ttl, hash, cluster, host }),
            serves_sack: false,
            sends_identities: false,
        })
    }

    pub fn authenticator(&self) -> Arc<dyn Authenticator> {
        match &self.key {
            Some(key) => Arc::new(key.clone()),
            None => Arc::new(self.munge.clone()),
        }
    }

    pub fn name(&self) -> &'static str {
        if self.key.is_some() { "auth/slurm" } else { "auth/munge" }
    }
}
