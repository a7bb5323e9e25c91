//! The controller that the manual shows, kept here so that it goes on compiling.

use async_trait::async_trait;
use jobfence_node::{self as node, Accepted, Caller, Controller, Filter, Node};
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

    async fn change(&self, _: Caller, _: Report, _: JobChange) -> node::Result<Report> {
        Err(node::Error::Conflict("cancel the job, and submit it again".to_owned()))
    }
}

#[test]
fn the_manual_shows_this_controller() {
    let _: fn(Node) -> Box<dyn Controller> = |node| Box::new(Smallest(node));
    let manual = include_str!("../../../docs/controllers.md");
    let shown = manual.split("```rust\n").nth(1).unwrap().split("```").next().unwrap();
    assert!(include_str!("example_controller.rs").contains(shown));
}
