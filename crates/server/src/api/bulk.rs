//! Holds, releases, changes or requeues many jobs in one request. The routes for one job share this code.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::State;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Api;
use super::audit::asked;
use super::error::{ApiError, ErrorBody, ErrorCode};
use super::extract::{Body, Key, OwnJob};
use super::peer::Peer;
use jobfence_node::{self as node, Error, Outcomes};
use jobfence_types::{Bytes, JobChange, JobId, Report, RequestKey, RequeueMode, TimeLimit};

/// The jobs of one commit. Other users' requests get their turn in between.
const JOBS_PER_COMMIT: usize = 500;
pub const MAX_BULK_JOBS: usize = 20_000;

#[derive(Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RequeueRequest {
    #[serde(rename = "comeback")]
    pub requeue_mode: RequeueMode,
    /// These two replace those of a job that has ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mem: Option<Bytes>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time: Option<TimeLimit>,
}

/// Each does what the route of that name does to one job.
#[derive(Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Action {
    Hold,
    Release,
    Change(Box<JobChange>),
    Requeue(RequeueRequest),
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BulkRequest {
    /// Jobs of one user, at most 20,000.
    pub ids: Vec<JobId>,
    pub action: Action,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct BulkAnswer {
    /// The jobs that are as they were. The action was done to all others.
    pub refused: Vec<Refused>,
    /// The notes that the action gave any job, each once.
    pub notes: Vec<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Refused {
    pub id: JobId,
    pub error: ApiError,
}

/// Act on many jobs, such as an array's tasks. One that is refused does not stop the others. Takes `Idempotency-Key`.
#[utoipa::path(post, path = "/v1/bulk", request_body = BulkRequest, responses(
    (status = 200, description = "What was not done", body = BulkAnswer),
    (status = "default", description = "Refused", body = ErrorBody),
))]
pub async fn bulk(
    State(api): State<Api>,
    peer: Peer,
    Key(key): Key,
    request: Body<BulkRequest>,
) -> Result<Json<BulkAnswer>, ApiError> {
    let (BulkRequest { mut ids, action }, mut answer) = (request.value, BulkAnswer::default());
    ids.sort_unstable();
    ids.dedup();
    if ids.len() > MAX_BULK_JOBS {
        return Err(ApiError::new(
            ErrorCode::TooLarge,
            format!("name at most {MAX_BULK_JOBS} jobs in one request"),
        ));
    }
    let mut owner = None;
    for ids in ids.chunks(JOBS_PER_COMMIT) {
        // No error ends the request, since earlier jobs have been changed.
        let (mut jobs, mut found) = (Vec::new(), Outcomes::default());
        found.add(ids, api.node.last_known_all(ids.to_vec()).await);
        for (id, job) in found.0 {
            match job.map_err(ApiError::from).and_then(|job| of_one_owner(&peer, &mut owner, job)) {
                Ok(job) => jobs.push(job),
                Err(error) => answer.refused.push(Refused { id, error }),
            }
        }
        let Some(own) = owner.as_ref().filter(|_| !jobs.is_empty()) else { continue };
        let known = BTreeMap::from_iter(jobs.iter().map(|job| (job.id, job.notes.clone())));
        let mut outcomes = Outcomes::default();
        let ids = Vec::from_iter(known.keys().copied());
        outcomes.add(&ids, api.act(own, jobs, &action, key.clone()).await);
        for (id, outcome) in outcomes.0 {
            match outcome {
                Ok(job) => {
                    let is_new =
                        |note: &String| known.get(&id).is_none_or(|old| !old.contains(note));
                    let notes = Vec::from_iter(
                        job.notes.into_iter().filter(|it| is_new(it) && !answer.notes.contains(it)),
                    );
                    answer.notes.extend(notes);
                }
                Err(error) => answer.refused.push(Refused { id, error: error.into() }),
            }
        }
    }
    if let Some(first) = answer.refused.first() {
        asked!(
            peer,
            job = first.id.0,
            request = "POST /v1/bulk",
            jobs = answer.refused.len(),
            "refused"
        );
    }
    Ok(Json(answer))
}

