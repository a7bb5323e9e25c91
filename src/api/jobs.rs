//! Submitting, reading and steering jobs.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Api;
use super::error::{ApiError, ErrorBody};
use super::extract::{Admin, Body, OwnJob, Params};
use super::limits::Peer;
use crate::job::{self, JobId, Report, Signal, Spec, Summary, TimeLimit, Uid};
use crate::node::Filter;

const JOBS_PER_PAGE: usize = 200;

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
    fn explained(&self, mut report: Report) -> Json<Report> {
        if report.verdict.state == job::State::Pending
            && !report.held
            && report.started_at.is_none()
            && let Some(reason) = self.controller.why_waiting(report.id)
        {
            report.verdict.reason = reason;
        }
        Json(report)
    }
}

/// Submit a job. It is on disk before the answer is sent.
#[utoipa::path(post, path = "/v1/jobs", request_body = Spec, responses(
    (status = 201, description = "The new job", body = Report),
    (status = 200, description = "The job that this key already made", body = Report),
    (status = "default", description = "Refused; nothing was started", body = ErrorBody),
))]
pub async fn submit(
    State(api): State<Api>,
    peer: Peer,
    spec: Body<Spec>,
) -> Result<(StatusCode, Json<Report>), ApiError> {
    let accepted = api.controller.submit(peer.caller, spec.value).await?;
    Ok((
        if accepted.is_new { StatusCode::CREATED } else { StatusCode::OK },
        api.explained(accepted.report),
    ))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ListParams {
    /// Include jobs that have ended.
    all: Option<bool>,
    /// Only this user's jobs.
    uid: Option<Uid>,
    /// The `next` of the previous page.
    after: Option<JobId>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct JobList {
    pub jobs: Vec<Summary>,
    /// Null on the last page.
    pub next: Option<JobId>,
}

/// List every user's jobs, oldest first, with only what any user may know.
#[utoipa::path(get, path = "/v1/jobs", params(ListParams), responses(
    (status = 200, description = "One page", body = JobList),
    (status = "default", description = "Refused", body = ErrorBody),
))]
pub async fn list(
    State(api): State<Api>,
    Params(params): Params<ListParams>,
) -> Result<Json<JobList>, ApiError> {
    let filter = Filter {
        ended_too: params.all == Some(true),
        uid: params.uid,
        after: params.after,
        limit: JOBS_PER_PAGE,
    };
    let jobs = api.node.list(filter).await?;
    Ok(Json(JobList { next: jobs.get(JOBS_PER_PAGE - 1).map(|job| job.id), jobs }))
}

job_route! {
    /// Read a job's report.
    get "/v1/jobs/{id}";
    pub async fn show(State(api): State<Api>, own: OwnJob) -> Answer {
        Ok(api.explained(api.node.report(own.job.id).await?))
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct JobChange {
    pub time: TimeLimit,
}

job_route! {
    /// Change a job's time limit. Only root may raise it.
    patch "/v1/jobs/{id}", JobChange;
    pub async fn change(State(api): State<Api>, own: OwnJob, change: Body<JobChange>) -> Answer {
        Ok(api.explained(api.node.set_time_limit(own.job.id, change.value.time, own.caller.is_admin()).await?))
    }
}

job_route! {
    /// Send SIGTERM to every process, and SIGKILL after the grace. A job that has ended stays as it is.
    post "/v1/jobs/{id}/cancel";
    pub async fn cancel(State(api): State<Api>, own: OwnJob) -> Answer {
        let by = if own.caller.is_root() { "root" } else { &own.job.user };
        Ok(Json(api.node.cancel(own.job.id, format!("the job was cancelled by {by}")).await?))
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SignalRequest {
    pub signal: Signal,
    /// Every process, and not only each step's main one.
    #[serde(default)]
    pub all: bool,
}

job_route! {
    /// Send a signal.
    post "/v1/jobs/{id}/signal", SignalRequest;
    pub async fn signal(State(api): State<Api>, own: OwnJob, request: Body<SignalRequest>) -> Answer {
        Ok(Json(api.node.signal(own.job.id, request.value.signal, request.value.all).await?))
    }
}

job_route! {
    /// Freeze a job and stop its clock. It keeps its cores and memory.
    post "/v1/jobs/{id}/suspend";
    pub async fn suspend(State(api): State<Api>, own: OwnJob) -> Answer {
        Ok(Json(api.node.suspend(own.job.id, own.caller.is_admin()).await?))
    }
}

job_route! {
    /// Let a suspended job run on.
    post "/v1/jobs/{id}/resume";
    pub async fn resume(State(api): State<Api>, own: OwnJob) -> Answer {
        Ok(Json(api.node.resume(own.job.id, own.caller.is_admin()).await?))
    }
}

job_route! {
    /// Let a held job wait its turn.
    post "/v1/jobs/{id}/release";
    pub async fn release(State(api): State<Api>, own: OwnJob) -> Answer {
        Ok(api.explained(api.node.release(own.job.id).await?))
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
pub async fn adopt(State(api): State<Api>, _: Admin, request: Body<AdoptRequest>) -> Answer {
    let AdoptRequest { uid, pid, job } = request.value;
    Ok(Json(api.node.adopt(uid, job, pid).await?))
}
