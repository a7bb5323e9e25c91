//! Routes for the node's status, GPUs, drains, reload and event stream.

use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::IntoResponse;
use axum::response::sse::{self, KeepAlive, Sse};
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Api;
use super::audit::asked;
use super::error::{ApiError, ErrorBody, ErrorCode};
use super::extract::{Admin, Body, Params};
use super::peer::Peer;
use jobfence_node::{Error, GpuList, GpuStatus, RunningJob, Snapshot, Status};
use jobfence_types::config::Changes;
use jobfence_types::{Cursor, Event, Invalid, JobId, JobRef, check_label};

type Answer = Result<Json<Status>, ApiError>;

/// Read the node's inventory and state.
#[utoipa::path(get, path = "/v1/node", responses(
    (status = 200, description = "The node", body = Status),
    (status = "default", description = "Refused", body = ErrorBody),
))]
pub async fn status(State(api): State<Api>) -> Answer {
    Ok(Json(api.node.status().await?))
}

/// List the GPUs, and who holds them.
#[utoipa::path(get, path = "/v1/gpus", responses(
    (status = 200, description = "The GPUs", body = GpuList),
    (status = "default", description = "Refused", body = ErrorBody),
))]
pub async fn gpus(State(api): State<Api>, peer: Peer) -> Result<Json<GpuList>, ApiError> {
    let mut list = api.node.gpus().await?;
    hide_unlistable_jobs(&mut list.gpus, &peer);
    Ok(Json(list))
}

fn hide_unlistable_jobs(gpus: &mut [GpuStatus], peer: &Peer) {
    for gpu in gpus {
        gpu.holders.retain(|holder| peer.may_list(holder.job.uid));
        for slice in &mut gpu.slices {
            slice.holder.take_if(|job| !peer.may_list(job.uid));
        }
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Overview {
    pub node: Status,
    pub jobs: Vec<RunningJob>,
    /// As last scanned.
    pub gpus: Vec<GpuStatus>,
}

/// Read what each running job and each GPU uses. It never waits for NVML.
#[utoipa::path(get, path = "/v1/overview", responses(
    (status = 200, description = "The node at this moment", body = Overview),
    (status = "default", description = "Refused", body = ErrorBody),
))]
pub async fn overview(State(api): State<Api>, peer: Peer) -> Result<Json<Overview>, ApiError> {
    let Snapshot { status, mut jobs, mut gpus, .. } = api.node.snapshot().await?;
    jobs.retain(|running| peer.may_list(running.job.uid));
    hide_unlistable_jobs(&mut gpus.gpus, &peer);
    Ok(Json(Overview { node: status, jobs, gpus: gpus.gpus }))
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RestoreRequest {
    /// A UUID, or a minor number.
    pub gpu: String,
}

/// Put a GPU that failed under a job back in service. Root only.
#[utoipa::path(post, path = "/v1/gpus/restore", request_body = RestoreRequest, responses(
    (status = 200, description = "The GPUs", body = GpuList),
    (status = "default", description = "Refused", body = ErrorBody),
))]
pub async fn restore_gpu(
    State(api): State<Api>,
    peer: Peer,
    _: Admin,
    request: Body<RestoreRequest>,
) -> Result<Json<GpuList>, ApiError> {
    asked!(peer, gpu = request.value.gpu, "asked to restore a GPU");
    api.node.restore_gpu(request.value.gpu).await?;
    Ok(Json(api.node.gpus().await?))
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct MigRequest {
    /// A UUID, or a minor number.
    pub gpu: String,
    pub enabled: bool,
}

/// Turn a GPU's MIG mode on or off. It must have no job. Root only.
#[utoipa::path(post, path = "/v1/gpus/mig", request_body = MigRequest, responses(
    (status = 200, description = "The GPUs", body = GpuList),
    (status = "default", description = "Refused", body = ErrorBody),
))]
pub async fn set_mig_mode(
    State(api): State<Api>,
    peer: Peer,
    _: Admin,
    request: Body<MigRequest>,
) -> Result<Json<GpuList>, ApiError> {
    asked!(peer, gpu = request.value.gpu, enabled = request.value.enabled, "asked to set MIG mode");
    api.node.set_mig_mode(request.value.gpu, request.value.enabled).await?;
    Ok(Json(api.node.gpus().await?))
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct DrainRequest {
    pub reason: String,
    /// Also end the running jobs, as NODE_FAIL.
    #[serde(default)]
    pub down: bool,
}

/// Start no more jobs. Running ones go on, and new ones wait. Root only.
#[utoipa::path(post, path = "/v1/node/drain", request_body = DrainRequest, responses(
    (status = 200, description = "The node", body = Status),
    (status = "default", description = "Refused", body = ErrorBody),
))]
pub async fn drain(
    State(api): State<Api>,
    peer: Peer,
    Admin(caller): Admin,
    request: Body<DrainRequest>,
) -> Answer {
    check_label("reason", &request.value.reason)?;
    asked!(peer, reason = request.value.reason, down = request.value.down, "asked to drain");
    Ok(Json(api.node.drain(caller.uid, request.value.reason, request.value.down).await?))
}