/// The first job that the peer may act on decides the owner.
fn of_one_owner(peer: &Peer, owner: &mut Option<OwnJob>, job: Report) -> Result<Report, ApiError> {
    match owner {
        Some(own) if own.job.uid == job.uid => return Ok(job),
        Some(_) => drop(OwnJob::of(peer, job.clone())?),
        None => return Ok(owner.insert(OwnJob::of(peer, job)?).job.clone()),
    }
    Err(ApiError::new(
        ErrorCode::Invalid,
        format!("job {} has another owner than the jobs before it", job.id),
    ))
}

impl Api {
    pub(super) async fn act_on_one(
        &self,
        own: &OwnJob,
        action: Action,
        key: Option<RequestKey>,
    ) -> node::Result<Report> {
        self.act(own, vec![own.job.clone()], &action, key).await?.of(own.job.id)
    }

    /// `own` is any job of the owner of `jobs`.
    async fn act(
        &self,
        own: &OwnJob,
        jobs: Vec<Report>,
        action: &Action,
        key: Option<RequestKey>,
    ) -> node::Result<Outcomes> {
        let (verb, change) = match action {
            Action::Hold => ("hold", None),
            Action::Release => ("release", None),
            Action::Change(change) => ("change", Some(given_fields(change)?)),
            Action::Requeue(_) => ("requeue", None),
        };
        jobs.iter().for_each(|job| asked!(own.peer, on job, change, "asked to {verb}"));
        let (caller, ids) =
            (own.caller, |jobs: Vec<Report>| jobs.iter().map(|job| job.id).collect());
        let act = |jobs| async move {
            match action {
                // On their own job, an admin counts as an ordinary user.
                Action::Hold => {
                    self.node.hold(ids(jobs), caller.is_admin() && caller.uid != own.job.uid).await
                }
                Action::Release => self.node.release(ids(jobs), caller.is_admin()).await,
                Action::Change(change) => {
                    self.controller.change(caller, jobs, (**change).clone()).await
                }
                Action::Requeue(request) => self.requeue(own, jobs, request).await,
            }
        };
        self.node.once_each(jobs, key, act).await
    }

    async fn requeue(
        &self,
        own: &OwnJob,
        jobs: Vec<Report>,
        request: &RequeueRequest,
    ) -> node::Result<Outcomes> {
        let RequeueRequest { requeue_mode, mem, time } = *request;
        let (change, mut outcomes) =
            (JobChange { mem, time, ..JobChange::default() }, Outcomes::default());
        let (ended, unfinished): (Vec<_>, Vec<_>) =
            jobs.into_iter().partition(|job| job.verdict.state.has_ended());
        for job in unfinished {
            let outcome = if change == JobChange::default() {
                self.node
                    .requeue(
                        job.id,
                        requeue_mode,
                        format!("the job was queued again by {}", own.sender),
                    )
                    .await
            } else {
                let name = job.reference();
                Err(Error::Conflict(format!(
                    "job {name} has not ended; to requeue it with other limits, cancel it first"
                )))
            };
            outcomes.0.insert(job.id, outcome);
        }
        if !ended.is_empty() {
            let ids = Vec::from_iter(ended.iter().map(|job| job.id));
            outcomes.add(
                &ids,
                self.controller.rerun(own.caller, ids.clone(), change, requeue_mode).await,
            );
        }
        Ok(outcomes)
    }
}

fn given_fields(change: &JobChange) -> node::Result<String> {
    let mut fields = serde_json::to_value(change).map_err(Error::unavailable("log the change"))?;
    fields.as_object_mut().into_iter().for_each(|all| all.retain(|_, value| !value.is_null()));
    Ok(fields.to_string())
}
