//! The code that the manual shows, kept here so that it goes on compiling.

use async_trait::async_trait;
use jobfence_node::{self as node, Accepted, Caller, Controller, Filter, Node, Outcomes};
use jobfence_types::{JobChange, Report, Spec};

/// Starts whatever fits, the smallest in memory first.
pub struct Smallest(pub Node);

#[async_trait]
impl Controller for Smallest {
    async fn run(&self) -> anyhow::Result<()> {
        let mut changes = self.0.changes();
        loop {
            changes.mark_unchanged();
            let mut jobs = self.0.list(Filter { limit: usize::MAX, ..Filter::default() }).await?;
            jobs.sort_by_key(|job| job.requested.memory_bytes);
            for job in jobs {
                // The node passes over a job that is held or runs, and says why another must wait.
                self.0.start(job.id).await?;
            }
            changes.changed().await?;
        }
    }

    async fn submit(&self, caller: Caller, spec: Spec, is_dry_run: bool) -> node::Result<Accepted> {
        let submission = self.0.receive(caller, spec).await?;
        if is_dry_run {
            return Ok(Accepted { report: self.0.preview(submission).await?, is_new: false });
        }
        self.0.accept(submission).await
    }

    async fn change(&self, _: Caller, _: Vec<Report>, _: JobChange) -> node::Result<Outcomes> {
        Err(node::Error::Conflict("cancel the job, and submit it again".to_owned()))
    }
}

use jobfence_node::Assignment;
use jobfence_types::{Span, TaskSet, TimeLimit};

/// Runs `tasks` on CPUs that the controller has chosen. Returns false if the job must wait.
pub async fn run_placed(node: &Node, job: Assignment, tasks: TaskSet) -> anyhow::Result<bool> {
    let (id, step, mut news) = (job.id, tasks.id, node.news());
    // Allocate.
    node.assign(job, Vec::new()).await?;
    if node.start(id).await?.is_some() {
        return Ok(false);
    }
    // Start a step, and steer.
    node.start_tasks(id, tasks, vec![step]).await?;
    let mut report = node.set_time_limit(id, TimeLimit(Some(Span::seconds(600))), true).await?;
    while report.step(step).is_some_and(|step| !step.verdict.state.has_ended()) {
        news.recv().await?;
        report = node.last_known(id).await?;
    }
    // Release.
    node.end(id, None, "its step has ended".to_owned(), true, Vec::new()).await?;
    Ok(true)
}

#[test]
fn the_manual_shows_this_controller() {
    let _: fn(Node) -> Box<dyn Controller> = |node| Box::new(Smallest(node));
    let manual = include_str!("../../../docs/controllers.md");
    let blocks = manual.split("```rust\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    let is_here = blocks.map(|shown| include_str!("example_controller.rs").contains(shown));
    assert_eq!(Vec::from_iter(is_here), [true, true]);
}
