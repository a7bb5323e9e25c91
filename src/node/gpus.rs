//! Keeping the node's knowledge of its GPUs up to date.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use super::{GpuList, Node, Registry, Result};
use crate::gpu::Helper;
use crate::job::Spec;

/// Bounds the cost of surveys while a job waits for a withheld GPU.
const SURVEY_PAUSE: Duration = Duration::from_millis(500);
/// How long the queue stands still for a survey.
const SLOW_SURVEY: Duration = Duration::from_secs(2);

impl Node {
    /// Surveys the GPUs now, and then whenever it is asked for, until the node stops.
    pub(super) async fn survey_gpus(self, mut helper: Helper, wanted: Arc<Notify>) -> Result<()> {
        loop {
            let began = Instant::now();
            let mut survey = std::pin::pin!(helper.survey());
            let survey = match tokio::time::timeout(SLOW_SURVEY, &mut survey).await {
                Ok(survey) => survey,
                Err(_) => {
                    self.change(Registry::note_slow_survey).await?;
                    survey.await
                }
            };
            self.change(move |registry| registry.take_survey(survey, began)).await?;
            tokio::time::sleep(SURVEY_PAUSE).await;
            wanted.notified().await;
        }
    }

    async fn await_survey(&self, freshly: bool) -> Result<()> {
        let mut changes = self.changes();
        while !self.with(move |registry| Ok(registry.knows_gpus(freshly))).await?
            && changes.changed().await.is_ok()
        {}
        Ok(())
    }

    /// The GPUs as they are now, or if NVML is slow, as they last were.
    pub async fn gpus(&self) -> Result<GpuList> {
        tokio::time::timeout(Duration::from_secs(5), self.await_survey(true))
            .await
            .unwrap_or(Ok(()))?;
        self.with(|registry| Ok(registry.gpus())).await
    }

    /// Puts a GPU that failed under a job back in service.
    pub async fn restore_gpu(&self, name: String) -> Result<()> {
        self.with(move |registry| registry.restore_gpu(&name)).await
    }

    /// Returns once a request for GPUs can be judged. None is refused on an old survey, since the
    /// driver may have been loaded, or MIG mode turned off.
    pub(super) async fn learn_gpus(&self, spec: Spec) -> Result<()> {
        self.await_survey(false).await?;
        if self.with(move |registry| Ok(registry.would_refuse(&spec))).await? {
            self.gpus().await?;
        }
        Ok(())
    }
}
