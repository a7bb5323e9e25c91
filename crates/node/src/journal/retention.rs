//! Chooses which ended jobs to prune from the journal.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use jobfence_types::{JobId, Uid};

/// An ended job, or all tasks of an ended array. It is kept or pruned as a unit, since a partial array would
/// look like a complete one.
#[derive(Clone, Copy, Debug)]
pub struct Family {
    pub id: JobId,
    pub uid: Uid,
    pub jobs: u64,
    /// When its last job ended, in Unix seconds.
    pub ended_at: i64,
}

/// The families to prune: those that ended before `oldest`, and those beyond their user's share of `max_jobs`.
/// Times are in Unix seconds.
pub fn expired(families: Vec<Family>, max_jobs: u64, oldest: i64, now: i64) -> Vec<JobId> {
    let (mut expired, mut recent): (Vec<_>, Vec<_>) =
        families.into_iter().partition(|family| family.ended_at < oldest);
    // After the clock is set back, the newest jobs have the oldest end times. In that case, sort by id alone.
    let is_set_back = recent.iter().any(|family| family.ended_at > now);
    recent.sort_by_key(|family| Reverse(((!is_set_back).then_some(family.ended_at), family.id)));
    let mut totals = BTreeMap::<Uid, u64>::new();
    recent.iter().for_each(|family| *totals.entry(family.uid).or_default() += family.jobs);
    let share = fair_share(totals.into_values().collect(), max_jobs);
    let mut newer = BTreeMap::<Uid, u64>::new();
    for family in recent {
        let count = newer.entry(family.uid).or_default();
        expired.extend((*count >= share).then_some(family));
        *count += family.jobs;
    }
    expired.into_iter().map(|family| family.id).collect()
}

/// Max-min fairness: how many jobs one user may keep, given that users with fewer keep all of theirs.
fn fair_share(mut totals: Vec<u64>, mut room: u64) -> u64 {
    totals.sort_unstable();
    for (users_left, total) in (1..=totals.len() as u64).rev().zip(totals) {
        if total > room / users_left {
            return (room / users_left).max(1);
        }
        room -= total;
    }
    u64::MAX
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Builds families from (uid, job count) pairs, listed in order of end time.
    fn families(all: &[(u32, u64)]) -> Vec<Family> {
        let family = |(id, &(uid, jobs)): (u32, _)| Family {
            id: JobId(id.into()),
            uid: Uid(uid),
            jobs,
            ended_at: id.into(),
        };
        (1..).zip(all).map(family).collect()
    }

    fn dropped(all: &[(u32, u64)], max_jobs: u64, oldest: i64) -> Vec<u64> {
        let mut ids = expired(families(all), max_jobs, oldest, 1000);
        ids.sort();
        ids.into_iter().map(|id| id.0).collect()
    }

    #[test]
    fn a_sweep_costs_its_own_user_only() {
        let sweep = [(1, 1), (1, 1), (2, 1), (2, 1), (2, 1), (2, 1), (2, 1)];
        assert_eq!(dropped(&sweep, 5, 0), [3, 4]);
        assert_eq!(dropped(&sweep, 5, 2), [1, 3]);
        assert_eq!(dropped(&[(1, 1), (1, 1), (2, 1), (2, 500)], 5, 0), [3]);
    }

    proptest! {
        #![proptest_config(jobfence_types::testing::seeded())]

        #[test]
        fn the_limit_holds_and_a_modest_user_loses_nothing(users in prop::collection::vec(0u32..4, 0..60), max_jobs in 4u64..40) {
            let gone = dropped(&Vec::from_iter(users.iter().map(|uid| (*uid, 1))), max_jobs, 0);
            prop_assert!((users.len() - gone.len()) as u64 <= max_jobs);
            for id in gone {
                let owner = users[usize::try_from(id).unwrap() - 1];
                prop_assert!(users.len() as u64 > max_jobs);
                prop_assert!(users.iter().filter(|uid| **uid == owner).count() as u64 > max_jobs / 4);
            }
        }
    }
}
