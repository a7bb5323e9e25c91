//! Ranks users by their recent use of CPUs and GPUs, which decays with time.

use std::collections::BTreeMap;
use std::f64::consts::LN_2;

use jiff::Timestamp;

use jobfence_types::Uid;
use jobfence_types::config::FairShare;

/// What a job held, and when.
pub struct Holding {
    pub uid: Uid,
    pub cpus: f64,
    pub gpus: f64,
    pub from: Timestamp,
    pub until: Timestamp,
}

/// Decayed seconds. CPUs and GPUs are summed apart, since a GPU's weight is known only after the node's scan.
#[derive(Clone, Copy, Default)]
struct Use {
    cpus: f64,
    gpus: f64,
}

pub struct PastUse {
    rules: FairShare,
    /// The use by ended runs, as it counts at `as_of`.
    users: BTreeMap<Uid, Use>,
    as_of: Timestamp,
}

impl PastUse {
    pub fn new(rules: FairShare) -> Self {
        Self { rules, users: BTreeMap::new(), as_of: Timestamp::UNIX_EPOCH }
    }

    /// The part of a second's use at `then` that still counts.
    fn remaining(&self, then: Timestamp, now: Timestamp) -> f64 {
        0.5_f64.powf(
            now.duration_since(then).as_secs_f64().max(0.0) / self.rules.half_life.0.as_secs_f64(),
        )
    }

    fn add(&self, users: &mut BTreeMap<Uid, Use>, held: &Holding, now: Timestamp) {
        let integral = (self.remaining(held.until, now) - self.remaining(held.from, now)).max(0.0);
        let seconds = integral * self.rules.half_life.0.as_secs_f64() / LN_2;
        let sum = users.entry(held.uid).or_default();
        *sum = Use { cpus: sum.cpus + held.cpus * seconds, gpus: sum.gpus + held.gpus * seconds };
    }

    fn at(&self, now: Timestamp) -> BTreeMap<Uid, Use> {
        let part = self.remaining(self.as_of, now);
        self.users
            .iter()
            .map(|(uid, sum)| (*uid, Use { cpus: sum.cpus * part, gpus: sum.gpus * part }))
            .collect()
    }

    pub fn charge(&mut self, ended: impl IntoIterator<Item = Holding>, now: Timestamp) {
        let mut users = self.at(now);
        ended.into_iter().for_each(|held| self.add(&mut users, &held, now));
        (self.users, self.as_of) = (users, now);
    }

    /// Each user's place, from 1 for the least use. One who is not listed has used nothing.
    pub fn places(
        &self,
        running: impl Iterator<Item = Holding>,
        node_cpus_per_gpu: f64,
        now: Timestamp,
    ) -> BTreeMap<Uid, usize> {
        let mut users = self.at(now);
        running.for_each(|held| self.add(&mut users, &held, now));
        let weight = self.rules.cpus_per_gpu.map_or(node_cpus_per_gpu, f64::from);
        let mut sums =
            Vec::from_iter(users.into_iter().map(|(uid, sum)| (uid, sum.cpus + sum.gpus * weight)));
        sums.retain(|(_, sum)| *sum > 0.0);
        sums.sort_by(|a, b| a.1.total_cmp(&b.1));
        sums.into_iter().map(|(uid, _)| uid).zip(1..).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_use_counts_less_and_a_gpu_more() {
        let day = |count: i64| Timestamp::from_second(count * 24 * 3600).unwrap();
        let held = |uid, cpus, gpus, from| Holding {
            uid: Uid(uid),
            cpus,
            gpus,
            from: day(from),
            until: day(from + 1),
        };
        let mut past = PastUse::new(FairShare::default());
        past.charge([held(1, 20.0, 0.0, 0)], day(1));
        past.charge([held(2, 1.0, 1.0, 2)], day(3));
        // By then user 1's 20 CPUs count as 5, and user 2's GPU as 2 or 8 CPUs.
        let places = |per_gpu| {
            Vec::from_iter(
                past.places([held(3, 6.0, 0.0, 2)].into_iter(), per_gpu, day(3)).into_values(),
            )
        };
        assert_eq!((places(2.0), places(8.0)), (vec![2, 1, 3], vec![1, 3, 2]));
    }
}
