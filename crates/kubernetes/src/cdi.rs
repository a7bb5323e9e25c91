//! Writes a claim's CDI file, which tells the container runtime its devices, variables, mounts and hook.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::Context;
use serde_json::{Value, json};

use jobfence_runtime::fence::{MPS_MOUNT_POINT, device_nodes};
use jobfence_runtime::supervisor::container_variables;
use jobfence_types::{Allocation, config, document};

pub const HOOK_ROLE: &str = "cdi-hook";
/// The runtime kills the hook after this long.
pub const HOOK_SECONDS: u64 = 60;
/// A file in the later one wins.
const DIRECTORIES: [&str; 2] = ["/etc/cdi", OWN_DIRECTORY];
const OWN_DIRECTORY: &str = "/var/run/cdi";
const KIND: &str = "jobfence/gpu";
/// The first in which a device's name may start with a digit.
const OLDEST_VERSION: &str = "0.5.0";

pub struct Writer {
    pub program: PathBuf,
    pub hook_socket: PathBuf,
    pub allowed_devices: Vec<PathBuf>,
}

pub fn device_id(uid: &str) -> String {
    format!("{KIND}={uid}")
}

fn file_of(uid: &str) -> PathBuf {
    Path::new(OWN_DIRECTORY).join(format!("jobfence-{uid}.json"))
}

impl Writer {
    /// Returns the device nodes, as the hook gets them.
    pub fn write(
        &self,
        uid: &str,
        got: &Allocation,
        mps_directory: &Path,
    ) -> anyhow::Result<String> {
        let nodes = device_nodes(&got.gpus, &got.slices, &self.allowed_devices)?;
        let listed = Vec::from_iter(nodes.iter().map(|path| path.to_string_lossy())).join(",");
        let mount = json!({"hostPath": mps_directory, "containerPath": MPS_MOUNT_POINT, "options": ["bind", "nosuid", "nodev", "noexec"]});
        let edits = json!({
            "deviceNodes": Vec::from_iter(nodes.iter().map(|path| json!({"path": path}))),
            "env": Vec::from_iter(container_variables(got).iter().map(|(name, value)| format!("{name}={value}"))),
            "mounts": Vec::from_iter(got.mps.then_some(mount)),
            "hooks": [{
                "hookName": "createRuntime",
                "path": self.program,
                "args": ["jobfence", HOOK_ROLE, self.hook_socket, uid, listed],
                "timeout": HOOK_SECONDS,
            }],
        });
        let mut file = json!({"cdiVersion": OLDEST_VERSION, "kind": KIND, "devices": [{"name": uid, "containerEdits": edits}]});
        // It has no device for a slice that is made on demand, so we take only what all of its devices share.
        if let Some((_, nvidias)) = nvidias_file()? {
            file["containerEdits"] = nvidias["containerEdits"].clone();
            file["cdiVersion"] = nvidias["cdiVersion"].as_str().max(Some(OLDEST_VERSION)).into();
        }
        let write = || {
            fs::create_dir_all(OWN_DIRECTORY)?;
            let new = tempfile::NamedTempFile::new_in(OWN_DIRECTORY)?;
            fs::write(&new, file.to_string())?;
            anyhow::Ok(new.persist(file_of(uid))?)
        };
        write().with_context(|| format!("cannot write {}", file_of(uid).display()))?;
        Ok(listed)
    }
}

pub fn remove(uid: &str) -> anyhow::Result<()> {
    match fs::remove_file(file_of(uid)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {}", file_of(uid).display())),
    }
}

/// The file that `nvidia-ctk cdi generate` has written, which mounts the driver's libraries.
pub fn nvidias_file() -> anyhow::Result<Option<(PathBuf, Value)>> {
    const NVIDIA_KIND: &str = "nvidia.com/gpu";
    let entries =
        DIRECTORIES.iter().rev().filter_map(|directory| fs::read_dir(directory).ok()).flatten();
    for path in entries.flatten().map(|entry| entry.path()) {
        let is_spec = path.extension().is_some_and(|end| end == "yaml" || end == "json");
        // Another driver's file may be gone by now, or be anything.
        let text =
            is_spec.then(|| document::decode(&config::read_bytes(&path).ok()?.0).ok()).flatten();
        let Some(text) = text.filter(|text| text.contains(NVIDIA_KIND)) else { continue };
        let file: Value =
            serde_saphyr::from_str(&text).with_context(|| path.display().to_string())?;
        if file["kind"] == NVIDIA_KIND {
            return Ok(Some((path, file)));
        }
    }
    Ok(None)
}
