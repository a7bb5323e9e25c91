//! Decides the order in which a group of processes gets SIGTERM, once each.
//!
//! A program that checkpoints on SIGTERM needs its workers and the reader of its output until it is done. So
//! their SIGTERM is delayed, and processes that a handler starts later get none.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::member::{Member, Pipe};
use jobfence_types::Signal;

/// Who gets SIGTERM first.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum TermOrder {
    /// Each task and, if it is a shell, the programs that the shell runs.
    Programs,
    /// Each task alone, as under slurmd.
    Tasks,
    Everyone,
}

pub struct Termination {
    first: TermOrder,
    members: BTreeMap<Pid, Member>,
    /// The processes that have not been sent SIGTERM yet.
    pending: BTreeSet<Pid>,
    /// The processes that read the output of a process with a SIGTERM handler, and exit at EOF.
    readers: BTreeSet<Pid>,
}

impl Termination {
    pub fn new(first: TermOrder, members: Vec<Member>) -> Self {
        let readers = if first == TermOrder::Everyone { [].into() } else { readers(&members) };
        let members: BTreeMap<_, _> = members.into_iter().map(|one| (one.pid, one)).collect();
        let mut pending: BTreeSet<Pid> = members.keys().copied().collect();
        if first == TermOrder::Tasks {
            // Slurm's srun answers SIGTERM by killing its step, whose tasks have their own grace.
            pending.retain(|pid| {
                members[pid].program != "srun" || !members.contains_key(&members[pid].parent)
            });
        }
        if first == TermOrder::Programs {
            let parents = members.values().filter_map(|member| members.get(&member.parent));
            for timeout in parents.filter(|parent| parent.is_timeout()) {
                pending.remove(&timeout.pid);
            }
        }
        Self { first, members, pending, readers }
    }

    /// Exempts these processes from SIGTERM.
    pub fn spare(&mut self, pids: impl IntoIterator<Item = Pid>) {
        for pid in pids {
            self.pending.remove(&pid);
        }
    }

    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.members.values()
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Sends SIGTERM to the processes that are due or, with `is_overdue`, to all remaining ones.
    pub fn advance(&mut self, is_overdue: bool) -> io::Result<()> {
        for pid in if is_overdue { self.pending.clone() } else { self.due(Member::is_alive) } {
            self.pending.remove(&pid);
            self.members[&pid].signal(Signal::TERM)?;
        }
        Ok(())
    }

    pub fn next_to_signal(&self) -> impl Iterator<Item = &Member> {
        self.due(Member::is_alive).into_iter().map(|pid| &self.members[&pid])
    }

    /// The due processes with a handler whose shell has a trap, which may forward SIGTERM as `kill $!` does.
    /// A shell with job control would notice that they are stopped, so its children are left out.
    pub fn due_under_shell_trap(&self) -> Vec<Member> {
        let hearing = self.due(Member::is_alive);
        self.with_trap_above(&hearing).cloned().collect()
    }

    fn with_trap_above<'a>(&'a self, due: &'a BTreeSet<Pid>) -> impl Iterator<Item = &'a Member> {
        let has_handler = |member: &&Member| member.handles(Signal::TERM) && !member.is_stopped;
        due.iter().map(|pid| &self.members[pid]).filter(has_handler).filter(move |member| {
            let parent = |child: &&Member| self.members.get(&child.parent);
            (std::iter::successors(parent(member), parent).take(self.members.len()))
                .take_while(|above| above.is_shell() && above.group == member.group)
                .any(|shell| has_handler(&shell) && due.contains(&shell.pid))
        })
    }

    fn due(&self, is_alive: impl Fn(&Member) -> bool) -> BTreeSet<Pid> {
        let mut waits_below = BTreeMap::new();
        let mut holds_up = |parent: &Member| {
            *waits_below.entry(parent.pid).or_insert_with(|| {
                let goes_first = match self.first {
                    TermOrder::Programs => !parent.is_shell() && !parent.is_timeout(),
                    TermOrder::Tasks => true,
                    TermOrder::Everyone => false,
                };
                goes_first && is_alive(parent)
            })
        };
        let parent = |child: &&Member| self.members.get(&child.parent);
        let mut due = &self.pending - &self.readers;
        due.retain(|pid| {
            // Bounded, since pid reuse during the scan could create a cycle of parents.
            let ancestors = std::iter::successors(parent(&&self.members[pid]), parent);
            !ancestors.take(self.members.len()).any(&mut holds_up)
        });
        due
    }
}

