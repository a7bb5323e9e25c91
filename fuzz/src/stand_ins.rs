//! Fixed answers in place of the daemon, the host and the terminal.

use std::collections::BTreeMap;

use jobfence_types::{CpuSet, Rlimit};

pub struct Core {
    pub cpus: CpuSet,
    pub numa_node: u32,
}

pub fn cores_of(cpus: &CpuSet) -> anyhow::Result<Vec<Core>> {
    Ok(cpus
        .iter()
        .map(|cpu| Core { cpus: [cpu].into_iter().collect(), numa_node: (cpu / 4).into() })
        .collect())
}

pub fn share_memory(_: nix::unistd::Pid, _: nix::unistd::Pid) -> bool {
    false
}

pub fn node_name() -> String {
    "n1".to_owned()
}

pub fn own_soft_limits() -> std::io::Result<BTreeMap<Rlimit, Option<u64>>> {
    Ok([(Rlimit::Core, Some(0)), (Rlimit::Stack, None)].into())
}

pub mod node {
    pub struct Status {
        pub name: String,
    }
}

pub mod tool {
    pub const CLUSTER_NAME: &str = "jobfence";

    pub struct Tool;

    impl Tool {
        pub fn warn(&self, _: String) {}
    }

    pub fn variable_value(_: &str) -> Option<std::ffi::OsString> {
        None
    }
}

pub mod cli {
    pub fn say(_: impl std::fmt::Display) {}

    pub mod render {
        pub fn table(_: impl IntoIterator<Item = [String; 2]>) -> String {
            String::new()
        }
    }

    pub mod submitted {
        use jobfence_types::OsText;

        pub fn own_command_line() -> Vec<OsText> {
            Vec::new()
        }

        pub fn shell_line(_: &[OsText]) -> String {
            String::new()
        }
    }

    pub mod container_options {
        use std::path::PathBuf;

        use crate::launch::Environment;
        use jobfence_types::ContainerOptions;

        pub struct ContainerArgs {
            pub container_image: Option<PathBuf>,
            pub container_mounts: Vec<String>,
            pub container_workdir: Option<PathBuf>,
            pub container_env: Vec<String>,
        }

        impl ContainerArgs {
            pub fn apply(
                self,
                base: Option<ContainerOptions>,
                _: &mut Environment,
            ) -> anyhow::Result<Option<ContainerOptions>> {
                Ok(base)
            }
        }
    }

    pub mod options {
        use std::path::Path;

        use jobfence_types::{OsText, Umask};

        pub fn absolute(path: &Path) -> anyhow::Result<OsText> {
            Ok(Path::new("/home").join(path).into())
        }

        pub fn own_umask() -> Umask {
            Umask(0o22)
        }

        pub fn own_variables() -> crate::launch::Environment {
            ["A", "SLURM_CONF", "SLURM_JOB_ID"].map(|name| (name.to_owned(), "1".into())).into()
        }
    }

    pub mod client {
        use std::collections::BTreeMap;

        use crate::Status;

        pub struct Client;

        pub struct Queue {
            pub partitions: BTreeMap<String, ()>,
        }

        impl Client {
            pub fn status(&self) -> anyhow::Result<Status> {
                Ok(Status { name: crate::hooks::node_name() })
            }

            pub fn queue(&self) -> anyhow::Result<Queue> {
                Ok(Queue { partitions: [("main".to_owned(), ())].into() })
            }
        }
    }
}
