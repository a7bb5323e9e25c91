//! Routes that submit, read and control jobs.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Api;
use super::audit::asked;
use super::bulk::{Action, RequeueRequest};
use super::error::{ApiError, ErrorBody, ErrorCode};
use super::extract::{Admin, Body, Key, OwnJob, Params};
use super::peer::Peer;
use jobfence_types::{
    JobChange, JobId, Report, Signal, Spec, StepId, StepReport, Steps, Submitted, Uid,
};

type Answer = Result<Json<Report>, ApiError>;

/// Declares a route that acts on one job and answers with its report.
macro_rules! job_route {
    ($(#[$doc:meta])* $method:ident $path:literal $(, $body:ty)?; $($item:tt)*) => {
        $(#[$doc])*
        #[utoipa::path($method, path = $path, $(request_body = $body,)? params(("id" = JobId, Path)), responses(
            (status = 200, description = "The job as it is now", body = Report),
            (status = "default", description = "Refused", body = ErrorBody),
        ))]
        $($item)*
    };
}

impl Api {
    async fn explained(&self, mut report: Report) -> Answer {
        self.controller.explain(std::slice::from_mut(&mut report)).await?;
        Ok(Json(report))
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct SubmitParams {
    /// Only check the job, and answer 200 with the report that it would get.
    dry_run: Option<bool>,
}

/// Submit a job. It is on disk before the answer is sent.
#[utoipa::path(post, path = "/v1/jobs", request_body = Spec, params(SubmitParams), responses(
    (status = 201, description = "The new job", body = Report),
    (status = 200, description = "The job that this key already made", body = Report),
    (status = "default", description = "Refused; nothing was started", body = ErrorBody),
))]
pub async fn submit(
    State(api): State<Api>,
    peer: Peer,
    Params(params): Params<SubmitParams>,
    spec: Body<Spec>,
) -> Result<(StatusCode, Json<Report>), ApiError> {
    let is_dry_run = params.dry_run == Some(true);
    let caller = peer.caller_for(&spec.value)?;
    let accepted = api.controller.submit(caller, spec.value, is_dry_run).await?;
    let job = &accepted.report;
    if accepted.is_new && peer.uid() != Some(job.uid.0) {
        asked!(peer, on job, "submitted for its user");
    }
    Ok((
        if accepted.is_new { StatusCode::CREATED } else { StatusCode::OK },
        api.explained(accepted.report).await?,
    ))
}

job_route! {
    /// Read a job's report.
    get "/v1/jobs/{id}";
    pub async fn show(State(api): State<Api>, own: OwnJob) -> Answer {
        api.explained(api.node.report(own.job.id).await?).await
    }
}

/// Read what a job runs: its command or script, and the line that submitted it.
#[utoipa::path(get, path = "/v1/jobs/{id}/submission", params(("id" = JobId, Path)), responses(
    (status = 200, description = "All but its environment", body = Submitted),
    (status = "default", description = "Refused; 404 if it is not kept", body = ErrorBody),
))]
pub async fn submission(State(api): State<Api>, own: OwnJob) -> Result<Json<Submitted>, ApiError> {
    let missing = || {
        ApiError::new(
            ErrorCode::NotFound,
            format!("the node does not keep what job {} ran", own.job.id),
        )
    };
    api.node.submitted(own.job.id).await?.map(Json).ok_or_else(missing)
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct StepParams {
    /// Any running step but the job's own command, whose usage is the job's.
    step: StepId,
}

/// Read what a running step has used so far.
#[utoipa::path(get, path = "/v1/jobs/{id}/usage", params(("id" = JobId, Path), StepParams), responses(
    (status = 200, description = "The step, with `tasks`", body = StepReport),
    (status = "default", description = "Refused; 409 if it has ended", body = ErrorBody),
))]
pub async fn step_usage(
    State(api): State<Api>,
    own: OwnJob,
    Params(StepParams { step }): Params<StepParams>,
) -> Result<Json<StepReport>, ApiError> {
    let ended = || ApiError::new(ErrorCode::Conflict, format!("step {step} has ended"));
    api.node.measure(own.job.id, step).await?.step(step).cloned().map(Json).ok_or_else(ended)
}

job_route! {
    /// Change a job. Only root may raise its time limit or its priority. Takes `Idempotency-Key`.
    patch "/v1/jobs/{id}", JobChange;
    pub async fn change(State(api): State<Api>, own: OwnJob, Key(key): Key, change: Body<JobChange>) -> Answer {
        api.explained(api.act_on_one(&own, Action::Change(change.value.into()), key).await?).await
    }
}

