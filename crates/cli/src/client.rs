//! The CLI's API client, with retries across daemon restarts and rate limits.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Context;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::http::{Request, Response, SWITCHING_PROTOCOLS, is_hang_up};
use super::messages::MESSAGE_PREFIX;
use super::outage::{Expectation, Outage, WaitPolicy, backoff};

use jobfence_node::{GpuList, QueueStatus, Status};
use jobfence_runtime::launch::Terminal;
use jobfence_server::api::{
    Action, AdoptRequest, ApiError, AttemptList, AttemptQuery, BulkAnswer, BulkRequest,
    CancelRequest, DrainRequest, ErrorBody, ErrorCode, JobList, ListQuery, MigRequest, ReportList,
    RequeueRequest, RestoreRequest, ResultList, ResultQuery, SignalRequest, UPGRADE_PROTOCOL,
};
use jobfence_sys::Channel;
use jobfence_types::config::{Changes, Config, DEFAULT_FILE};
use jobfence_types::{
    JobChange, JobId, JobRef, JobResult, Report, Spec, StepId, StepReport, Submitted, Summary, Uid,
};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
const RATE_LIMIT_TIMEOUT: Duration = Duration::from_secs(10);
const NO_BODY: Option<&()> = None;
/// The ids go in the URL, whose length is limited.
const IDS_PER_REQUEST: usize = 500;

#[derive(Clone, Default)]
pub struct ListParams {
    /// Include jobs that have ended.
    pub all: bool,
    /// Of the ended jobs, only those that have ended since this time.
    pub since: Option<jiff::Timestamp>,
    pub uid: Option<Uid>,
    /// If not empty, only these jobs. An array's id gives all of its tasks.
    pub ids: Vec<JobRef>,
    pub name: Option<String>,
}

#[derive(serde::Deserialize)]
pub struct Receipt {
    pub id: JobId,
    pub uid: Uid,
    pub notes: Vec<String>,
}

pub struct Client {
    socket: PathBuf,
    /// Whether there is any sign that this node is meant to have a daemon.
    pub is_configured: bool,
    waiting: WaitPolicy,
}

impl Client {
    pub fn locate(named: Option<PathBuf>) -> anyhow::Result<Self> {
        let has_file = Path::new(DEFAULT_FILE).exists();
        let is_named = named.is_some();
        // Hooks have no JOBFENCE_STEP_ID. They have their own deadlines, so must not wait for the daemon as jobs do.
        let is_in_job = std::env::var_os("JOBFENCE_STEP_ID").is_some()
            && is_named
            && named == std::env::var_os("JOBFENCE_SOCKET").map(PathBuf::from);
        let socket = match named {
            Some(socket) => socket,
            // The configuration file may be readable only by root.
            None if std::fs::File::open(DEFAULT_FILE).is_ok() => match Config::load(None) {
                // A running daemon survives an error in its configuration file, so clients must still reach it.
                Err(_) if Config::default().socket.exists() => Config::default().socket,
                config => config?.socket,
            },
            None => Config::default().socket,
        };
        let is_configured = is_named || has_file || socket.exists();
        let expectation = if is_in_job && is_configured {
            Expectation::RunsOurJob
        } else if is_configured || socket.parent().is_some_and(Path::exists) {
            // A daemon that stops removes its socket, and leaves the directory.
            Expectation::Configured
        } else {
            Expectation::None
        };
        Ok(Self { is_configured, socket, waiting: WaitPolicy::new(expectation)? })
    }

