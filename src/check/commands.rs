//! The `doctor` and `verify` commands, and their text output.

use std::path::PathBuf;

use jobfence_cli::{Output, say, table};
use jobfence_types::config::Config;

use super::doctor::{Diagnosis, diagnose};
use super::finding::Grade;
use super::verify::{self, Mark, Scoreboard};

pub fn doctor(config: Config, out: Output) -> anyhow::Result<u8> {
    let diagnosis = diagnose(config)?;
    out.show(&diagnosis, diagnosis_text)?;
    Ok(u8::from(!diagnosis.ready))
}

pub fn verify(socket: Option<PathBuf>, with_gpu: bool, out: Output) -> anyhow::Result<u8> {
    let scoreboard = verify::verify(socket, with_gpu, say)?;
    out.show(&scoreboard, scoreboard_text)?;
    Ok(u8::from(!scoreboard.passed))
}

fn diagnosis_text(diagnosis: &Diagnosis) -> String {
    let mut rows = Vec::new();
    for (index, finding) in diagnosis.findings.iter().enumerate() {
        let grade = match finding.grade {
            Grade::Ok => "ok",
            Grade::Gap => "gap",
            Grade::Fail => "FAIL",
        };
        rows.push([grade.to_owned(), finding.check.to_owned(), finding.detail.clone()]);
        // Consecutive findings often share a fix, so print it only after the last of them.
        let next = diagnosis.findings.get(index + 1).and_then(|next| next.fix.as_ref());
        let fix = finding.fix.as_ref().filter(|fix| Some(*fix) != next);
        rows.extend(fix.map(|fix| [String::new(), String::new(), format!("fix: {fix}")]));
    }
    let minimum = diagnosis.minimum_level;
    let summary = if diagnosis.is_for_slurm {
        super::slurm_findings::verdict(&diagnosis.findings)
    } else if diagnosis.ready {
        format!("The daemon can run here at minimum_level = \"{minimum}\".")
    } else {
        format!(
            "The daemon takes no job here until each FAIL is fixed; minimum_level is \"{minimum}\". `jobfence run` uses what there is."
        )
    };
    format!("{}\n\nLevels: {}.\n{summary}", table(rows), diagnosis.enforcement)
}

fn scoreboard_text(board: &Scoreboard) -> String {
    let rows = board.checks.iter().map(|score| {
        let mark = match score.result {
            Mark::Pass => "pass",
            Mark::Fail => "FAIL",
            Mark::NotTried => "not tried",
        };
        [mark.to_owned(), score.check.to_owned(), score.evidence.clone()]
    });
    let [passed, failed, not_tried] = [Mark::Pass, Mark::Fail, Mark::NotTried]
        .map(|mark| board.checks.iter().filter(|score| score.result == mark).count());
    format!("{}\n\n{passed} passed, {failed} failed, {not_tried} not tried.", table(rows))
}