/// End every drain. Root only.
#[utoipa::path(post, path = "/v1/node/resume", responses(
    (status = 200, description = "The node", body = Status),
    (status = "default", description = "Refused", body = ErrorBody),
))]
pub async fn resume_node(State(api): State<Api>, peer: Peer, Admin(caller): Admin) -> Answer {
    asked!(peer, "asked to end the drain");
    Ok(Json(api.node.undrain(caller.uid).await?))
}

/// Read the configuration file again. Root only.
#[utoipa::path(post, path = "/v1/node/reload", responses(
    (status = 200, description = "The keys that have changed", body = Changes),
    (status = "default", description = "Refused; 409 if the file is bad, and the old one stays in force", body = ErrorBody),
))]
pub async fn reload(
    State(api): State<Api>,
    peer: Peer,
    _: Admin,
) -> Result<Json<Changes>, ApiError> {
    asked!(peer, "asked to reload");
    let reloaded = (api.reload)().await.map_err(Error::unavailable("reload"))?;
    reloaded.map(Json).map_err(|error| ApiError::new(ErrorCode::Conflict, format!("{error:#}")))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct EventParams {
    /// Resume after this cursor; `Last-Event-ID` overrides it. The default is now.
    after: Option<Cursor>,
    /// Only this job's events. An array's id gives those of all its tasks.
    job: Option<JobId>,
}

/// Follow events, as Server-Sent Events whose id is the cursor. Users get the node's and their own jobs'.
#[utoipa::path(get, path = "/v1/events", params(EventParams), responses(
    (status = 200, description = "An endless stream; each `data` line is one event", content_type = "text/event-stream", body = Event),
    (status = "default", description = "Refused; 410 if the cursor is no longer in the journal", body = ErrorBody),
))]
pub async fn events(
    State(api): State<Api>,
    peer: Peer,
    headers: HeaderMap,
    Params(params): Params<EventParams>,
) -> Result<impl IntoResponse, ApiError> {
    let resumed = headers.get("last-event-id").map(|id| {
        let cursor = id.to_str().ok().and_then(|id| id.parse().ok());
        cursor.ok_or_else(|| {
            Invalid::new("Last-Event-ID", format!("{id:?} is not a cursor; send an event's id"))
        })
    });
    let events = api.node.events(resumed.transpose()?.or(params.after)).await?;
    let wanted = move |event: &Event| match event.job() {
        Some(job) => {
            let is_meant = |id| JobRef::from(id).covers(job.id, job.queue.array);
            peer.acts_for(job.uid) && params.job.is_none_or(is_meant)
        }
        None => params.job.is_none(),
    };
    // Sent first, so that a client that disconnects before the first event has a cursor to resume from.
    let opening = sse::Event::default().id(events.cursor.to_string());
    // If the cursor is no longer in the journal the stream just ends; the client gets the error when it resumes.
    let rest = stream::unfold((events, wanted), async move |(mut events, wanted)| {
        loop {
            let event = events.next().await.ok()?;
            if wanted(&event) {
                return Some((
                    sse::Event::default().id(event.cursor.to_string()).json_data(&event),
                    (events, wanted),
                ));
            }
        }
    });
    Ok(Sse::new(stream::iter([Ok(opening)]).chain(rest)).keep_alive(KeepAlive::default()))
}
