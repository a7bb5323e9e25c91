//! `verify`: provoking accidents on this host, and keeping the score.

use std::path::PathBuf;

use serde::Serialize;

use super::drill_job::{Result, Stage, Stop};
use super::gpu_drills;

/// What goes wrong, and the function that provokes it and returns the evidence.
pub(super) type Drill = (&'static str, fn(&Stage) -> Result<String>);

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Mark {
    Pass,
    Fail,
    NotTried,
}

#[derive(Serialize)]
pub struct Score {
    pub drill: &'static str,
    pub result: Mark,
    pub evidence: String,
}

#[derive(Serialize)]
pub struct Scoreboard {
    /// No drill failed, and at least one was tried.
    pub passed: bool,
    pub drills: Vec<Score>,
}

pub fn verify(socket: Option<PathBuf>, progress: impl Fn(String)) -> Scoreboard {
    let (stage, all) = (Stage { socket }, gpu_drills::DRILLS);
    let run = |(index, &(drill, provoke)): (usize, &Drill)| {
        progress(format!("drill {} of {}: {drill}", index + 1, all.len()));
        let (result, evidence) = match provoke(&stage) {
            Ok(evidence) => (Mark::Pass, evidence),
            Err(Stop::Failed(evidence)) => (Mark::Fail, evidence),
            Err(Stop::NotTried(why)) => (Mark::NotTried, why),
        };
        Score { drill, result, evidence }
    };
    let drills: Vec<Score> = all.iter().enumerate().map(run).collect();
    let has = |mark| drills.iter().any(|score| score.result == mark);
    Scoreboard { passed: has(Mark::Pass) && !has(Mark::Fail), drills }
}
