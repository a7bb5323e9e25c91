//! `jobfence top`: the running jobs against their limits, and each GPU's shares.

use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::AsFd;

use nix::poll::PollFlags;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::termios::{LocalFlags, SetArg, Termios, tcgetattr, tcsetattr};

use super::args::TopArgs;
use super::client::Client;
use super::render::{Output, if_ours, table};
use jobfence_node::{GpuStatus, RunningJob};
use jobfence_server::api::Overview;
use jobfence_sys as sys;
use jobfence_types::{Bytes, Reading, Span, TimeLimit, printable};

const BAR: usize = 20;

pub fn top(args: TopArgs, client: &Client, out: Output) -> anyhow::Result<()> {
    let uid = args.user.map(super::jobs::uid_of).transpose()?;
    let look = || {
        let mut view: Overview = client.get("/v1/overview")?;
        view.jobs.retain(|running| uid.is_none_or(|uid| uid == running.job.uid));
        anyhow::Ok(view)
    };
    let first = look()?;
    if args.once || out.json || !io::stdout().is_terminal() {
        return out.show(&first, render);
    }
    // Read signals from a signalfd, so that the terminal is always restored before we exit.
    let wanted = SigSet::from_iter([
        Signal::SIGINT,
        Signal::SIGTERM,
        Signal::SIGHUP,
        Signal::SIGQUIT,
        Signal::SIGWINCH,
        Signal::SIGTSTP,
    ]);
    wanted.thread_block()?;
    let signals = SignalFd::with_flags(&wanted, SfdFlags::SFD_NONBLOCK)?;
    let (screen, mut text) = (Screen::open()?, render(&first));
    loop {
        screen.draw(&text)?;
        let keys = io::stdin();
        let mut sources = vec![(signals.as_fd(), PollFlags::POLLIN)];
        sources.extend(screen.saved.as_ref().map(|_| (keys.as_fd(), PollFlags::POLLIN)));
        let ready =
            sys::wait_for(&sources, args.every.0.max(std::time::Duration::from_millis(100)))?;
        let mut typed = [b'q'; 1];
        let has_quit =
            ready.get(1) == Some(&true) && (io::stdin().read(&mut typed)? == 0 || typed == [b'q']);
        let stays = |number: u32| [libc::SIGWINCH, libc::SIGTSTP].contains(&number.cast_signed());
        if has_quit || signals.read_signal()?.is_some_and(|info| !stays(info.ssi_signo)) {
            return Ok(());
        }
        // The daemon may be restarting.
        text = look().map_or_else(|error| printable(&format!("{error:#}")), |view| render(&view));
    }
}

/// The terminal's alternate screen, with canonical mode and echo off. Restored on drop.
struct Screen {
    saved: Option<Termios>,
}

impl Screen {
    fn open() -> io::Result<Self> {
        let screen = Self { saved: tcgetattr(io::stdin()).ok() };
        if let Some(mut modes) = screen.saved.clone() {
            modes.local_flags.remove(LocalFlags::ICANON | LocalFlags::ECHO);
            tcsetattr(io::stdin(), SetArg::TCSANOW, &modes)?;
        }
        // Switch to the alternate screen, hide the cursor, and turn off line wrapping.
        write!(io::stdout(), "\x1b[?1049h\x1b[?25l\x1b[?7l").map(|()| screen)
    }

    fn draw(&self, text: &str) -> io::Result<()> {
        let rows =
            terminal_size::terminal_size().map_or(24, |(_, rows)| usize::from(rows.0)).max(2);
        let hidden = text.lines().count().saturating_sub(rows - 1);
        let shown: String =
            text.lines().take(rows - 1).flat_map(|line| [line, "\x1b[K\n"]).collect();
        let foot =
            if hidden > 0 { format!("{hidden} more lines; q quits") } else { "q quits".to_owned() };
        write!(io::stdout(), "\x1b[H{shown}\x1b[2m{foot}\x1b[0m\x1b[J")
            .and_then(|()| io::stdout().flush())
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let left = write!(io::stdout(), "\x1b[?7h\x1b[?25h\x1b[?1049l")
            .and_then(|()| io::stdout().flush());
        let restored =
            self.saved.iter().try_for_each(|modes| tcsetattr(io::stdin(), SetArg::TCSANOW, modes));
        if let Err(error) = left.and(restored.map_err(Into::into)) {
            super::say(format!("cannot restore the terminal (`reset` will): {error}"));
        }
    }
}

fn percent(part: Option<f64>) -> String {
    part.map_or("-".to_owned(), |part| format!("{:.0}%", part * 100.0))
}

fn against(used: Option<u64>, limit: Bytes) -> String {
    let part = used.map(|used| format!(" {}", percent(Some(used as f64 / limit.0.max(1) as f64))));
    format!(
        "{} / {limit}{}",
        used.map_or("-".to_owned(), |used| Bytes(used).to_string()),
        part.unwrap_or_default()
    )
}

