//! The time window of `sacct`, and which jobs fall in it.

use anyhow::{Context, ensure};
use jiff::Timestamp;

use crate::slurm::getopt::ParsedArgs;
use crate::slurm::moment::{DateBias, Moment};
use crate::slurm::view::selection::{Lookback, Selection};
use crate::slurm::view::states;
use jobfence_types::{State, Summary};

pub struct Window {
    start: Option<Timestamp>,
    end: Option<Timestamp>,
    /// Whether `--starttime` or `--endtime` was given. If not, `--state=RUNNING` means running now.
    is_given: bool,
}

impl Window {
    pub fn new(given: &ParsedArgs, selection: &Selection) -> anyhow::Result<Self> {
        let read = |long| {
            let Some(text) = given.value::<String>(long)? else { return Ok(None) };
            let moment = Moment::read(&text, DateBias::Back);
            anyhow::Ok(Some(moment.with_context(|| format!("invalid --{long} {text:?}"))?.0))
        };
        let (start, end) = (read("starttime")?, read("endtime")?);
        let is_given = start.or(end).is_some();
        let midnight = Moment::read("today", DateBias::Back)?.0;
        let start = start.or(selection.picks.is_empty().then_some(midnight));
        if let Some(start) = start {
            let end = end.unwrap_or_else(Timestamp::now);
            let [start, end] = [start, end].map(Moment);
            ensure!(start <= end, "the period starts at {start}, after its end at {end}");
        }
        Ok(Self { start, end, is_given })
    }

    pub fn reach(&self) -> Lookback {
        self.start.map_or(Lookback::Ever, Lookback::Since)
    }

    /// Whether the interval overlaps the window, in whole seconds as displayed. `until` is `None` if still open.
    fn meets(&self, from: Option<Timestamp>, until: Option<Timestamp>) -> bool {
        let is_ordered = |(a, b): (Timestamp, Timestamp)| a.as_second() <= b.as_second();
        from.is_some()
            && from.zip(self.end).is_none_or(is_ordered)
            && self.start.zip(until).is_none_or(is_ordered)
    }

    pub fn admits(&self, job: &Summary, states: Option<&[State]>) -> bool {
        let was_in = |state: &State| match state {
            State::Pending if self.is_given => {
                self.meets(job.submitted_at, job.started_at.or(job.ended_at))
            }
            State::Running if self.is_given => self.meets(job.started_at, job.ended_at),
            _ => {
                *state == states::accounted(job.state)
                    && self.meets(job.ended_at.or(job.submitted_at), job.ended_at)
            }
        };
        states
            .map_or(self.meets(job.submitted_at, job.ended_at), |states| states.iter().any(was_in))
    }
}