/// Finds pipe readers such as `tee` in `train | tee log`, whose death would break the pipe for `train`'s handler.
fn readers(members: &[Member]) -> BTreeSet<Pid> {
    let (handling, mut plain): (Vec<_>, Vec<_>) =
        members.iter().partition(|member| member.may_save_on_term());
    let mut in_use: BTreeSet<Pipe> =
        handling.iter().flat_map(|member| &member.outputs).copied().collect();
    let mut found = BTreeSet::new();
    loop {
        let reads = |member: &mut &Member| member.stdin.is_some_and(|pipe| in_use.contains(&pipe));
        let next: Vec<_> = plain.extract_if(.., reads).collect();
        if next.is_empty() {
            return found;
        }
        found.extend(next.iter().map(|member| member.pid));
        in_use.extend(next.iter().flat_map(|member| &member.outputs));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn member(pid: i32, parent: i32, program: &str) -> Member {
        Member {
            pid: Pid::from_raw(pid),
            parent: Pid::from_raw(parent),
            group: Pid::from_raw(2),
            start_ticks: 0,
            program: program.to_owned(),
            is_stopped: false,
            handlers: if program == "python3" { 1 << (libc::SIGTERM - 1) } else { 0 },
            stdin: None,
            outputs: Vec::new(),
        }
    }

    fn due(first: TermOrder, members: &[Member], ended: &[i32]) -> Vec<i32> {
        let mut termination = Termination::new(first, members.to_vec());
        termination.spare(ended.iter().copied().map(Pid::from_raw));
        let due = termination.due(|member| !ended.contains(&member.pid.as_raw()));
        due.into_iter().map(Pid::as_raw).collect()
    }

    #[test]
    fn workers_wait_for_their_program() {
        let job = [
            member(2, 1, "bash"),
            member(3, 2, "zsh-5.9"),
            member(4, 3, "python3"),
            member(5, 4, "dash"),
            member(6, 5, "ffmpeg"),
            member(7, 1, "orphan"),
            member(8, 2, "srun"),
        ];
        assert_eq!(due(TermOrder::Programs, &job, &[]), [2, 3, 4, 7, 8]);
        assert_eq!(due(TermOrder::Programs, &job, &[2, 3, 7, 8]), [4]);
        assert_eq!(due(TermOrder::Programs, &job, &[2, 3, 4, 7, 8]), [5, 6]);
        assert_eq!(due(TermOrder::Tasks, &job, &[]), [2, 7]);
        assert_eq!(due(TermOrder::Tasks, &job, &[2, 7]), [3]);
        assert_eq!(due(TermOrder::Everyone, &job, &[]).len(), job.len());
    }

    #[test]
    fn only_a_handler_below_a_trap_could_hear_it_twice() {
        let trapping = |pid| Member { handlers: u64::MAX, ..member(pid, 1, "bash") };
        let job = vec![
            trapping(2),
            member(3, 2, "python3"),
            member(4, 3, "python3"),
            member(5, 2, "sleep"),
            Member { group: Pid::from_raw(6), ..member(6, 2, "python3") },
            member(7, 1, "bash"),
            member(8, 7, "python3"),
        ];
        let termination = Termination::new(TermOrder::Programs, job);
        let due = termination.due(|_| true);
        let found = termination.with_trap_above(&due).map(|member| member.pid.as_raw());
        assert_eq!(Vec::from_iter(found), [3]);
    }

    #[test]
    fn a_pipeline_stays_whole_behind_a_handler() {
        let piped = |pid, program, stdin, stdout| Member {
            stdin,
            outputs: vec![stdout],
            ..member(pid, 1, program)
        };
        let pipeline = |second| {
            [
                piped(2, "cat", None, 10),
                piped(3, second, Some(10), 11),
                piped(4, "grep", Some(11), 12),
                piped(5, "tee", Some(12), 13),
            ]
        };
        assert_eq!(due(TermOrder::Programs, &pipeline("python3"), &[]), [2, 3]);
        assert_eq!(due(TermOrder::Programs, &pipeline("cut"), &[]), [2, 3, 4, 5]);
    }
}
