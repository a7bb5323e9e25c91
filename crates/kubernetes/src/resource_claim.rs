//! Reads what the scheduler has allocated to a ResourceClaim.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::api::{Api, DRIVER, RESOURCES, status_of};
use crate::devices::{self, MIN_AMOUNT};
use jobfence_node::{AssignableCard, AssignedGpus};
use jobfence_types::SHARE_OVERHEAD;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClaimName {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ResourceClaim {
    metadata: Metadata,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    uid: String,
    owner_references: Vec<Reference>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Reference {
    kind: String,
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    allocation: Allocation,
    reserved_for: Vec<Reference>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Allocation {
    devices: Devices,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Devices {
    results: Vec<Allocated>,
    /// The DeviceClass's, and then the claim's.
    config: Vec<Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Allocated {
    pub request: String,
    driver: String,
    pub pool: String,
    pub device: String,
    #[serde(rename = "shareID")]
    pub share_id: Option<String>,
    consumed_capacity: BTreeMap<String, String>,
    admin_access: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Parameters {
    mps: Option<bool>,
}

/// For a name or a uid that goes into a URL or a path.
pub fn check_name(name: &str) -> anyhow::Result<()> {
    let is_plain = name.bytes().all(|it| it.is_ascii_alphanumeric() || b"-.".contains(&it));
    ensure!(
        is_plain && name.starts_with(char::is_alphanumeric),
        "{name:?} is no name of an object"
    );
    Ok(())
}

impl ClaimName {
    pub fn check(&self) -> anyhow::Result<()> {
        [&self.namespace, &self.name, &self.uid].into_iter().try_for_each(|part| check_name(part))
    }

    /// `None` if it has been deleted, or has none of our devices.
    pub async fn fetch(&self, api: &Api) -> anyhow::Result<Option<ResourceClaim>> {
        let path =
            format!("{RESOURCES}/namespaces/{}/resourceclaims/{}", self.namespace, self.name);
        match api.get::<ResourceClaim>(&path).await {
            Err(error) if status_of(&error) == Some(hyper::StatusCode::NOT_FOUND) => Ok(None),
            found => {
                Ok(Some(found?)
                    .filter(|it| it.metadata.uid == self.uid && !it.devices().is_empty()))
            }
        }
    }
}

impl ResourceClaim {
    pub fn devices(&self) -> Vec<Allocated> {
        self.status
            .allocation
            .devices
            .results
            .iter()
            .filter(|it| it.driver == DRIVER)
            .cloned()
            .collect()
    }

    pub fn first_pod(&self) -> Option<&str> {
        self.status.reserved_for.first().map(|pod| &*pod.name)
    }

    /// An MPS daemon needs its clients' `/dev/shm`, so only a claim that was made for one pod has one.
    pub fn wants_mps(&self) -> anyhow::Result<bool> {
        let is_one_pods = self.metadata.owner_references.iter().any(|owner| owner.kind == "Pod");
        let ours = self
            .status
            .allocation
            .devices
            .config
            .iter()
            .map(|it| &it["opaque"])
            .filter(|it| it["driver"] == DRIVER);
        let mut wanted = None;
        for opaque in ours {
            wanted = Parameters::deserialize(&opaque["parameters"])
                .context("the claim's parameters")?
                .mps
                .or(wanted);
        }
        ensure!(
            is_one_pods || wanted != Some(true),
            "only a claim from a ResourceClaimTemplate can have MPS"
        );
        Ok(wanted.unwrap_or(is_one_pods))
    }

    pub fn gpus(&self, cards: &[AssignableCard]) -> anyhow::Result<AssignedGpus> {
        let (mut whole, mut shares, mut spots) = (Vec::new(), Vec::new(), Vec::new());
        for Allocated { device, consumed_capacity, admin_access, .. } in self.devices() {
            ensure!(!admin_access, "adminAccess is not supported");
            let mut slices = cards
                .iter()
                .flat_map(|card| card.slices.iter().flatten().map(move |slice| (card, slice)));
            if let Some((_, slice)) =
                slices.find(|(card, slice)| devices::slice_name(&card.gpu, slice) == device)
            {
                spots.push(slice.spot.clone());
                continue;
            }
            let card = cards
                .iter()
                .find(|card| card.slices.is_none() && devices::card_name(&card.gpu) == device);
            let gpu = &card.with_context(|| format!("this node no longer has {device}"))?.gpu;
            // What leaves no room for another share is the whole card.
            match consumed_capacity.get("memory").map(|text| bytes_of(text)).transpose()? {
                Some(amount) if amount.saturating_add(MIN_AMOUNT.0) <= devices::capacity(gpu).0 => {
                    shares.push(AssignedGpus::Share(
                        gpu.uuid.clone(),
                        amount.saturating_sub(SHARE_OVERHEAD.0) >> 20,
                    ))
                }
                _ => whole.push(gpu.uuid.clone()),
            }
        }
        Ok(match (&whole[..], &shares[..], &spots[..]) {
            (_, [], []) => AssignedGpus::Whole(whole),
            ([], [share], []) => share.clone(),
            ([], [], _) => AssignedGpus::Slices(spots),
            _ => bail!("a claim may have one share, or whole cards, or slices"),
        })
    }
}

/// Reads a quantity as the API server writes it, which is never with a point.
fn bytes_of(quantity: &str) -> anyhow::Result<u64> {
    let (digits, unit) = quantity.split_at(quantity.bytes().take_while(u8::is_ascii_digit).count());
    let power = |units: [&str; 5]| {
        units.iter().zip(0..).find(|(it, _)| **it == unit).map(|(_, power)| power)
    };
    let factor = (power(["", "Ki", "Mi", "Gi", "Ti"]).map(|power| 1024u64.pow(power)))
        .or(power(["", "k", "M", "G", "T"]).map(|power| 1000u64.pow(power)))
        .or_else(|| 10u64.checked_pow(unit.strip_prefix('e')?.parse().ok()?));
    let bytes = factor.and_then(|factor| digits.parse::<u64>().ok()?.checked_mul(factor));
    bytes.with_context(|| format!("{quantity:?} is no amount of memory"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::devices::tests::card;

    fn gpus(devices: &[(&str, &str)]) -> Result<AssignedGpus, String> {
        let result = |(device, amount): &(&str, &str)| {
            let consumed = if amount.is_empty() { json!({}) } else { json!({"memory": amount}) };
            json!({"driver": DRIVER, "device": device, "consumedCapacity": consumed})
        };
        let results = Vec::from_iter(
            devices.iter().map(result).chain([json!({"driver": "nic", "device": "eth0"})]),
        );
        let claim = ResourceClaim::deserialize(
            json!({"status": {"allocation": {"devices": {"results": results}}}}),
        )
        .unwrap();
        claim
            .gpus(&[card(0, None), card(1, None), card(2, Some(&[(3, 1)]))])
            .map_err(|error| error.to_string())
    }

    #[test]
    fn an_amount_is_a_share_unless_it_fills_the_card() {
        for amount in ["512Mi", "524288Ki", "536870912", "537M", "537e6"] {
            assert_eq!(
                gpus(&[("gpu-1", amount)]),
                Ok(AssignedGpus::Share("GPU-1".into(), 384)),
                "{amount}"
            );
        }
        let both = AssignedGpus::Whole(vec!["GPU-0".into(), "GPU-1".into()]);
        assert_eq!(gpus(&[("gpu-0", ""), ("gpu-1", "900Mi")]), Ok(both));
        assert!(
            matches!(gpus(&[("gpu-2-1g-6gb-at-3", "")]), Ok(AssignedGpus::Slices(spots)) if spots[0].start == 3)
        );
        assert!(gpus(&[("gpu-0", "300Mi"), ("gpu-1", "300Mi")]).unwrap_err().contains("one share"));
        assert!(gpus(&[("gpu-2", "")]).unwrap_err().contains("no longer has gpu-2"));
        assert!(gpus(&[("gpu-0", "5m")]).is_err());
    }
}