    /// Retries the request while the daemon restarts or rate-limits us. That is safe, since each
    /// change has an idempotency key or is idempotent.
    fn send<T>(
        &self,
        method: &str,
        path: &str,
        body: Option<&impl Serialize>,
        upgrade: Option<&str>,
        take: impl Fn(Response) -> io::Result<T>,
    ) -> anyhow::Result<T> {
        let body = &body.map(serde_json::to_vec).transpose()?.unwrap_or_default();
        // Check the size here: the daemon would close the connection mid-body, and we would miss its error.
        jobfence_server::api::check_size(body.len() as u64)?;
        let key = (method != "GET").then(random_key).transpose()?;
        let request = Request { method, path, body, upgrade, key: key.as_deref() };
        let is_bounded = self.waiting.timeout().is_some();
        let (mut outage, mut limited_since, mut was_cut) = (None, None, false);
        loop {
            let answer = request.send(&self.socket, is_bounded.then_some(ANSWER_TIMEOUT));
            let answer = answer.and_then(|response| match response.status {
                SWITCHING_PROTOCOLS | 200..300 => take(response).map(Ok),
                status => response.into_body().map(|body| Err((status, body))),
            });
            if answer.as_ref().map_or_else(is_hang_up, |_| true) {
                self.waiting.note_connection();
            }
            match answer {
                Ok(Ok(taken)) => return Ok(taken),
                Ok(Err((status, body))) => {
                    let ErrorBody { error } =
                        parse(&body).with_context(|| format!("the daemon answered {status}"))?;
                    let waited = limited_since.get_or_insert_with(Instant::now).elapsed();
                    if error.code != ErrorCode::RateLimited
                        || (is_bounded && waited >= RATE_LIMIT_TIMEOUT)
                    {
                        return Err(error.into());
                    }
                    outage = None;
                    std::thread::sleep(backoff(waited));
                }
                Err(error) => {
                    was_cut |= is_hang_up(&error) || error.kind() == io::ErrorKind::WouldBlock;
                    limited_since = None;
                    let outage =
                        outage.get_or_insert_with(|| Outage::begin(&self.waiting, &self.socket));
                    if !(is_daemon_down(&error) && outage.pause()) {
                        return Err(self.unreachable(&error, was_cut && key.is_some()));
                    }
                }
            }
        }
    }

    fn unreachable(&self, cause: &io::Error, may_be_done: bool) -> anyhow::Error {
        let waited =
            self.waiting.timeout().filter(|limit| is_daemon_down(cause) && !limit.0.is_zero());
        // Tools that drive Slurm's commands look for Slurm's words, to know that they should try again.
        let in_slurms_words =
            MESSAGE_PREFIX.get().map(|_| "Unable to contact slurm controller (connect failure): ");
        anyhow::anyhow!(
            "{}cannot reach the daemon at {}: {cause}{}{}; `systemctl status jobfence` shows whether it runs",
            in_slurms_words.filter(|_| !may_be_done).unwrap_or_default(),
            self.socket.display(),
            waited.map(|limit| format!("; gave up after {limit}")).unwrap_or_default(),
            if may_be_done { "; the request may have been carried out" } else { "" },
        )
    }

