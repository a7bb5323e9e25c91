//! Routes that list jobs, reports, and the queue's partitions and licences.

use axum::Json;
use axum::extract::State;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Api;
use super::error::{ApiError, ErrorBody, ErrorCode};
use super::extract::Params;
use super::peer::Peer;
use jobfence_node::{Filter, QueueStatus};
use jobfence_types::{Invalid, JobId, JobRef, Report, Summary, Uid};

const JOBS_PER_PAGE: usize = 200;

#[derive(Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ListQuery {
    /// Include jobs that have ended.
    pub all: Option<bool>,
    /// Of the ended jobs, only those that have ended since this time.
    #[param(value_type = Option<String>, format = DateTime)]
    pub since: Option<Timestamp>,
    /// Only this user's jobs.
    pub uid: Option<Uid>,
    /// Only these jobs, as in `12,13_4`. An array's id gives all of its tasks.
    pub ids: Option<String>,
    /// Only jobs with this name.
    pub name: Option<String>,
    /// The `next` of the previous page.
    pub after: Option<JobId>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct JobList {
    pub jobs: Vec<Summary>,
    /// Null on the last page. Over TLS, an earlier page may be short, or empty.
    pub next: Option<JobId>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct ReportList {
    pub jobs: Vec<Report>,
    /// Null on the last page. An earlier page may be short, or empty.
    pub next: Option<JobId>,
}

impl Api {
    async fn page(&self, query: ListQuery) -> Result<ReportList, ApiError> {
        let ids = query.ids.iter().flat_map(|ids| ids.split(',')).map(str::parse::<JobRef>);
        let jobs = ids
            .collect::<Result<_, _>>()
            .map_err(|error| Invalid::new("ids", error.to_string()))?;
        let ListQuery { all, since, uid, name, after, .. } = query;
        let ended_too = all == Some(true);
        let filter = Filter { ended_too, since, jobs, name, uid, after, limit: JOBS_PER_PAGE };
        let mut jobs = self.node.list(filter).await?;
        self.controller.explain(&mut jobs).await?;
        Ok(ReportList { next: jobs.get(JOBS_PER_PAGE - 1).map(|job| job.id), jobs })
    }
}

/// List every user's jobs, oldest first, with only what any user may know. A TLS client gets its own users' only.
#[utoipa::path(get, path = "/v1/jobs", params(ListQuery), responses(
    (status = 200, description = "One page", body = JobList),
    (status = "default", description = "Refused", body = ErrorBody),
))]
pub async fn list(
    State(api): State<Api>,
    peer: Peer,
    Params(query): Params<ListQuery>,
) -> Result<Json<JobList>, ApiError> {
    let ReportList { jobs, next } = api.page(query).await?;
    let listed = jobs.iter().filter(|job| peer.may_list(job.uid));
    let summary =
        |job: &Report| if peer.acts_for(job.uid) { job.summary() } else { job.public_summary() };
    Ok(Json(JobList { jobs: listed.map(summary).collect(), next }))
}

/// List the reports of the caller's jobs, oldest first. A running job's usage may be old.
#[utoipa::path(get, path = "/v1/reports", params(ListQuery), responses(
    (status = 200, description = "One page", body = ReportList),
    (status = "default", description = "Refused", body = ErrorBody),
))]
pub async fn reports(
    State(api): State<Api>,
    peer: Peer,
    Params(query): Params<ListQuery>,
) -> Result<Json<ReportList>, ApiError> {
    let mut page = api.page(query).await?;
    page.jobs.retain(|job| peer.acts_for(job.uid));
    Ok(Json(page))
}

/// Read the local queue's partitions and licences.
#[utoipa::path(get, path = "/v1/queue", responses(
    (status = 200, description = "The queue", body = QueueStatus),
    (status = "default", description = "Refused; 409 under Slurm", body = ErrorBody),
))]
pub async fn queue(State(api): State<Api>) -> Result<Json<QueueStatus>, ApiError> {
    let elsewhere = "this node's queue is Slurm's; use Slurm's own commands";
    api.controller
        .queue_status()
        .map(Json)
        .ok_or_else(|| ApiError::new(ErrorCode::Conflict, elsewhere))
}
