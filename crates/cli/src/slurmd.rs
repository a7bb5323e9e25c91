//! The flags of `jobfence slurmd`, which are slurmd's own.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::{ArgAction, Args, Parser};

use jobfence_types::config::{Config, ControllerName, Dynamic, SlurmdFlags};

#[derive(Args)]
#[command(disable_version_flag = true, args_override_self = true)]
pub struct SlurmdArgs {
    /// jobfence's own settings [default: /etc/jobfence/config.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Stay in the foreground
    #[arg(short = 'D')]
    foreground: bool,
    /// As -D, for a unit of Type=notify
    #[arg(long)]
    systemd: bool,
    /// This node's NodeName [default: node.name, or found by the host's name]
    #[arg(short = 'N', value_name = "NAME")]
    node_name: Option<String>,
    /// slurm.conf
    #[arg(short = 'f', value_name = "FILE")]
    slurm_conf: Option<PathBuf>,
    /// Get Slurm's files from slurmctld
    #[arg(long, value_name = "HOST[:PORT],...")]
    conf_server: Option<String>,
    /// AuthInfo, for the request to --conf-server
    #[arg(long, value_name = "OPTIONS")]
    authinfo: Option<String>,
    /// Register as a dynamic node
    #[arg(short = 'Z', conflicts_with = "future")]
    dynamic: bool,
    /// Take the place of a FUTURE node, with this feature if one is given
    #[arg(short = 'F', value_name = "FEATURE", num_args = 0..=1, default_missing_value = "")]
    future: Option<String>,
    /// For -Z: keys of a NodeName line, as in "RealMemory=8000 Gres=gpu:2"
    #[arg(long, value_name = "KEYS")]
    conf: Option<String>,
    /// Tell slurmctld that the node has just booted
    #[arg(short = 'b')]
    booted: bool,
    /// Run hooks in the log file's directory, or else in SlurmdSpoolDir
    #[arg(short = 's')]
    enters_log_directory: bool,
    /// Log at level debug
    #[arg(short = 'v', action = ArgAction::Count)]
    verbosity: u8,
    /// Copy the log to this file, in place of SlurmdLogFile
    #[arg(short = 'L', value_name = "FILE")]
    log_file: Option<PathBuf>,
    /// SlurmdParameters of this node
    #[arg(long, value_name = "LIST")]
    parameters: Option<String>,
    /// The node's Extra field
    #[arg(long, value_name = "TEXT")]
    extra: Option<String>,
    /// The node's InstanceId
    #[arg(long, value_name = "TEXT")]
    instance_id: Option<String>,
    /// The node's InstanceType
    #[arg(long, value_name = "TEXT")]
    instance_type: Option<String>,
    /// Print the hardware as a NodeName line, and exit
    #[arg(short = 'C', group = "query")]
    prints_hardware: bool,
    /// Print the GRES that the node would register, and exit
    #[arg(short = 'G', group = "query")]
    prints_gres: bool,
    /// Print the newest release of Slurm that this speaks, and exit
    #[arg(short = 'V', long = "version", group = "query")]
    prints_version: bool,
}

/// What `jobfence slurmd` prints in place of running.
#[derive(Clone, Copy)]
pub enum SlurmdQuery {
    Hardware,
    Gres,
    Version,
}

impl SlurmdArgs {
    /// Reads the flags that a slurmd has been given.
    pub fn of_words(words: Vec<OsString>) -> anyhow::Result<Self> {
        #[derive(Parser)]
        #[command(no_binary_name = true)]
        struct Alone {
            #[command(flatten)]
            flags: SlurmdArgs,
        }
        let parsed = Alone::try_parse_from(words).map_err(|error| {
            let text = error.to_string();
            anyhow::anyhow!(
                "{}",
                text.lines().next().unwrap_or_default().trim_start_matches("error: ")
            )
        });
        Ok(parsed.context("`jobfence slurmd` would refuse slurmd's flags")?.flags)
    }

    pub fn query(&self) -> Option<SlurmdQuery> {
        let all = [
            (self.prints_hardware, SlurmdQuery::Hardware),
            (self.prints_gres, SlurmdQuery::Gres),
            (self.prints_version, SlurmdQuery::Version),
        ];
        all.into_iter().find_map(|(is_asked, query)| is_asked.then_some(query))
    }

    pub fn config_file(&self) -> Option<&std::path::Path> {
        self.config.as_deref()
    }

    pub fn apply_to(self, mut config: Config) -> anyhow::Result<Config> {
        ensure!(
            config.policy.script.is_none(),
            "policy.script: under Slurm, use slurmctld's job_submit.lua"
        );
        ensure!(
            self.conf.is_none() || self.dynamic,
            "--conf describes a dynamic node, so it needs -Z"
        );
        let absolute = |path: Option<PathBuf>| path.map(std::path::absolute).transpose();
        let future =
            self.future.map(|feature| Dynamic::Future(Some(feature).filter(|it| !it.is_empty())));
        config.controller = ControllerName::Slurm;
        config.node.name = self.node_name.or(config.node.name);
        config.slurm.conf = absolute(self.slurm_conf)?.or(config.slurm.conf);
        config.slurm.flags = SlurmdFlags {
            conf_server: self.conf_server,
            dynamic: future.or(self.dynamic.then_some(Dynamic::Normal)),
            node_keys: self.conf,
            reports_boot: self.booted,
            enters_log_directory: self.enters_log_directory || !self.foreground,
            detaches: !(self.foreground || self.systemd),
            is_verbose: self.verbosity > 0,
            log_file: absolute(self.log_file)?,
            auth_info: self.authinfo,
            parameters: self.parameters,
            unlisted: None,
            extra: self.extra,
            instance_id: self.instance_id,
            instance_type: self.instance_type,
        };
        Ok(config)
    }
}
