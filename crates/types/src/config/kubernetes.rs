//! The `[kubernetes]` table.

use std::path::PathBuf;

use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Kubernetes {
    /// Unset, the daemon uses the service account of the pod that it runs in.
    pub kubeconfig: Option<PathBuf>,
    pub kubelet_dir: PathBuf,
}

impl Default for Kubernetes {
    fn default() -> Self {
        Self { kubeconfig: None, kubelet_dir: "/var/lib/kubelet".into() }
    }
}
