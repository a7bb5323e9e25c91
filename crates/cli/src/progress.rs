//! The line on a terminal that counts an array's tasks while `wait` runs.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use super::client::Client;
use super::events::{EventStream, StreamItem};
use super::sweep;
use jobfence_types::{JobId, JobRef, State};

const REDRAW_INTERVAL: Duration = Duration::from_millis(200);
const ERASE_LINE: &str = "\r\x1b[K";

/// Returns once all tasks have ended, and says whether `name` is an array.
pub fn follow(name: JobRef, client: &Client) -> anyhow::Result<bool> {
    'connected: loop {
        // Open the stream first, so that no change is missed in between.
        let states_now = || {
            anyhow::Ok(BTreeMap::from_iter(
                client.results(name)?.iter().map(|task| (task.id, task.verdict.state)),
            ))
        };
        let known = states_now()?;
        if known.len() < 2 || known.values().all(|state| state.has_ended()) {
            return Ok(known.len() > 1);
        }
        let (mut events, mut states) =
            (EventStream::open(client, None, Some(name.job))?, states_now()?);
        let mut drawn_at = None;
        while !states.values().all(|state| state.has_ended()) {
            if drawn_at.is_none_or(|at: Instant| at.elapsed() >= REDRAW_INTERVAL) {
                draw(name, &states)?;
                drawn_at = Some(Instant::now());
            }
            match events.next(REDRAW_INTERVAL)? {
                StreamItem::Event(event) => {
                    states.extend(event.job().map(|task| (task.id, task.state)))
                }
                StreamItem::Nothing => {}
                StreamItem::HangUp => {
                    write!(io::stderr(), "{ERASE_LINE}")?;
                    continue 'connected;
                }
            }
        }
        write!(io::stderr(), "{ERASE_LINE}")?;
        return Ok(true);
    }
}

fn draw(name: JobRef, states: &BTreeMap<JobId, State>) -> io::Result<()> {
    let ended = states.values().filter(|state| state.has_ended()).count();
    let line = format!(
        "array {name}: {ended} of {} ended; {}",
        states.len(),
        sweep::counts(states.values().copied())
    );
    // A line that wraps could not be erased.
    let width =
        terminal_size::terminal_size_of(io::stderr()).map_or(80, |(width, _)| usize::from(width.0));
    write!(io::stderr(), "{ERASE_LINE}{line:.0$}", width.saturating_sub(1))
}
