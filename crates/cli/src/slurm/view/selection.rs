//! The job filters of a Slurm command line, and fetching only the matching jobs from the daemon.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::rc::Rc;
use std::str::FromStr;

use anyhow::Context;
use jiff::Timestamp;
use nix::unistd::{User, geteuid};

use super::entry::Entry;
use super::pick::JobSelector;
use super::states::Named;
use super::steps::StepName;
use crate::client::{Client, ListParams};
use crate::slurm::getopt::ParsedArgs;
use jobfence_slurm_proto::hostlist;
use jobfence_types::{State, Summary, Uid};

/// Slurm's `MinJobAge`: how long an ended job stays in the queue's listings.
pub const MIN_JOB_AGE_SECONDS: i64 = 300;

/// A user's name or number.
pub struct Who(pub Uid);

impl FromStr for Who {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let named = User::from_name(text)?.map(|user| Uid(user.uid.as_raw()));
        named.or(text.parse().ok()).map(Self).context("there is no such user")
    }
}

pub fn caller() -> Uid {
    Uid(geteuid().as_raw())
}

/// How far back to look.
#[derive(Clone, Copy)]
pub enum Lookback {
    Unfinished,
    /// Also the jobs that have ended since then.
    Since(Timestamp),
    Ever,
}

impl Lookback {
    pub fn recent() -> anyhow::Result<Self> {
        let age = jiff::SignedDuration::from_secs(MIN_JOB_AGE_SECONDS);
        Ok(Self::Since(Timestamp::now().checked_sub(age)?))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    Summaries,
    /// Also the full reports that the caller may see.
    Reports,
    /// Also the steps and usage of running jobs as they are now, which costs a request for each.
    Steps,
}

/// Job filters. An empty list matches every job.
#[derive(Default)]
pub struct Selection {
    pub picks: Vec<JobSelector>,
    pub users: Vec<Uid>,
    pub names: Vec<String>,
    pub partitions: Vec<String>,
    pub accounts: Vec<String>,
    pub qos: Vec<String>,
    pub nodes: Vec<String>,
    pub licences: Vec<String>,
    pub states: Option<Vec<State>>,
}

impl Selection {
    /// The commands spell their options in the singular and the plural, and `sacct` has `--uid`.
    pub fn of(given: &ParsedArgs) -> anyhow::Result<Self> {
        fn all<T: FromStr<Err: fmt::Display>>(
            given: &ParsedArgs,
            longs: &[&str],
        ) -> anyhow::Result<Vec<T>> {
            let lists: anyhow::Result<Vec<_>> = longs.iter().map(|long| given.list(long)).collect();
            Ok(lists?.into_iter().flatten().collect())
        }
        let whole = |long: &str| {
            let values = given.options.iter().filter(|(name, _)| *name == long);
            values.map(|(_, value)| value.to_string_lossy()).collect::<Vec<_>>().join(",")
        };
        let users = all::<Who>(given, &["user", "users", "uid"])?.into_iter().map(|who| who.0);
        let states = all::<Named>(given, &["state", "states"])?;
        Ok(Self {
            picks: JobSelector::list(&whole("jobs"))?,
            users: users.chain(given.has("me").then(caller)).collect(),
            names: all(given, &["name", "names", "jobname"])?,
            partitions: all(given, &["partition", "partitions"])?,
            accounts: all(given, &["account", "accounts"])?,
            qos: given.list("qos")?,
            nodes: hostlist::expand(&whole("nodelist"))?,
            licences: given.list("licenses")?,
            states: (!states.is_empty())
                .then(|| states.into_iter().flat_map(|named| named.0).collect()),
        })
    }

    pub fn of_picks(picks: Vec<JobSelector>) -> Self {
        Self { picks, ..Self::default() }
    }

    /// Whether there is any filter other than job ids.
    pub fn has_filters(&self) -> bool {
        let lists = [&self.names, &self.partitions, &self.accounts, &self.qos, &self.nodes];
        lists.iter().any(|list| !list.is_empty()) || !self.users.is_empty() || self.states.is_some()
    }

    /// Applies every filter except the states, which each command treats in its own way.
    fn admits(&self, entry: &Entry) -> bool {
        let (job, attributes) = (&entry.job, &entry.job.queue);
        let allows = |list: &[String], value: Option<&String>| {
            list.is_empty() || value.is_some_and(|value| list.contains(value))
        };
        let is_here =
            |name: &String| entry.has_started() && ["localhost", &entry.node].contains(&&**name);
        let holds =
            |name| attributes.licenses.as_ref().is_some_and(|held| held.0.contains_key(name));
        (self.users.is_empty() || self.users.contains(&job.uid))
            && allows(&self.names, Some(&job.name))
            && allows(&self.partitions, Some(&attributes.partition))
            && allows(&self.accounts, attributes.account.as_ref())
            && allows(&self.qos, attributes.qos.as_ref())
            && (self.nodes.is_empty() || self.nodes.iter().any(is_here))
            && (self.licences.is_empty() || self.licences.iter().any(holds))
            && (self.picks.is_empty() || self.picks.iter().any(|pick| pick.covers(job)))
    }

    pub fn admits_state(&self, state: State) -> bool {
        self.states.as_ref().is_none_or(|states| states.contains(&state))
    }

    /// `None` stands for the job itself.
    pub fn admits_step(&self, job: &Summary, step: Option<StepName>) -> bool {
        let names =
            |pick: &JobSelector| (pick.step.is_none() || pick.step == step) && pick.covers(job);
        self.picks.is_empty() || self.picks.iter().any(names)
    }

    fn request(&self, reach: Lookback) -> ListParams {
        let ids = self.picks.iter().map(JobSelector::reference);
        ListParams {
            all: !matches!(reach, Lookback::Unfinished),
            since: if let Lookback::Since(since) = reach { Some(since) } else { None },
            uid: if let [only] = self.users[..] { Some(only) } else { None },
            name: if let [only] = &self.names[..] { Some(only.clone()) } else { None },
            ids: Vec::from_iter(BTreeSet::from_iter(ids)),
        }
    }

    /// Fetches the matching jobs, without the state filter. Sorted by id, and within an array by index.
    pub fn fetch(
        &self,
        client: &Client,
        reach: Lookback,
        detail: Detail,
    ) -> anyhow::Result<Vec<Entry>> {
        let node = Rc::<str>::from(client.status()?.name);
        let mut found = BTreeMap::new();
        let mut keep = |job: Summary, report| {
            found.insert(
                job.reference(),
                Entry { job, report, folded: None, node: node.clone(), submitted: None },
            );
        };
        let sees_all = caller() == Uid::ROOT || self.users == [caller()];
        let wants_own = self.users.is_empty() || self.users.contains(&caller());
        let request = self.request(reach);
        if detail == Detail::Summaries || !sees_all {
            client.jobs(&request)?.into_iter().for_each(|job| keep(job, None));
        }
        if detail != Detail::Summaries && (sees_all || wants_own) {
            for mut report in client.reports(&request)? {
                if detail == Detail::Steps
                    && report.started_at.is_some()
                    && report.ended_at.is_none()
                {
                    report = client.report(report.id)?;
                }
                keep(report.summary(), Some(Box::new(report)));
            }
        }
        Ok(found.into_values().filter(|entry| self.admits(entry)).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn asks_only_for_the_ids_that_are_named() {
        let selection = Selection::of_picks(JobSelector::list("7_[1-2],5_3,7.0").unwrap());
        let asked: Vec<_> =
            selection.request(Lookback::Ever).ids.iter().map(ToString::to_string).collect();
        assert_eq!(asked, ["5_3", "7"]);
    }
}
