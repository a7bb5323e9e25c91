//! The `[slurm]` table, and the flags that `jobfence slurmd` shares with slurmd.

use std::path::PathBuf;

use serde::Deserialize;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Slurm {
    pub conf: Option<PathBuf>,
    /// Unset, it is the newest that slurmctld accepts.
    pub protocol: Option<u8>,
    #[serde(skip)]
    pub flags: SlurmdFlags,
    /// The name that slurmctld has given to a node with `-F`.
    #[serde(skip)]
    pub given_name: Option<String>,
    /// The directory in which the daemon was started.
    #[serde(skip)]
    pub start_directory: Option<PathBuf>,
}

#[derive(Clone, Debug, Default)]
pub struct SlurmdFlags {
    /// `--conf-server`
    pub conf_server: Option<String>,
    pub dynamic: Option<Dynamic>,
    /// `--conf`: keys of a `NodeName` line.
    pub node_keys: Option<String>,
    /// `-b`
    pub reports_boot: bool,
    /// `-s`
    pub enters_log_directory: bool,
    /// Without `-D` or `--systemd`.
    pub detaches: bool,
    /// `-v`
    pub is_verbose: bool,
    /// `-L`
    pub log_file: Option<PathBuf>,
    /// `--authinfo`, for the request of a configless node.
    pub auth_info: Option<String>,
    /// `--parameters`, as `SlurmdParameters`.
    pub parameters: Option<String>,
    /// For `doctor`: the flags of the slurmd that runs, if `SLURMD_OPTIONS` lacks any of them.
    pub unlisted: Option<String>,
    pub extra: Option<String>,
    pub instance_id: Option<String>,
    pub instance_type: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Dynamic {
    /// `-Z`: the node describes itself.
    Normal,
    /// `-F`: slurmctld picks a `State=FUTURE` node, with this feature if there is one.
    Future(Option<String>),
}
