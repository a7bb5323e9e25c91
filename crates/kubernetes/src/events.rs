//! Tells a claim's pods, in events, why its job has ended or its card is withdrawn.

use std::collections::BTreeSet;

use hyper::{Method, StatusCode};
use serde_json::{Value, json};

use crate::api::{Api, DRIVER, status_of};
use crate::records::Record;
use jobfence_types::{Cause, Report, State};

/// Does nothing for a job that was released.
pub async fn report_ending(api: &Api, record: &Record, job: &Report) -> anyhow::Result<()> {
    let reason = match job.verdict.cause {
        _ if job.verdict.state == State::Completed => return Ok(()),
        Some(Cause::GpuMemoryLimit) => "GpuOutOfMemory",
        Some(Cause::GpuFault) => "GpuFault",
        Some(Cause::Cancel) => "Cancelled",
        _ => "NodeFault",
    };
    post(api, record, job, reason, &format!("{}: {}", job.verdict.state, job.verdict.reason)).await
}

/// Posts to each pod that has a container in the job. It may be repeated. An error means that it should be.
pub async fn post(
    api: &Api,
    record: &Record,
    job: &Report,
    reason: &str,
    message: &str,
) -> anyhow::Result<()> {
    let (namespace, now) = (&record.claim.namespace, format!("{:.0}", jiff::Timestamp::now()));
    for (pod, uid) in pods_of(job).into_iter().filter_map(|pod| record.pods.get_key_value(pod)) {
        let event = json!({
            "metadata": {"name": format!("{DRIVER}.{uid}.{}.{}", job.id, reason.to_lowercase())},
            "involvedObject": {"apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": pod, "uid": uid},
            "source": {"component": DRIVER, "host": api.node_name},
            "type": "Warning",
            "reason": reason,
            "message": message,
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        });
        let path = format!("/api/v1/namespaces/{namespace}/events");
        let Err(error) = api.send::<Value>(Method::POST, &path, Some(&event)).await else {
            continue;
        };
        match status_of(&error) {
            Some(StatusCode::CONFLICT) => {}
            // As when the namespace is being deleted.
            Some(
                StatusCode::FORBIDDEN | StatusCode::NOT_FOUND | StatusCode::UNPROCESSABLE_ENTITY,
            ) => {
                tracing::warn!(job = %job.id, pod, "an event is lost: {error}")
            }
            _ => return Err(error),
        }
    }
    Ok(())
}

pub fn pods_of(job: &Report) -> BTreeSet<&str> {
    job.borrowed_cgroups.iter().filter_map(|it| Some(it.name.split_once('/')?.0)).collect()
}
