//! Keeps the node's ResourceSlices as its cards are: one pool for each card that is in service.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::Method;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::api::{Api, DRIVER, RESOURCES};
use crate::devices::{self, Layout};
use jobfence_node::{AssignableCard, Node};

/// The server drops fields whose feature gate is off, so an object is compared by the digest of what we sent.
const DIGEST: &str = "jobfence/digest";
const RETRY: Duration = Duration::from_secs(2);
/// Keeps a burst of changes to one pass.
const PAUSE: Duration = Duration::from_millis(200);
/// How often a card that is withheld is looked at again.
const RESCAN: Duration = Duration::from_secs(10);
/// How often fields that the server has dropped are sent again, since their gates may have been turned on.
const GATES_RETRY: Duration = Duration::from_secs(240);
/// Each field of a device, its gate, and what happens without it.
const GATES: [(&str, &str, &str); 2] = [
    ("allowMultipleAllocations", "DRAConsumableCapacity", "each claim takes a whole card"),
    (
        "consumesCounters",
        "DRAPartitionableDevices",
        "a pod may wait for a slice that overlaps another",
    ),
];

pub async fn keep_published(node: &Node, api: &Api) -> anyhow::Result<()> {
    let (mut last_error, mut gates_tried) = (String::new(), None::<Instant>);
    loop {
        let cards = in_service(node).await?;
        let follow = async {
            let tries_gates = gates_tried.is_none_or(|at| at.elapsed() >= GATES_RETRY);
            let version = publish(api, &cards, tries_gates).await?;
            if tries_gates {
                gates_tried = Some(Instant::now());
            }
            last_error.clear();
            let list = own_slices(api);
            tokio::select! {
                changed = api.watch(&list, &version) => changed,
                changed = await_change(node, &cards) => changed,
            }
        };
        if let Err(error) = follow.await.map_err(|error| format!("{error:#}")) {
            if last_error != error {
                tracing::warn!(
                    "cannot keep the ResourceSlices current, and will go on trying: {error}"
                );
            }
            last_error = error;
            tokio::time::sleep(RETRY).await;
        }
        tokio::time::sleep(PAUSE).await;
    }
}

async fn in_service(node: &Node) -> anyhow::Result<Vec<AssignableCard>> {
    let (mut cards, is_drained) =
        (node.assignable_cards().await?, node.obstacle().await?.is_some());
    cards.retain(|card| card.obstacle.is_none() && !is_drained);
    Ok(cards)
}

async fn await_change(node: &Node, published: &[AssignableCard]) -> anyhow::Result<()> {
    let (mut changes, mut rescan) = (node.changes(), tokio::time::interval(RESCAN));
    while in_service(node).await? == published {
        tokio::select! {
            changed = changes.changed() => changed?,
            _ = rescan.tick() => {
                let cards = node.assignable_cards().await?;
                if cards.is_empty() || cards.iter().any(|card| card.obstacle.is_some() && card.withdrawn.is_none()) {
                    node.gpus().await?;
                }
            }
        }
        tokio::time::sleep(PAUSE).await;
    }
    Ok(())
}

pub fn own_slices(api: &Api) -> String {
    format!(
        "{RESOURCES}/resourceslices?fieldSelector=spec.driver%3D{DRIVER},spec.nodeName%3D{}",
        api.node_name
    )
}

/// Returns the version of the list as it was before any change.
async fn publish(api: &Api, cards: &[AssignableCard], tries_gates: bool) -> anyhow::Result<String> {
    let (node, version): (Value, Value) =
        (api.get(&format!("/api/v1/nodes/{}", api.node_name)).await?, api.get("/version").await?);
    // Some providers write `34+`.
    let layout = match version["minor"].as_str().map(|minor| minor.trim_end_matches('+')) {
        Some("34") => Layout::BesideDevices,
        _ => Layout::InOwnSlice,
    };
    let list: Value = api.get(&own_slices(api)).await?;
    let items = list["items"].as_array().into_iter().flatten();
    let mut found =
        BTreeMap::from_iter(items.filter_map(|it| Some((it["metadata"]["name"].as_str()?, it))));
    let generation = found
        .values()
        .filter_map(|it| it["spec"]["pool"]["generation"].as_u64())
        .max()
        .unwrap_or(0)
        + 1;
    for card in cards {
        let (pool, contents) = (
            format!("{}.{}", api.node_name, devices::card_name(&card.gpu)),
            devices::contents(card, layout),
        );
        let digest = BASE64_STANDARD
            .encode(Sha256::digest(serde_json::to_vec(&(&contents, &node["metadata"]["uid"]))?));
        let names = Vec::from_iter(contents.iter().map(|(end, _)| format!("{DRIVER}.{pool}{end}")));
        let old = Vec::from_iter(names.iter().map(|name| found.remove(name.as_str())));
        let is_current = |it: &Option<&Value>| {
            it.zip(old[0]).is_some_and(|(it, first)| {
                it["metadata"]["annotations"][DIGEST] == digest
                    && it["spec"]["pool"] == first["spec"]["pool"]
            })
        };
        let lacks_fields =
            old[0].is_some_and(|old| dropped(&contents[0].1, &old["spec"]).next().is_some());
        if old.iter().all(is_current) && !(tries_gates && lacks_fields) {
            continue;
        }
        for ((name, (_, mut spec)), old) in names.iter().zip(contents).zip(&old) {
            (spec["driver"], spec["nodeName"]) = (DRIVER.into(), api.node_name.as_str().into());
            spec["pool"] =
                json!({"name": pool, "generation": generation, "resourceSliceCount": names.len()});
            let owner = json!({"apiVersion": "v1", "kind": "Node", "name": api.node_name, "uid": node["metadata"]["uid"], "controller": true});
            let mut metadata =
                json!({"name": name, "annotations": {DIGEST: digest}, "ownerReferences": [owner]});
            let (method, path) = match old {
                Some(old) => {
                    metadata["resourceVersion"] = old["metadata"]["resourceVersion"].clone();
                    (Method::PUT, format!("{RESOURCES}/resourceslices/{name}"))
                }
                None => (Method::POST, format!("{RESOURCES}/resourceslices")),
            };
            let sent = json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": metadata, "spec": spec});
            let stored: Value = api.send(method, &path, Some(&sent)).await?;
            for (_, gate, consequence) in dropped(&sent["spec"], &stored["spec"]) {
                tracing::warn!(pool, "the feature gate {gate} is off, so {consequence}");
            }
        }
        tracing::info!(pool, "published");
    }
    for name in found.keys() {
        api.send::<Value>(Method::DELETE, &format!("{RESOURCES}/resourceslices/{name}"), None)
            .await?;
        tracing::info!(name, "withdrew a ResourceSlice");
    }
    Ok(list["metadata"]["resourceVersion"].as_str().context("the list has no version")?.to_owned())
}

fn dropped<'a>(
    sent: &'a Value,
    stored: &'a Value,
) -> impl Iterator<Item = (&'a str, &'a str, &'a str)> {
    let has = |spec: &Value, field: &str| !spec["devices"][0][field].is_null();
    GATES.into_iter().filter(move |(field, ..)| has(sent, field) && !has(stored, field))
}
