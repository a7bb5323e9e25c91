//! Formats API responses as text. Every line is escaped, since users choose much of the text.

use std::io::{self, Write};

use jiff::Timestamp;
use serde::Serialize;

use super::figures::{self, if_measured};
use jobfence_node::{Drain, DrainCause, Status};
use jobfence_types::config::Changes;
use jobfence_types::{
    Bytes, CpuRequest, Event, Happening, JobResult, Report, Request, Span, TimeLimit, printable,
};

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    pub fn show<T: Serialize + ?Sized>(
        self,
        value: &T,
        for_people: impl FnOnce(&T) -> String,
    ) -> anyhow::Result<()> {
        Ok(print(&if self.json {
            serde_json::to_string_pretty(value)?
        } else {
            for_people(value)
        })?)
    }

    /// Prints the result of a successful action, but only with `--json`.
    pub fn confirm(self, value: &impl Serialize) -> anyhow::Result<()> {
        if self.json { self.show(value, |_| String::new()) } else { Ok(()) }
    }
}

pub fn print(text: &str) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

pub fn changes(Changes { applied, need_restart }: &Changes) -> String {
    let lists = [("applied", applied), ("not applied until a restart", need_restart)];
    let lines = lists.into_iter().filter(|(_, keys)| !keys.is_empty());
    let lines = Vec::from_iter(lines.map(|(what, keys)| format!("{what}: {}", keys.join(", "))));
    if lines.is_empty() { "no key has changed".to_owned() } else { lines.join("\n") }
}

/// Pads each column but the last to its widest cell.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<[String; N]> =
        rows.into_iter().map(|row| row.map(|cell| printable(&cell))).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells =
            row.iter().zip(widths).take(N - 1).map(|(cell, width)| format!("{cell:width$}  "));
        cells.chain(row.last().cloned()).collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

fn labelled(rows: Vec<(&str, Option<String>)>) -> String {
    table(rows.into_iter().filter_map(|(label, value)| Some([label.to_owned(), value?])))
}

pub fn time(at: Timestamp) -> String {
    at.to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S %Z").to_string()
}

/// As in `in 5m`, which needs no time zone.
pub fn time_from_now(at: Timestamp) -> String {
    match at.duration_since(Timestamp::now()).as_secs_f64() {
        ..1.0 => "at any moment".to_owned(),
        left @ ..60.0 => format!("in {}", Span::coarse(left)),
        left => format!("in {}", Span::coarse((left / 60.0).round() * 60.0)),
    }
}

pub fn seconds(count: f64) -> String {
    if count < 60.0 { format!("{count:.2}s") } else { Span::coarse(count).to_string() }
}

pub fn cpus(request: &CpuRequest) -> String {
    match request {
        CpuRequest::Share { cpus } => format!("{cpus} shared"),
        _ => request.share().map_or("any".to_owned(), |cpus| cpus.to_string()),
    }
}

pub fn gpu_request(request: &Request) -> Option<String> {
    request
        .gpu_share
        .map(|share| share.to_string())
        .or(request.gpus.as_ref().map(ToString::to_string))
}

pub fn ending(job: &Report) -> String {
    result(&job.result())
}

pub fn result(JobResult { reference, verdict, .. }: &JobResult) -> String {
    printable(&format!("job {reference} {}: {}", verdict.state, verdict.reason))
}

