//! Takes a request about one job to its supervisor, or to the registry if it has none.

use std::time::Duration;

use super::{Node, supervisors};
use crate::registry::Routed;
use crate::{Error, Result, state_dir};
use jobfence_runtime::supervisor::SupervisorRequest;
use jobfence_sys::Channel;
use jobfence_types::{JobId, Report};

impl Node {
    pub(super) async fn request(&self, id: JobId, request: SupervisorRequest) -> Result<Report> {
        self.request_with(id, request, None).await
    }

    pub(super) async fn request_with(
        &self,
        id: JobId,
        request: SupervisorRequest,
        client: Option<&Channel>,
    ) -> Result<Report> {
        let (request, attempt) =
            match self.with(move |registry| registry.route(id, request)).await? {
                Routed::Done(report) => return Ok(*report),
                Routed::ToSupervisor(request, attempt) => (*request, attempt),
            };
        let failure = match supervisors::ask(&self.state_dir, attempt, &request, client).await {
            Ok(answer) => return answer,
            Err(failure) => failure,
        };
        // The supervisor has most likely just exited. Wait briefly for the job's end to be journalled, and route again.
        let mut changes = self.changes();
        let ended = async {
            let goes_on = |job: Report| {
                !job.verdict.state.has_ended() && state_dir::Attempt::of(&job) == attempt
            };
            while goes_on(self.last_known(id).await?) && changes.changed().await.is_ok() {}
            Result::Ok(())
        };
        let silent =
            Error::Unavailable(format!("the supervisor of job {id} does not answer: {failure}"));
        tokio::time::timeout(Duration::from_secs(1), ended).await.map_err(|_| silent)??;
        match self.with(move |registry| registry.route(id, request)).await? {
            Routed::Done(report) => Ok(*report),
            Routed::ToSupervisor(..) => Err(Error::Unavailable(format!(
                "job {id} has just been started again; ask once more"
            ))),
        }
    }
}