job_route! {
    /// Send SIGTERM to every process, and SIGKILL after the grace. A job that has ended stays as it is.
    post "/v1/jobs/{id}/cancel";
    pub async fn cancel(State(api): State<Api>, own: OwnJob) -> Answer {
        asked!(own.peer, on own.job, "asked to cancel");
        let reason = format!("the job was cancelled by {}", own.sender);
        Ok(Json(api.node.cancel(own.job.id, reason, own.caller.uid).await?))
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CancelRequest {
    pub ids: Vec<JobId>,
}

/// Cancel many jobs at once, so that none starts in the place of another. If one is refused, none is cancelled.
#[utoipa::path(post, path = "/v1/cancel", request_body = CancelRequest, responses(
    (status = 204, description = "Each has ended, or is ending"),
    (status = "default", description = "Refused", body = ErrorBody),
))]
pub async fn cancel_all(
    State(api): State<Api>,
    peer: Peer,
    request: Body<CancelRequest>,
) -> Result<StatusCode, ApiError> {
    // A remote client cancels each job as its owner, so it needs a batch per owner. A local caller has one batch.
    let mut batches = BTreeMap::<_, Vec<JobId>>::new();
    for id in &request.value.ids {
        let own = OwnJob::find(&api, &peer, *id).await?;
        asked!(own.peer, on own.job, "asked to cancel");
        batches.entry((own.caller.uid, own.sender)).or_default().push(*id);
    }
    let cancels = batches.into_iter().map(|((by, sender), ids)| {
        api.node.cancel_all(ids, format!("the job was cancelled by {sender}"), by)
    });
    join_all(cancels).await.into_iter().collect::<Result<(), _>>()?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SignalRequest {
    pub signal: Signal,
    /// Every process, and not only each step's main one.
    #[serde(default)]
    pub all: bool,
    /// Defaults to every step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub steps: Option<Steps>,
}

job_route! {
    /// Send a signal. A repeat with the same `Idempotency-Key` header sends none.
    post "/v1/jobs/{id}/signal", SignalRequest;
    pub async fn signal(State(api): State<Api>, own: OwnJob, Key(key): Key, request: Body<SignalRequest>) -> Answer {
        let SignalRequest { signal, all, steps } = request.value;
        asked!(own.peer, on own.job, %signal, all, "asked to signal");
        let sent = api.node.signal(own.job.id, signal, all, steps);
        Ok(Json(api.node.once(&own.job, key, sent).await?))
    }
}

job_route! {
    /// Freeze a job and stop its clock. It keeps its cores and memory.
    post "/v1/jobs/{id}/suspend";
    pub async fn suspend(State(api): State<Api>, own: OwnJob) -> Answer {
        asked!(own.peer, on own.job, "asked to suspend");
        Ok(Json(api.node.suspend(own.job.id, own.caller.is_admin()).await?))
    }
}

job_route! {
    /// Let a suspended job run on.
    post "/v1/jobs/{id}/resume";
    pub async fn resume(State(api): State<Api>, own: OwnJob) -> Answer {
        asked!(own.peer, on own.job, "asked to resume");
        Ok(Json(api.node.resume(own.job.id, own.caller.is_admin()).await?))
    }
}

job_route! {
    /// Keep a job from starting. If root holds another user's job, only root can release it.
    post "/v1/jobs/{id}/hold";
    pub async fn hold(State(api): State<Api>, own: OwnJob) -> Answer {
        api.explained(api.act_on_one(&own, Action::Hold, None).await?).await
    }
}

job_route! {
    /// Let a held job wait its turn. Takes `Idempotency-Key`.
    post "/v1/jobs/{id}/release";
    pub async fn release(State(api): State<Api>, own: OwnJob, Key(key): Key) -> Answer {
        api.explained(api.act_on_one(&own, Action::Release, key).await?).await
    }
}

job_route! {
    /// Queue a job again under the same id. One that runs is first ended, as by a cancel. Takes `Idempotency-Key`.
    post "/v1/jobs/{id}/requeue", RequeueRequest;
    pub async fn requeue(State(api): State<Api>, own: OwnJob, Key(key): Key, request: Body<RequeueRequest>) -> Answer {
        Ok(Json(api.act_on_one(&own, Action::Requeue(request.value), key).await?))
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct AdoptRequest {
    pub uid: Uid,
    pub pid: i32,
    /// Defaults to the user's newest running job.
    pub job: Option<JobId>,
}

/// Move a process, such as a login's, into a user's running job. Root only.
#[utoipa::path(post, path = "/v1/adopt", request_body = AdoptRequest, responses(
    (status = 200, description = "The job that it is now in", body = Report),
    (status = "default", description = "Refused; 403 if the user has no job", body = ErrorBody),
))]
pub async fn adopt(
    State(api): State<Api>,
    peer: Peer,
    _: Admin,
    request: Body<AdoptRequest>,
) -> Answer {
    let AdoptRequest { uid, pid, job } = request.value;
    asked!(peer, job = job.map(|id| id.0), %uid, pid, "asked to adopt a login");
    Ok(Json(api.node.adopt(uid, job, pid).await?))
}