/// `own_rows` come before those of its files.
pub fn report(job: &Report, own_rows: Vec<(&str, Option<String>)>) -> String {
    let (verdict, usage, asked) = (&job.verdict, &job.usage, &job.requested);
    let status = verdict
        .exit_code
        .map(|code| format!(" (exit code {code})"))
        .or(verdict.signal.map(|signal| format!(" ({signal})")));
    let allocation = job.allocation.as_ref();
    let mut rows = vec![
        ("job", Some(format!("{} ({}) of {}", job.reference(), job.name, job.user))),
        ("own id", job.queue.array.map(|_| job.id.to_string())),
        ("state", Some(format!("{}{}", verdict.state, status.unwrap_or_default()))),
        ("reason", Some(verdict.reason.clone())),
    ];
    let notes = job.notes.iter().filter(|note| !verdict.reason.contains(*note));
    rows.extend(notes.map(|note| ("note", Some(note.clone()))));
    rows.extend([
        ("attempt", (job.attempt > 1).then(|| job.attempt.to_string())),
        ("submitted", Some(time(job.submitted_at))),
        (
            "should start",
            job.pending_reason.as_ref().and_then(|it| it.expected_start).map(time_from_now),
        ),
        ("started", job.started_at.map(time)),
        ("ended", job.ended_at.map(time)),
        ("suspended", (usage.suspended_seconds > 0.0).then(|| seconds(usage.suspended_seconds))),
    ]);
    rows.extend(own_rows);
    rows.extend([
        ("output", job.output.as_ref().map(ToString::to_string)),
        ("error", job.error.as_ref().filter(|_| job.error != job.output).map(ToString::to_string)),
        (
            "CPUs",
            allocation.filter(|_| !asked.borrows_cgroups).map(|got| {
                format!("{} ({})", got.cpus, if got.exclusive { "its own" } else { "shared" })
            }),
        ),
        ("held at", allocation.map(|_| job.enforcement.to_string())),
    ]);
    let cards = allocation.iter().flat_map(|allocation| &allocation.gpus);
    rows.extend(
        cards.map(|gpu| ("GPU", Some(format!("{} ({}, {})", gpu.minor, gpu.name, gpu.uuid)))),
    );
    let slices = allocation.iter().flat_map(|allocation| &allocation.slices);
    rows.extend(slices.map(|slice| {
        ("slice", Some(format!("{} ({}, {})", slice.profile, slice.memory_bytes, slice.uuid)))
    }));
    rows.push((
        "share",
        allocation.and_then(|got| {
            Some(format!(
                "{}, {} MPS",
                Bytes(got.gpu_memory_bytes?),
                if got.mps { "with" } else { "without" }
            ))
        }),
    ));
    rows.push(("comment", job.queue.comment.clone().filter(|_| asked.borrows_cgroups)));
    rows.extend(job.borrowed_cgroups.iter().map(|it| ("container", Some(it.name.clone()))));
    let further = job.steps.iter().skip(1);
    rows.extend(further.map(|step| {
        let (state, reason) = (step.verdict.state, &step.verdict.reason);
        let used = step.tasks.as_ref().filter(|_| state.has_ended()).map(|tasks| {
            let cpu = seconds(tasks.cpu_microseconds.total as f64 / 1e6);
            // A step that ended before its first sample has no figure for memory.
            match Bytes(tasks.memory_peak_bytes.most) {
                Bytes(0) => format!(" [{cpu} of CPU]"),
                peak => format!(" [{cpu} of CPU; its largest task peaked at {peak}]"),
            }
        });
        let used = used.unwrap_or_default();
        ("step", Some(format!("{} ({}) {state}: {reason}{used}", step.id, step.name)))
    }));

    let percent = |ratio: Option<f64>| {
        ratio
            .filter(|_| allocation.is_some())
            .map(|ratio| format!("{:.0}%", ratio * 100.0))
            .unwrap_or_default()
    };
    let used = |text: String| if allocation.is_some() { text } else { "-".to_owned() };
    let memory = figures::memory(usage);
    let hit = if usage.pids_limit_hit { ", and the limit was hit" } else { "" };
    let swap = [
        "swap".into(),
        asked.swap_bytes.to_string(),
        String::new(),
        used(if_measured(usage.memory_peak_bytes.0 > 0, format!("{} peak", usage.swap_peak_bytes))),
    ];
    let peaks = [
        (usage.scratch_disk_peak_bytes, "on disk"),
        (usage.scratch_memory_peak_bytes, "in memory"),
    ];
    let peaks =
        peaks.iter().filter(|(peak, _)| peak.0 > 0).map(|(peak, place)| format!("{peak} {place}"));
    let peaks = peaks.collect::<Vec<_>>().join(" and ");
    let scratch = (asked.tmp_bytes.0 > 0 || !peaks.is_empty()).then(|| {
        let size = if asked.tmp_bytes.0 > 0 { asked.tmp_bytes.to_string() } else { String::new() };
        let seen =
            if peaks.is_empty() { peaks } else { format!("{peaks}, the most that was seen") };
        ["scratch".into(), size, String::new(), used(seen)]
    });
    let gpus = gpu_request(asked).map(|wanted| {
        let gpu = usage.gpu.clone().unwrap_or_default();
        let unwatched = (gpu.unwatched_seconds > 0.0)
            .then(|| format!("; unwatched for {}", seconds(gpu.unwatched_seconds)));
        let detail = figures::gpu_memory(&gpu) + &unwatched.unwrap_or_default();
        ["GPUs".into(), wanted, percent(gpu.utilization), used(detail)]
    });
    let against = [
        ["", "ASKED", "USED", ""].map(str::to_owned),
        [
            "memory".into(),
            asked.memory_bytes.to_string(),
            percent(job.efficiency.memory),
            used(memory),
        ],
        [
            "CPUs".into(),
            cpus(&asked.cpu),
            percent(job.efficiency.cpu),
            used(if_measured(
                usage.has_cpu_time(),
                format!("{} of CPU time", seconds(usage.clocked_cpu_seconds())),
            )),
        ],
        [
            "time".into(),
            TimeLimit::from_seconds(asked.time_limit_seconds).to_string(),
            percent(job.efficiency.time),
            used(seconds(usage.elapsed_seconds)),
        ],
        [
            "processes".into(),
            asked.pids.to_string(),
            String::new(),
            used(if_measured(usage.pids_peak > 0, format!("{} peak{hit}", usage.pids_peak))),
        ],
        [
            "disk".into(),
            String::new(),
            String::new(),
            used(if_measured(
                usage.has_cpu_time(),
                format!("{} read, {} written", usage.io_read_bytes, usage.io_write_bytes),
            )),
        ],
    ];
    format!(
        "{}\n\n{}{}",
        labelled(rows),
        table(
            against
                .into_iter()
                .filter(|[name, ..]| !asked.borrows_cgroups || ["", "time"].contains(&&**name))
                .chain(scratch)
                .chain(gpus)
                .chain((asked.swap_bytes.0 > 0).then_some(swap))
        ),
        next_time(job)
    )
}

