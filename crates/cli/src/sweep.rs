//! Sums up an array's tasks: their number in each state, and their failures by cause.

use std::collections::BTreeMap;

use serde::Serialize;

use jobfence_types::{Array, Cause, JobResult, State};

/// As in `3 RUNNING, 90 PENDING, 7 FAILED`: the unfinished first, and the failed last.
pub fn counts(states: impl IntoIterator<Item = State>) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    for state in states {
        let order = (state.has_ended(), ![State::Running, State::Completed].contains(&state));
        *counts.entry((order, state.to_string())).or_default() += 1;
    }
    Vec::from_iter(counts.iter().map(|((_, state), count)| format!("{count} {state}"))).join(", ")
}

/// The tasks that ended in the same way.
#[derive(Serialize)]
pub struct FailureGroup {
    pub state: State,
    pub cause: Option<Cause>,
    pub indices: Array,
    /// The first of these tasks'.
    pub reason: String,
}

/// The largest group comes first.
pub fn failure_groups(tasks: &[JobResult]) -> Vec<FailureGroup> {
    let mut groups = BTreeMap::<_, Vec<&JobResult>>::new();
    for task in tasks.iter().filter(|task| task.has_failed()) {
        let verdict = &task.verdict;
        // How the command ended matters only where nothing else ended it.
        let own = matches!(verdict.cause, Some(Cause::Exit | Cause::Signal))
            .then(|| (verdict.exit_code, verdict.signal.map(|it| it.0)));
        groups.entry((verdict.cause.map(|cause| cause.to_string()), own)).or_default().push(task);
    }
    let group = |tasks: Vec<&JobResult>| {
        let first = &tasks.first()?.verdict;
        let indices = Array::new(tasks.iter().filter_map(|task| task.reference.index), None)?;
        Some(FailureGroup {
            state: first.state,
            cause: first.cause,
            indices,
            reason: first.reason.clone(),
        })
    };
    let mut groups = Vec::from_iter(groups.into_values().filter_map(group));
    groups.sort_by_key(|group| std::cmp::Reverse(group.indices.indices().len()));
    groups
}

impl FailureGroup {
    pub fn render(&self) -> String {
        let Self { state, indices, reason, .. } = self;
        match indices.indices() {
            [only] => format!("task {only} {state}: {reason}"),
            _ => format!("tasks {indices} {state}; task {}: {reason}", indices.least()),
        }
    }
}
