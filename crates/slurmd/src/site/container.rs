//! Reads the settings for per-job private directories, which `JobContainerType` or `NamespaceType` enables.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use serde::Deserialize;

use jobfence_node::{Gap, Severity};
use jobfence_slurm_proto::conf::{Document, Line};
use jobfence_slurm_proto::hostlist;
use jobfence_types::{Uid, config};

const DEFAULT_DIRECTORIES: &str = "/tmp,/dev/shm";
/// The keys of `job_container.conf` that name a script.
const SCRIPTS: [&str; 3] = ["InitScript", "CloneNSScript", "CloneNSEpilog"];

#[derive(Clone, Debug, PartialEq)]
pub struct Container {
    pub base_path: PathBuf,
    pub makes_base_path: bool,
    /// The private directories that are on disk. `/dev/shm` is omitted, since it is always private.
    pub directories: Vec<PathBuf>,
    pub isolates_pids: bool,
    /// The names of the unsupported settings.
    pub unsupported: Vec<String>,
}

/// Options from `job_container.conf` or `namespace.yaml`, for one node or for all.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Options {
    base_path: Option<String>,
    auto_base_path: Option<bool>,
    dirs: Option<String>,
    clone_ns_flags: Option<Vec<String>>,
    #[serde(flatten)]
    others: serde_json::Map<String, serde_json::Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NamespaceYaml {
    defaults: Options,
    node_confs: Vec<NodeOptions>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeOptions {
    nodes: Vec<String>,
    options: Options,
}

impl Options {
    fn of_line(line: &Line) -> Self {
        let scripts =
            SCRIPTS.into_iter().filter_map(|key| Some((key.into(), line.get(key)?.into())));
        Self {
            base_path: line.get("BasePath").map(str::to_owned),
            auto_base_path: line.get("AutoBasePath").map(|_| line.is_yes("AutoBasePath")),
            dirs: line.get("Dirs").map(str::to_owned),
            clone_ns_flags: None,
            others: scripts.collect(),
        }
    }

    fn over(self, defaults: Self) -> Self {
        Self {
            base_path: self.base_path.or(defaults.base_path),
            auto_base_path: self.auto_base_path.or(defaults.auto_base_path),
            dirs: self.dirs.or(defaults.dirs),
            clone_ns_flags: self.clone_ns_flags.or(defaults.clone_ns_flags),
            others: defaults.others.into_iter().chain(self.others).collect(),
        }
    }
}

impl Container {
    /// `None` if this node uses no job container. `conf` is the path of `slurm.conf`.
    pub fn read(
        conf: &Path,
        settings: &Line,
        (node, host): (&str, &str),
        slurm_user: Uid,
    ) -> anyhow::Result<Option<Self>> {
        let kind = settings.get("NamespaceType").or(settings.get("JobContainerType"));
        let plugin = kind.and_then(|kind| kind.rsplit('/').next()).map(str::to_lowercase);
        let (file, read): (_, fn(&Path, &str, Uid) -> _) = match plugin.as_deref() {
            None | Some("none") => return Ok(None),
            Some("tmpfs") => ("job_container.conf", read_job_container),
            Some("linux") => ("namespace.yaml", read_namespace_yaml),
            Some(other) => bail!("{}: there is no job container plugin {other:?}", conf.display()),
        };
        let path = conf.with_file_name(file);
        read(&path, node, slurm_user)
            .and_then(|options| Self::of(options, node, host))
            .with_context(|| path.display().to_string())
    }

    fn of(options: Options, node: &str, host: &str) -> anyhow::Result<Option<Self>> {
        let Some(base) = options.base_path.filter(|base| !base.eq_ignore_ascii_case("none")) else {
            return Ok(None);
        };
        let base_path = PathBuf::from(base.replacen("%n", node, 1).replacen("%h", host, 1));
        let listed = options.dirs.as_deref().unwrap_or(DEFAULT_DIRECTORIES).split(',');
        let directories: Vec<PathBuf> = (listed.map(str::trim).map(PathBuf::from))
            .filter(|path| !path.as_os_str().is_empty() && path != Path::new("/dev/shm"))
            .collect();
        for path in directories.iter().chain([&base_path]) {
            ensure!(path.is_absolute(), "{path:?} is not an absolute path");
        }
        let flags = options.clone_ns_flags.unwrap_or_default();
        let has_flag = |name: &str| flags.iter().any(|flag| flag.eq_ignore_ascii_case(name));
        // These keys can be ignored: host mounts always propagate to a job, and timeouts matter only with scripts.
        let is_moot =
            |key: &str| key.ends_with("_wait") || ["shared", "disable_bpf_token"].contains(&key);
        let others = options.others.into_iter().map(|(key, _)| key).filter(|key| !is_moot(key));
        Ok(Some(Self {
            base_path,
            makes_base_path: options.auto_base_path.unwrap_or(false),
            directories,
            isolates_pids: has_flag("CLONE_NEWPID"),
            unsupported: others
                .chain(has_flag("CLONE_NEWUSER").then(|| "CLONE_NEWUSER".into()))
                .collect(),
        }))
    }

    pub fn gaps(&self) -> impl Iterator<Item = Gap> {
        self.unsupported.iter().map(|setting| Gap {
            setting: setting.clone(),
            consequence: "jobs would start in a namespace that lacks what this sets up",
            severity: Severity::Drain,
        })
    }

    /// Adds these settings to `isolation`. An explicit `isolation.scratch = false` takes precedence.
    pub fn apply_to(&self, isolation: &mut config::Isolation) {
        isolation.pids |= self.isolates_pids;
        if isolation.has_scratch() && !self.directories.is_empty() {
            isolation.disk_directory.clone_from(&self.base_path);
            isolation.makes_disk_directory = self.makes_base_path;
            isolation.controllers_directories = Some(self.directories.clone());
        }
    }
}

fn read_job_container(path: &Path, node: &str, slurm_user: Uid) -> anyhow::Result<Options> {
    let document = Document::read(path)?;
    document.ensure_trusted(slurm_user)?;
    let mut options = Options::of_line(&document.settings(path));
    for line in &document.lines {
        if let Some(list) = line.get("NodeName")
            && hostlist::position(list, node).context(line.place.clone())?.is_some()
        {
            options = Options::of_line(line).over(options);
        }
    }
    Ok(options)
}

fn read_namespace_yaml(path: &Path, node: &str, slurm_user: Uid) -> anyhow::Result<Options> {
    let (bytes, source) = config::read_bytes(path)?;
    source.map_or(Ok(()), |source| config::ensure_was_trusted(path, &source, slurm_user))?;
    let NamespaceYaml { defaults: mut options, node_confs } = serde_saphyr::from_slice(&bytes)?;
    for conf in node_confs {
        if hostlist::position(&conf.nodes.join(","), node)?.is_some() {
            options = conf.options.over(options);
        }
    }
    Ok(options)
}

#[cfg(test)]
mod tests {
    use super::super::tests::site;
    use super::*;

    fn container(node: &str, setting: &str, file: (&str, &str)) -> Option<Container> {
        let main = format!("SlurmctldHost=a\nNodeName=n[1-3]\n{setting}");
        site(node, &[("slurm.conf", main.as_bytes()), (file.0, file.1.as_bytes())])
            .unwrap()
            .container
    }

    #[test]
    fn a_nodes_own_options_win_in_either_file() {
        let conf = "AutoBasePath=true\nBasePath=/a/%n\nNodeName=n2 Dirs=/dev/shm,/var/tmp InitScript=/x\n\
            NodeName=n3 BasePath=none";
        let yaml = "defaults:\n  auto_base_path: true\n  base_path: /a/%n\n  shared: true\nnode_confs:\n\
            - nodes: [n2]\n  options: {dirs: '/dev/shm,/var/tmp', init_script: /x}\n\
            - nodes: ['n[3-9]']\n  options: {base_path: none}";
        for (setting, file) in [
            ("JobContainerType=job_container/tmpfs", ("job_container.conf", conf)),
            ("NamespaceType=namespace/tmpfs", ("job_container.conf", conf)),
            ("NamespaceType=namespace/linux", ("namespace.yaml", yaml)),
        ] {
            let [first, second, third] = ["n1", "n2", "n3"].map(|it| container(it, setting, file));
            let expected = Container {
                base_path: "/a/n1".into(),
                makes_base_path: true,
                directories: vec!["/tmp".into()],
                isolates_pids: false,
                unsupported: Vec::new(),
            };
            assert_eq!((first, third), (Some(expected), None), "{setting}");
            let second = second.unwrap();
            assert_eq!(
                (second.directories, second.unsupported.len()),
                (vec!["/var/tmp".into()], 1)
            );
        }
        assert_eq!(container("n1", "", ("job_container.conf", conf)), None);
    }
}