fn render(Overview { node, jobs, gpus }: &Overview) -> String {
    let readings = || jobs.iter().flat_map(|job| &job.reading);
    let drain = node.drain.as_ref().map(|drain| format!(" ({})", printable(&drain.reason)));
    let mut parts = vec![format!(
        "{}: {}{}, {} running, {} pending\nCPUs: {:.1} busy, {} of {} taken    memory: {} held, {} of {} taken",
        printable(&node.name),
        node.state,
        drain.unwrap_or_default(),
        node.running_jobs,
        node.pending_jobs,
        readings().fold(0.0, |sum, now| sum + now.cpus_busy),
        node.cpus.count() - node.free_cpus.count(),
        node.cpus.count(),
        Bytes(readings().map(Reading::held_bytes).sum()),
        Bytes(node.allocated_memory_bytes()),
        Bytes(node.memory_bytes),
    )];
    parts.extend(
        (!gpus.is_empty()).then(|| table(gpus.iter().flat_map(|card| card_rows(card, jobs)))),
    );
    let mut busiest: Vec<&RunningJob> = jobs.iter().collect();
    let busy = |job: &RunningJob| job.reading.as_ref().map_or(0.0, |now| now.cpus_busy);
    busiest.sort_by(|a, b| busy(b).total_cmp(&busy(a)));
    let header =
        ["JOB", "USER", "STATE", "CPUS", "MEMORY", "PIDS", "TIME", "NAME"].map(str::to_owned);
    parts.push(table([header].into_iter().chain(busiest.into_iter().map(job_row))));
    parts.join("\n\n")
}

fn job_row(RunningJob { job, allocation, reading, .. }: &RunningJob) -> [String; 8] {
    let (asked, now) = (&job.requested, reading.as_ref());
    let known = |figure: Option<String>| figure.unwrap_or_else(|| "-".to_owned());
    [
        job.reference().to_string(),
        job.user.clone(),
        job.state.to_string(),
        if_ours(
            asked,
            format!(
                "{} / {}",
                known(now.map(|now| format!("{:.2}", now.cpus_busy))),
                allocation.cpus_of(asked)
            ),
        ),
        if_ours(asked, against(now.map(Reading::held_bytes), asked.memory_bytes)),
        if_ours(asked, format!("{} / {}", known(now.map(|now| now.pids.to_string())), asked.pids)),
        format!(
            "{} / {}",
            Span::coarse(job.elapsed_seconds),
            TimeLimit::from_seconds(asked.time_limit_seconds)
        ),
        job.name.clone(),
    ]
}

/// `#` is in use, `=` is given to jobs and unused, and `.` is free.
fn bar(used: u64, given: u64, all: u64) -> String {
    let cells = |bytes: u64| {
        usize::try_from(bytes.saturating_mul(BAR as u64).div_ceil(all.max(1))).unwrap_or(BAR)
    };
    let (used, given) = (cells(used), cells(given));
    let cell = |place| {
        if place < used {
            '#'
        } else if place < given {
            '='
        } else {
            '.'
        }
    };
    format!("[{}]", (0..BAR).map(cell).collect::<String>())
}

fn card_rows(card: &GpuStatus, jobs: &[RunningJob]) -> Vec<[String; 5]> {
    let (gpu, sensors) = (&card.gpu, &card.sensors);
    let heat = sensors.celsius.map(|celsius| format!("{celsius} C")).into_iter();
    let rest = heat.chain(sensors.watts.map(|watts| format!("{watts:.0} W")));
    let rest = rest
        .chain([gpu.name.clone()])
        .chain(card.reason.as_ref().map(|why| format!("withheld: {why}")));
    // An idle card reports a few MiB in use, which should not fill a cell of the bar.
    let used =
        if card.used_memory_bytes < gpu.memory_bytes.0 / 200 { 0 } else { card.used_memory_bytes };
    let mut rows = vec![[
        format!("GPU {}", gpu.minor),
        bar(used, card.allocated_memory().0, gpu.memory_bytes.0),
        against(Some(card.used_memory_bytes), gpu.memory_bytes),
        format!("{} busy", percent(sensors.utilization)),
        rest.collect::<Vec<_>>().join(", "),
    ]];
    for running in
        jobs.iter().filter(|job| job.allocation.gpus.iter().any(|own| own.uuid == gpu.uuid))
    {
        let (got, now) = (&running.allocation, running.reading.as_ref());
        let (held, limit) =
            (now.and_then(|now| now.gpu_memory_bytes), got.gpu_memory().unwrap_or_default());
        let what = match (got.slices.first(), got.gpu_memory_bytes, got.gpus.len()) {
            (Some(slice), ..) => format!("{} of {}", got.slices.len(), slice.profile),
            (None, Some(_), _) => "a share".to_owned(),
            (None, None, 1) => "the card".to_owned(),
            (None, None, count) => format!("{count} cards together"),
        };
        rows.push([
            format!("  job {}", running.job.reference()),
            bar(held.unwrap_or_default(), limit.0, limit.0),
            against(held, limit),
            format!("{} busy", percent(now.and_then(|now| now.gpu_utilization))),
            format!("{}, {what}", running.job.user),
        ]);
    }
    rows
}