    fn call<T: DeserializeOwned>(
        &self,
        method: &str,
        path: &str,
        body: Option<&impl Serialize>,
    ) -> anyhow::Result<T> {
        parse(&self.send(method, path, body, None, Response::into_body)?)
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<T> {
        self.call("GET", path, NO_BODY)
    }

    pub fn submit(&self, spec: &Spec) -> anyhow::Result<Report> {
        self.post_job(spec)
    }

    /// Like `submit`, but deserializes only the few fields of the report that are in `Receipt`.
    pub fn submit_for_receipt(&self, spec: &Spec) -> anyhow::Result<Receipt> {
        self.post_job(spec)
    }

    /// Always sends a key, so that a retry returns the job that the first request created.
    fn post_job<T: DeserializeOwned>(&self, spec: &Spec) -> anyhow::Result<T> {
        let key = spec.key.clone().map_or_else(random_key, Ok)?;
        self.post_spec("/v1/jobs", Spec { key: Some(key), ..spec.clone() })
    }

    fn post_spec<T: DeserializeOwned>(&self, path: &str, spec: Spec) -> anyhow::Result<T> {
        let post = |spec: &Spec| self.call("POST", path, Some(&given_fields(spec)?));
        let is_our_addition =
            |error: &ApiError| matches!(error.field.as_deref(), Some("submit_line" | "parent"));
        match post(&spec) {
            // During an upgrade the old daemon may still be running. The user did not ask for these fields.
            Err(error) if error.downcast_ref().is_some_and(is_our_addition) => {
                post(&Spec { submit_line: Vec::new(), parent: None, ..spec })
            }
            posted => posted,
        }
    }

    /// Dry run: the daemon checks the spec, but does not queue it.
    pub fn submit_dry_run(&self, spec: &Spec) -> anyhow::Result<Report> {
        self.post_spec("/v1/jobs?dry_run=true", spec.clone())
    }

    /// The jobs that `name` refers to, ordered by array index.
    pub fn find(&self, name: JobRef) -> anyhow::Result<Vec<Summary>> {
        let mut jobs =
            self.jobs(&ListParams { all: true, ids: vec![name], ..ListParams::default() })?;
        jobs.sort_by_key(Summary::reference);
        Ok(jobs)
    }

    /// Like `find`, but only the caller's own jobs, and including those whose reports are pruned.
    pub fn results(&self, job: JobRef) -> anyhow::Result<Vec<JobResult>> {
        let (mut all, mut after) = (Vec::new(), Some(JobId(0)));
        while after.is_some() {
            let page = self.history("/v1/results", &ResultQuery { job, after })?;
            let Some(ResultList { results, next }) = page else { break };
            all.extend(results);
            after = next;
        }
        all.sort_by_key(|result| result.reference);
        Ok(all)
    }

    /// The attempts after which the caller's jobs were queued again.
    pub fn attempts(&self, query: AttemptQuery) -> anyhow::Result<Vec<Report>> {
        let (mut all, mut after) = (Vec::new(), Some(0));
        while after.is_some() {
            let page = self.history("/v1/attempts", &AttemptQuery { after, ..query })?;
            let Some(AttemptList { attempts, next }) = page else { break };
            all.extend(attempts);
            after = next;
        }
        Ok(all)
    }

    /// `None` if the daemon is from an earlier release, as during an upgrade, and lacks the route and its records.
    fn history<T: DeserializeOwned>(
        &self,
        path: &str,
        query: &impl Serialize,
    ) -> anyhow::Result<Option<T>> {
        match self.get(&format!("{path}?{}", serde_urlencoded::to_string(query)?)) {
            Err(error) if is_not_found(&error) => Ok(None),
            page => page.map(Some),
        }
    }

    /// Resolves `12_3` to that task's own job id. A plain id, even an array's, is returned unchanged.
    pub fn id_of(&self, name: JobRef) -> anyhow::Result<JobId> {
        if name.index.is_none() {
            return Ok(name.job);
        }
        self.find(name)?.first().map(|task| task.id).ok_or_else(|| no_such_job(name))
    }

    pub fn report(&self, id: JobId) -> anyhow::Result<Report> {
        self.get(&format!("/v1/jobs/{id}"))
    }

    /// `None` if the node does not keep it.
    pub fn submitted(&self, id: JobId) -> anyhow::Result<Option<Submitted>> {
        match self.get(&format!("/v1/jobs/{id}/submission")) {
            Err(error) if is_not_found(&error) => Ok(None),
            found => found.map(Some),
        }
    }

    pub fn step_usage(&self, id: JobId, step: StepId) -> anyhow::Result<StepReport> {
        self.get(&format!("/v1/jobs/{id}/usage?step={step}"))
    }

    pub fn act(&self, id: JobId, action: &str) -> anyhow::Result<Report> {
        self.call("POST", &format!("/v1/jobs/{id}/{action}"), NO_BODY)
    }

    pub fn signal(&self, id: JobId, request: &SignalRequest) -> anyhow::Result<Report> {
        self.call("POST", &format!("/v1/jobs/{id}/signal"), Some(request))
    }

    pub fn change(&self, id: JobId, change: &JobChange) -> anyhow::Result<Report> {
        self.call("PATCH", &format!("/v1/jobs/{id}"), Some(change))
    }

    pub fn requeue(&self, id: JobId, request: &RequeueRequest) -> anyhow::Result<Report> {
        self.call("POST", &format!("/v1/jobs/{id}/requeue"), Some(request))
    }

    pub fn bulk(&self, ids: Vec<JobId>, action: Action) -> anyhow::Result<BulkAnswer> {
        self.call("POST", "/v1/bulk", Some(&BulkRequest { ids, action }))
    }

    pub fn cancel_all(&self, ids: &[JobId]) -> anyhow::Result<()> {
        let request = CancelRequest { ids: ids.to_vec() };
        self.send("POST", "/v1/cancel", Some(&request), None, |_| Ok(()))
    }

    /// Summaries of all users' jobs.
    pub fn jobs(&self, wanted: &ListParams) -> anyhow::Result<Vec<Summary>> {
        self.pages("/v1/jobs", wanted, |JobList { jobs, next }| (jobs, next), |job| job.id)
    }

    /// Reports of the caller's own jobs.
    pub fn reports(&self, wanted: &ListParams) -> anyhow::Result<Vec<Report>> {
        self.pages("/v1/reports", wanted, |ReportList { jobs, next }| (jobs, next), |job| job.id)
    }

    fn pages<Page: DeserializeOwned, T>(
        &self,
        path: &str,
        wanted: &ListParams,
        open: fn(Page) -> (Vec<T>, Option<JobId>),
        id_of: fn(&T) -> JobId,
    ) -> anyhow::Result<Vec<T>> {
        let listed =
            |ids: &[JobRef]| Some(ids.iter().map(JobRef::to_string).collect::<Vec<_>>().join(","));
        let lists = wanted.ids.chunks(IDS_PER_REQUEST).map(listed);
        let mut found = BTreeMap::new();
        for ids in lists.chain(wanted.ids.is_empty().then_some(None)) {
            let ListParams { all, since, uid, name, .. } = wanted.clone();
            let mut query =
                ListQuery { all: Some(all), since, uid, ids, name, after: Some(JobId(0)) };
            while query.after.is_some() {
                let (jobs, next) =
                    open(self.get(&format!("{path}?{}", serde_urlencoded::to_string(&query)?))?);
                found.extend(jobs.into_iter().map(|job| (id_of(&job), job)));
                query.after = next;
            }
        }
        Ok(found.into_values().collect())
    }

    pub fn queue(&self) -> anyhow::Result<QueueStatus> {
        self.get("/v1/queue")
    }

    pub fn status(&self) -> anyhow::Result<Status> {
        self.get("/v1/node")
    }

    pub fn gpus(&self) -> anyhow::Result<GpuList> {
        self.get("/v1/gpus")
    }

    pub fn restore_gpu(&self, gpu: String) -> anyhow::Result<GpuList> {
        self.call("POST", "/v1/gpus/restore", Some(&RestoreRequest { gpu }))
    }

    pub fn set_mig_mode(&self, gpu: String, enabled: bool) -> anyhow::Result<GpuList> {
        self.call("POST", "/v1/gpus/mig", Some(&MigRequest { gpu, enabled }))
    }

    pub fn adopt(&self, request: &AdoptRequest) -> anyhow::Result<Report> {
        self.call("POST", "/v1/adopt", Some(request))
    }

    pub fn drain(&self, reason: String, down: bool) -> anyhow::Result<Status> {
        self.call("POST", "/v1/node/drain", Some(&DrainRequest { reason, down }))
    }

    pub fn undrain(&self) -> anyhow::Result<Status> {
        self.call("POST", "/v1/node/resume", NO_BODY)
    }

    pub fn reload(&self) -> anyhow::Result<Changes> {
        self.call("POST", "/v1/node/reload", NO_BODY)
    }

    /// Posts to a route that upgrades the connection to the attach protocol.
    pub fn attach(
        &self,
        path: &str,
        terminal: Option<Terminal>,
        body: Option<&impl Serialize>,
    ) -> anyhow::Result<Channel> {
        let query = match terminal {
            Some(Terminal::Foreground) => "?terminal=foreground",
            Some(Terminal::OnDemand) => "?terminal=on_demand",
            None => "",
        };
        let path = format!("{path}{query}");
        self.send("POST", &path, body, Some(UPGRADE_PROTOCOL), Response::into_channel)
    }

    /// For a route whose body does not end.
    pub fn stream(&self, path: &str) -> anyhow::Result<Response> {
        self.send("GET", path, NO_BODY, None, Ok)
    }
}

/// Serializes the spec without the fields that have their default values. During an upgrade the old
/// daemon may still be running, and it rejects unknown fields.
fn given_fields(spec: &Spec) -> serde_json::Result<serde_json::Value> {
    let (mut fields, defaults) =
        (serde_json::to_value(spec)?, serde_json::to_value(Spec::default())?);
    if let Some(all) = fields.as_object_mut() {
        all.retain(|name, value| defaults.get(name) != Some(value));
    }
    Ok(fields)
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> anyhow::Result<T> {
    serde_json::from_slice(body).context("cannot understand the daemon's answer")
}

pub fn is_not_found(error: &anyhow::Error) -> bool {
    error.downcast_ref::<ApiError>().is_some_and(|error| error.code == ErrorCode::NotFound)
}

fn random_key() -> anyhow::Result<String> {
    let number = getrandom::u64().map_err(|error| anyhow::anyhow!("cannot make a key: {error}"))?;
    Ok(format!("cli-{number:016x}"))
}

/// Whether the error means that the daemon is stopped, has crashed, or is stopping.
fn is_daemon_down(error: &io::Error) -> bool {
    is_hang_up(error)
        || matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused)
}

pub type Locate<'a> = &'a dyn Fn() -> anyhow::Result<Client>;

pub fn no_such_job(name: JobRef) -> anyhow::Error {
    anyhow::anyhow!("there is no job {name}; it never existed, or is older than the journal keeps")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_submission_names_only_the_fields_that_it_sets() {
        let spec = Spec { command: vec!["a".into()], requeue: Some(false), ..Spec::default() };
        let sent = given_fields(&spec).unwrap();
        assert_eq!(sent.to_string(), r#"{"command":["a"],"requeue":false}"#);
        assert_eq!(serde_json::from_value::<Spec>(sent).unwrap(), spec);
    }
}
