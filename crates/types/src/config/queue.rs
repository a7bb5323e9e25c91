//! The local queue's partitions, limits and licences, and idle reclaim.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Bytes, CpuShare, DEFAULT_PARTITION, Invalid, Signal, Span, TimeLimit};

/// The key in `users` that holds the default limits for all users.
const ANY_USER: &str = "*";

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Queue {
    default_partition: Option<String>,
    pub default_qos: Option<String>,
    /// Job array indices must be less than this.
    pub max_array_size: NonZeroU32,
    pub partitions: BTreeMap<String, Partition>,
    pub qos: BTreeMap<String, Qos>,
    pub accounts: BTreeMap<String, Account>,
    users: BTreeMap<String, Limits>,
    #[serde(alias = "licences")]
    pub licenses: BTreeMap<String, u32>,
    /// Unset, jobs of equal priority start in order of arrival.
    pub fair_share: Option<FairShare>,
}

/// Among jobs of equal priority, those of the user who has lately used less go first.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FairShare {
    /// Past use counts half after this long.
    pub half_life: Span,
    /// How many CPUs one GPU counts as. Defaults to the node's CPUs for each of its cards.
    pub cpus_per_gpu: Option<u32>,
}

impl Default for FairShare {
    fn default() -> Self {
        Self { half_life: Span::seconds(24 * 3600), cpus_per_gpu: None }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Partition {
    pub default_time: Option<TimeLimit>,
    pub max_time: Option<TimeLimit>,
    pub default_mem_per_cpu: Option<Bytes>,
    pub max_mem: Option<Bytes>,
    pub priority: i32,
    /// The partitions whose jobs are requeued to make room for this partition's jobs.
    pub preempts: Vec<String>,
    /// Overrides `idle.after` for this partition.
    pub idle_after: Option<TimeLimit>,
}

/// Limits on the total resources of running jobs.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub cpus: Option<u32>,
    pub mem: Option<Bytes>,
    pub gpus: Option<u32>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Account {
    cpus: Option<u32>,
    mem: Option<Bytes>,
    gpus: Option<u32>,
    /// The users who may use the account. If unset, anyone may.
    pub users: Option<Vec<String>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Qos {
    cpus: Option<u32>,
    mem: Option<Bytes>,
    gpus: Option<u32>,
    pub users: Option<Vec<String>>,
    pub priority: i32,
    pub max_time: Option<TimeLimit>,
}

impl Account {
    pub fn limits(&self) -> Limits {
        Limits { cpus: self.cpus, mem: self.mem, gpus: self.gpus }
    }
}

impl Qos {
    pub fn limits(&self) -> Limits {
        Limits { cpus: self.cpus, mem: self.mem, gpus: self.gpus }
    }
}

impl Default for Queue {
    fn default() -> Self {
        Self {
            default_partition: None,
            default_qos: None,
            max_array_size: super::count::<10_001>(),
            partitions: [(DEFAULT_PARTITION.to_owned(), Partition::default())].into(),
            qos: BTreeMap::new(),
            accounts: BTreeMap::new(),
            users: BTreeMap::new(),
            licenses: BTreeMap::new(),
            fair_share: None,
        }
    }
}

impl Queue {
    /// The lower of the partition's and the QoS's `max_time`, and which of the two it comes from.
    pub fn max_time(
        &self,
        partition: &str,
        qos: Option<&str>,
    ) -> Option<(TimeLimit, &'static str)> {
        let limits = [
            (self.partitions.get(partition).and_then(|it| it.max_time), "its partition"),
            (qos.and_then(|name| self.qos.get(name)?.max_time), "its QoS"),
        ];
        let least = limits.into_iter().filter_map(|(limit, whose)| Some((limit?.0?, whose))).min();
        least.map(|(span, whose)| (TimeLimit(Some(span)), whose))
    }

    pub fn default_partition(&self) -> &str {
        let only = self.partitions.keys().next().filter(|_| self.partitions.len() == 1);
        self.default_partition.as_ref().or(only).map_or(DEFAULT_PARTITION, String::as_str)
    }

    /// A user's limits. Any that the user's own entry omits come from the `*` entry.
    pub fn limits_of(&self, user: &str) -> Limits {
        let [own, all] =
            [user, ANY_USER].map(|key| self.users.get(key).copied().unwrap_or_default());
        Limits {
            cpus: own.cpus.or(all.cpus),
            mem: own.mem.or(all.mem),
            gpus: own.gpus.or(all.gpus),
        }
    }

    /// The length of the longest `preempts` chain from this partition. Jobs of a higher tier are scheduled first.
    pub fn tier(&self, partition: &str) -> usize {
        let mut below = vec![partition];
        let descend = |_: &usize| {
            let partitions = below.iter().filter_map(|name| self.partitions.get(*name));
            below = partitions.flat_map(|found| &found.preempts).map(String::as_str).collect();
            below.sort_unstable();
            below.dedup();
            !below.is_empty()
        };
        (0..self.partitions.len()).take_while(descend).count()
    }

    pub(super) fn validate(&self) -> Result<(), Invalid> {
        let names = self.partitions.keys().chain(self.qos.keys()).chain(self.accounts.keys());
        let is_plain = |name: &&String| {
            !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "-_.@".contains(c))
        };
        if let Some(name) = names.chain(self.licenses.keys()).find(|name| !is_plain(name)) {
            let problem = format!("the name {name:?} must be of letters, digits and - _ . @");
            return Err(Invalid::new("queue", problem));
        }
        if self.fair_share.is_some_and(|rules| rules.half_life.0.is_zero()) {
            return Err(Invalid::new("queue.fair_share.half_life", "it cannot be 0"));
        }
        if !self.partitions.contains_key(self.default_partition()) {
            let problem =
                format!("there is no partition {:?}; name one of them", self.default_partition());
            return Err(Invalid::new("queue.default_partition", problem));
        }
        if let Some(name) = self.default_qos.as_ref().filter(|name| !self.qos.contains_key(*name)) {
            return Err(Invalid::new("queue.default_qos", format!("queue.qos has no {name:?}")));
        }
        for (name, partition) in &self.partitions {
            let refuse =
                |key, problem| Err(Invalid::new(format!("queue.partitions.{name}.{key}"), problem));
            let unknown =
                partition.preempts.iter().find(|other| !self.partitions.contains_key(*other));
            if let Some(other) = unknown {
                return refuse("preempts", format!("there is no partition {other:?}"));
            }
            if self.tier(name) == self.partitions.len() {
                return refuse(
                    "preempts",
                    "partitions cannot preempt each other in a circle".into(),
                );
            }
            if let Some((default, most)) = partition.default_time.zip(partition.max_time)
                && default.is_longer_than(most)
            {
                return refuse("default_time", format!("{default} is above max_time ({most})"));
            }
        }
        Ok(())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Idle {
    /// How long a job may be idle before it is warned. Unlimited turns idle reclaim off.
    pub after: TimeLimit,
    /// The time from the warning until the job is ended.
    pub grace: Span,
    /// A job that uses less CPU than this counts as idle.
    pub cpus: CpuShare,
    pub gpu_percent: u8,
    /// Sent with the warning.
    pub signal: Option<Signal>,
}

impl Default for Idle {
    fn default() -> Self {
        Self {
            after: TimeLimit(None),
            grace: Span::seconds(600),
            cpus: CpuShare::percent(5),
            gpu_percent: 2,
            signal: None,
        }
    }
}
