//! The `[metrics]` table: the Prometheus listener, and compatibility with other exporters.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use serde::Deserialize;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Metrics {
    pub listen: Listen,
    pub cgroup_exporter_names: bool,
    pub dcgm_mapping_dir: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Listen(pub Option<SocketAddr>);

impl Default for Listen {
    fn default() -> Self {
        Self(Some((Ipv4Addr::LOCALHOST, 9759).into()))
    }
}

impl TryFrom<String> for Listen {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let address = text.trim().replace("localhost:", "127.0.0.1:");
        let address = (!address.eq_ignore_ascii_case("off")).then(|| address.parse()).transpose();
        address.map(Self).map_err(|_| {
            format!("{text:?} is no address; write \"127.0.0.1:9759\", \"[::]:9759\" or \"off\"")
        })
    }
}
