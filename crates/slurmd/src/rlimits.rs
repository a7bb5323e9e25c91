//! Gives a step the resource limits that it would have under slurmd, where its user has propagated none.

use super::pam;
use jobfence_types::{Rlimit, TaskSet};

pub fn fill_in(step: &mut TaskSet, session: Option<&pam::Session>) {
    for (limit, (soft, hard)) in session.iter().flat_map(|session| &session.limits) {
        step.rlimits.entry(*limit).or_insert(*soft);
        step.hard_rlimits.insert(*limit, *hard);
    }
    // slurmd raises these to its hard limits, and its tasks inherit that.
    for limit in [Rlimit::Nofile, Rlimit::Core] {
        step.rlimits.entry(limit).or_insert(None);
    }
}
