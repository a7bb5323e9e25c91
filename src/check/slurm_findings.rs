//! `doctor`'s findings on a node that is, or is to be, under Slurm.

use super::finding::{Finding, Grade};
use jobfence_node::{Gap, Severity};
use jobfence_slurmd::Inspection;

pub fn slurm_findings(inspection: &anyhow::Result<Inspection>) -> Vec<Finding> {
    match inspection {
        Ok(inspection) => {
            let (probes, gaps) = inspection.probe();
            probes.into_iter().map(Finding::from).chain(gaps.iter().map(setting)).collect()
        }
        Err(error) => vec![Finding::lacking(
            "controller",
            Grade::Fail,
            format!("{error:#}"),
            "correct that; slurm.md in the manual has the flags and files that a node needs",
        )],
    }
}

/// Never advises changing the setting, since it applies to the whole cluster and jobs depend on it.
fn setting(gap: &Gap) -> Finding {
    let (grade, fix) = match gap.severity {
        Severity::Warning => (Grade::Gap, None),
        Severity::Drain => {
            (Grade::Fail, Some("keep slurmd on this node; jobfence would keep it drained"))
        }
        Severity::Fatal => {
            (Grade::Fail, Some("keep slurmd on this node; the daemon would not start"))
        }
    };
    Finding { check: "setting", grade, detail: gap.to_string(), fix: fix.map(str::to_owned) }
}

/// The last lines of `doctor`.
pub fn verdict(findings: &[Finding]) -> String {
    let list =
        |lines: Vec<String>| String::from_iter(lines.into_iter().map(|line| format!("\n- {line}")));
    let describe = |it: &Finding| match it.check {
        "setting" | "controller" | "slurmctld" => it.detail.clone(),
        check => format!("{check}: {}", it.detail),
    };
    let broken = Vec::from_iter(findings.iter().filter(|it| it.grade == Grade::Fail).map(describe));
    let duties = findings.iter().filter(|it| it.check == jobfence_slurmd::AT_THE_SWITCH);
    let duties = Vec::from_iter(duties.filter_map(|it| it.fix.clone()));
    match (broken.is_empty(), duties.is_empty()) {
        (false, _) => format!("Not safe to switch from slurmd. This would break:{}", list(broken)),
        (true, false) => format!("Safe to switch from slurmd, if you then also:{}", list(duties)),
        (true, true) => "Safe to switch from slurmd.".to_owned(),
    }
}
