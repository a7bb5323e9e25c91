//! Writes a claim's CDI file, which tells the container runtime its devices, variables, mounts and hook.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::Context;
use serde_json::{Value, json};

use jobfence_node::AssignedGpus;
use jobfence_runtime::fence::{MPS_MOUNT_POINT, device_nodes};
use jobfence_runtime::supervisor::container_variables;
use jobfence_types::{Allocation, Spot, config, document};

pub const HOOK_ROLE: &str = "cdi-hook";
/// The runtime kills the hook after this long.
pub const HOOK_SECONDS: u64 = 60;
pub const NO_LIBRARIES: &str = "NVIDIA's CDI file is missing, so containers get no libcuda";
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

/// `index` counts the claim's devices, of which a container may get only some.
pub fn device_id(uid: &str, index: usize) -> String {
    format!("{KIND}={uid}-{index}")
}

fn file_of(uid: &str) -> PathBuf {
    Path::new(OWN_DIRECTORY).join(format!("jobfence-{uid}.json"))
}

impl Writer {
    /// Returns the device nodes, as the hook gets them.
    pub fn write(
        &self,
        uid: &str,
        gpus: &AssignedGpus,
        got: &Allocation,
        mps_directory: &Path,
    ) -> anyhow::Result<String> {
        let (mut devices, mut listed) = (Vec::new(), Vec::new());
        for (index, (card, spot)) in in_order(gpus).into_iter().enumerate() {
            let cards = Vec::from_iter(got.gpus.iter().filter(|gpu| gpu.uuid == card).cloned());
            let slices = Vec::from_iter(
                got.slices.iter().filter(|slice| Some(&slice.spot) == spot).cloned(),
            );
            let nodes = device_nodes(&cards, &slices, &self.allowed_devices)?;
            listed.extend(nodes.iter().map(|path| path.display().to_string()));
            let nodes = Vec::from_iter(nodes.iter().map(|path| json!({"path": path})));
            devices.push(
                json!({"name": format!("{uid}-{index}"), "containerEdits": {"deviceNodes": nodes}}),
            );
        }
        let listed = listed.join(",");
        let hook = json!({
            "hookName": "createRuntime",
            "path": self.program,
            "args": ["jobfence", HOOK_ROLE, self.hook_socket, uid, listed],
            "timeout": HOOK_SECONDS,
        });
        let mount = json!({"hostPath": mps_directory, "containerPath": MPS_MOUNT_POINT, "options": ["bind", "nosuid", "nodev", "noexec"]});
        let variables = container_variables(got)
            .into_iter()
            .map(|(name, value)| format!("{name}={value}").into());
        // NVIDIA's file has no device for a slice that is made on demand, so we take only what all of its devices share.
        let nvidias = nvidias_file()?.map(|(_, file)| file).unwrap_or_else(|| {
            tracing::warn!(claim = uid, "{NO_LIBRARIES}");
            Value::Null
        });
        let mut edits = nvidias["containerEdits"].as_object().cloned().unwrap_or_default();
        for (key, own) in [
            ("hooks", vec![hook]),
            ("mounts", got.mps.then_some(mount).into_iter().collect()),
            ("env", variables.collect()),
        ] {
            let theirs = edits.get(key).and_then(Value::as_array).cloned().unwrap_or_default();
            edits.insert(key.to_owned(), [theirs, own].concat().into());
        }
        let version = nvidias["cdiVersion"].as_str().max(Some(OLDEST_VERSION));
        let file = json!({"cdiVersion": version, "kind": KIND, "devices": devices, "containerEdits": edits});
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

/// Each device's card, and its place if it is a slice.
fn in_order(gpus: &AssignedGpus) -> Vec<(&str, Option<&Spot>)> {
    match gpus {
        AssignedGpus::Whole(cards) => cards.iter().map(|card| (&**card, None)).collect(),
        AssignedGpus::Share(card, _) => vec![(card, None)],
        AssignedGpus::Slices(spots) => spots.iter().map(|spot| (&*spot.gpu, Some(spot))).collect(),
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
