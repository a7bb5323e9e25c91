//! Routes for job results, which outlive pruned reports, and for earlier attempts of requeued jobs.

use axum::Json;
use axum::extract::State;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Api;
use super::error::{ApiError, ErrorBody};
use super::extract::Params;
use super::peer::Peer;
use jobfence_node::AttemptFilter;
use jobfence_types::{JobId, JobRef, JobResult, Report, Uid};

const RESULTS_PER_PAGE: usize = 500;
const ATTEMPTS_PER_PAGE: usize = 200;

#[derive(Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ResultQuery {
    /// As in `12` or `12_3`. An array's id gives all of its tasks.
    #[param(value_type = String)]
    pub job: JobRef,
    /// The `next` of the previous page.
    pub after: Option<JobId>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct ResultList {
    pub results: Vec<JobResult>,
    /// Null on the last page.
    pub next: Option<JobId>,
}

/// Read the state of one of the caller's jobs, or of each task of an array. Pruning does not change it.
#[utoipa::path(get, path = "/v1/results", params(ResultQuery), responses(
    (status = 200, description = "One page; empty if the caller has no such job", body = ResultList),
    (status = "default", description = "Refused", body = ErrorBody),
))]
pub async fn results(
    State(api): State<Api>,
    peer: Peer,
    Params(ResultQuery { job, after }): Params<ResultQuery>,
) -> Result<Json<ResultList>, ApiError> {
    let mut results = api.node.results(job, after, RESULTS_PER_PAGE).await?;
    results.retain(|result| peer.acts_for(result.uid));
    let next = results.get(RESULTS_PER_PAGE - 1).map(|result| result.id);
    Ok(Json(ResultList { results, next }))
}

#[derive(Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct AttemptQuery {
    /// Only attempts that have ended since this time.
    #[param(value_type = Option<String>, format = DateTime)]
    pub since: Option<Timestamp>,
    /// Only this user's attempts.
    pub uid: Option<Uid>,
    /// Only this job's, or those of this array's tasks.
    pub job: Option<JobId>,
    /// The `next` of the previous page.
    pub after: Option<u64>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct AttemptList {
    pub attempts: Vec<Report>,
    /// Null on the last page. An earlier page may be short, or empty.
    pub next: Option<u64>,
}

/// List the last report of each attempt after which one of the caller's jobs was queued again.
#[utoipa::path(get, path = "/v1/attempts", params(AttemptQuery), responses(
    (status = 200, description = "One page", body = AttemptList),
    (status = "default", description = "Refused", body = ErrorBody),
))]
pub async fn attempts(
    State(api): State<Api>,
    peer: Peer,
    Params(AttemptQuery { since, uid, job, after }): Params<AttemptQuery>,
) -> Result<Json<AttemptList>, ApiError> {
    let filter =
        AttemptFilter { since, uid, job, after: after.unwrap_or(0), limit: ATTEMPTS_PER_PAGE };
    let page = api.node.attempts(filter).await?;
    let next = page.get(ATTEMPTS_PER_PAGE - 1).map(|(serial, _)| *serial);
    let own = page.into_iter().map(|(_, report)| report).filter(|report| peer.acts_for(report.uid));
    Ok(Json(AttemptList { attempts: own.collect(), next }))
}
