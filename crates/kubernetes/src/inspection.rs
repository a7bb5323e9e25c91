//! The checks of `doctor`.

use serde_json::Value;

use crate::api::Api;
use crate::{cdi, publisher};
use jobfence_node::{Probe, Severity};
use jobfence_types::config::Config;

pub fn inspect(config: &Config) -> Vec<Probe> {
    let generate = "run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`";
    let libraries = match cdi::nvidias_file() {
        Ok(Some((path, _))) => {
            Ok(format!("containers get the driver's libraries that {} lists", path.display()))
        }
        Ok(None) => Err((cdi::NO_LIBRARIES.to_owned(), Severity::Warning, generate)),
        Err(error) => Err((format!("{error:#}"), Severity::Fatal, generate)),
    };
    let directory = &config.kubernetes.kubelet_dir;
    let kubelet = match directory.join("pods").is_dir() {
        true => Ok(format!("its directory is {}", directory.display())),
        false => Err((
            format!("{} has no pods", directory.display()),
            Severity::Fatal,
            "set kubernetes.kubelet_dir to kubelet's --root-dir",
        )),
    };
    let fix =
        "the driver needs Kubernetes 1.34, node.name as kubelet has it, and the chart's RBAC rules";
    let server = ask_server(config).map_err(|error| (format!("{error:#}"), Severity::Fatal, fix));
    let probe = |(check, found)| match found {
        Ok(detail) => Probe { check, detail, problem: None },
        Err((detail, severity, fix)) => {
            Probe { check, detail, problem: Some((severity, str::to_owned(fix))) }
        }
    };
    [("Kubernetes", server), ("kubelet", kubelet), ("CDI", libraries)].map(probe).into()
}

fn ask_server(config: &Config) -> anyhow::Result<String> {
    let api = Api::new(config)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let node: Value = api.get(&format!("/api/v1/nodes/{}", api.node_name)).await?;
        let slices: Value = api.get(&publisher::own_slices(&api)).await?;
        let version = node["status"]["nodeInfo"]["kubeletVersion"].as_str().unwrap_or_default();
        let count = slices["items"].as_array().map_or(0, Vec::len);
        Ok(format!(
            "the node {} has kubelet {version}, and {count} ResourceSlices of ours",
            api.node_name
        ))
    })
}