fn next_time(job: &Report) -> String {
    let lines = super::advice::advice(job);
    if lines.is_empty() {
        String::new()
    } else {
        format!("\n\nNext time, ask for\n  {}", lines.join("\n  "))
    }
}

/// For a figure that a container runtime keeps, if the job borrows its cgroups.
pub fn if_ours(asked: &Request, figure: String) -> String {
    if asked.borrows_cgroups { "-".to_owned() } else { figure }
}

pub fn event(event: &Event) -> String {
    let what = match &event.what {
        Happening::Job { job, verdict } => {
            format!("job {} {}: {}", job.reference(), job.state, verdict.reason)
        }
        Happening::Drained { by, reason } => format!("node drained by uid {by}: {reason}"),
        Happening::Gpu { uuid, withdrawn: Some(reason) } => format!("{uuid} withdrawn: {reason}"),
        Happening::Gpu { uuid, withdrawn: None } => format!("{uuid} restored"),
        Happening::Resumed { by } => format!("node resumed by uid {by}"),
    };
    printable(&format!("{}  {}  {what}", event.cursor, time(event.time)))
}

pub fn node(node: &Status) -> String {
    let numa = node
        .numa_nodes
        .iter()
        .map(|numa| format!("{} cores on node {}", numa.cores.len(), numa.id));
    let free =
        if node.free_cpus.is_empty() { "none".to_owned() } else { node.free_cpus.to_string() };
    let memory = [node.memory_bytes, node.free_memory_bytes, node.reserved_memory_bytes].map(Bytes);
    let drains = node.drains.iter().map(|drain| ("drain", Some(drained(drain))));
    let head = [
        ("node", Some(format!("{} (jobfence {})", node.name, node.version))),
        ("state", Some(node.state.to_string())),
    ];
    let rest = [
        ("jobs", Some(format!("{} running, {} pending", node.running_jobs, node.pending_jobs))),
        ("CPUs", Some(format!("{} (free: {free})", node.cpus))),
        ("features", Some(node.features.join(", ")).filter(|all| !all.is_empty())),
        ("NUMA", Some(numa.collect::<Vec<_>>().join(", "))),
        (
            "memory",
            Some(format!("{} ({} free); the node keeps {}", memory[0], memory[1], memory[2])),
        ),
        (
            "withheld",
            (node.withheld_memory_reason.as_ref())
                .map(|why| format!("{} of that, since {why}", Bytes(node.withheld_memory_bytes))),
        ),
        (
            "huge pages",
            (node.huge_pages_bytes > 0).then(|| format!("{} more", Bytes(node.huge_pages_bytes))),
        ),
        (
            "scratch",
            (node.disk_scratch_bytes > 0)
                .then(|| format!("{} on disk, for --tmp", Bytes(node.disk_scratch_bytes))),
        ),
        ("levels", Some(node.enforcement.to_string())),
    ];
    labelled(head.into_iter().chain(drains).chain(rest).collect())
}

fn drained(drain: &Drain) -> String {
    let who = match drain.cause {
        DrainCause::Down | DrainCause::Admin => format!("by uid {}", drain.by),
        DrainCause::Hook | DrainCause::DamagedJournal => {
            "by the node, until `jobfence resume`".to_owned()
        }
        _ => "by the node, while this lasts".to_owned(),
    };
    format!("{} ({who}, {})", drain.reason, time(drain.since))
}
