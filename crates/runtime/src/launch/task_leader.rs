//! The task leader, which starts and waits for the tasks of a step. It runs inside the fence, as the job's user.
//!
//! The tasks are its children and stay in its process group, which is how the supervisor finds them.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Context;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use nix::unistd::Pid;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, ChildStdin};
use tokio::sync::mpsc;

use super::create_output;
use crate::fence::{Member, TermOrder, Termination, family};
use jobfence_sys as sys;
use jobfence_types::{CpuSet, OsText, OutputNames, Ranks};

pub const RANKS_ROLE: &str = "lead-tasks";
pub const TASK_ROLE: &str = "become-task";
/// Grace period for the other tasks, once one has failed with `kill_on_bad_exit`.
const GRACE: Duration = Duration::from_secs(30);
/// A longer line is cut into labelled pieces.
const MAX_LINE: usize = 16 * 1024;

/// Where one of a task's standard streams is connected.
enum Place {
    Step,
    File(OsText),
}

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_default()
}

fn place(pattern: Option<&OsText>, rank: u32) -> Place {
    let Some(pattern) = pattern else { return Place::Step };
    let word = pattern.to_string().to_ascii_lowercase();
    if word == "all" || word.parse() == Ok(rank) {
        return Place::Step;
    } else if word == "none" || word.parse::<u32>().is_ok() {
        return Place::File("/dev/null".into());
    }
    let [name, user, node] = ["SLURM_JOB_NAME", "SLURM_JOB_USER", "SLURMD_NODENAME"].map(variable);
    let array = variable("SLURM_ARRAY_JOB_ID")
        .parse()
        .ok()
        .zip(variable("SLURM_ARRAY_TASK_ID").parse().ok());
    let (job, step) =
        (variable("SLURM_JOB_ID").parse().unwrap_or(0), variable("SLURM_STEP_ID").parse().ok());
    let names = OutputNames {
        job,
        name: &name,
        user: &user,
        node: &node,
        array,
        step,
        node_index: 0,
        task: rank,
    };
    Place::File(names.expand(pattern))
}

struct Task {
    command: Command,
    /// Stdout and stderr.
    outputs: [File; 2],
    reads_our_stdin: bool,
}

impl Task {
    fn prepare(ranks: &Ranks, argv: &[OsString], rank: u32) -> anyhow::Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        command
            .arg(TASK_ROLE)
            .args(argv)
            .envs(["SLURM_PROCID", "SLURM_LOCALID"].map(|name| (name, rank.to_string())));
        if let Some(each) = ranks.gpus_each.filter(|each| *each > 0) {
            let all = variable("CUDA_VISIBLE_DEVICES");
            let own =
                all.split(',').cycle().skip(rank.saturating_mul(each) as usize).take(each as usize);
            command.env("CUDA_VISIBLE_DEVICES", own.collect::<Vec<_>>().join(","));
        }
        let open =
            |pattern: Option<&OsText>, ours: std::os::fd::BorrowedFd| match place(pattern, rank) {
                Place::Step => Ok(File::from(ours.try_clone_to_owned()?)),
                Place::File(path) => create_output(&path, ranks.append)
                    .with_context(|| format!("cannot open the output file {path}")),
            };
        let outputs = [
            open(ranks.output.as_ref(), io::stdout().as_fd())?,
            open(ranks.error.as_ref().or(ranks.output.as_ref()), io::stderr().as_fd())?,
        ];
        let input = place(ranks.input.as_ref(), rank);
        if let Place::File(path) = &input {
            command.stdin(
                File::open(path.as_path())
                    .with_context(|| format!("cannot open the input file {path}"))?,
            );
        }
        let [output, error] = outputs.each_ref().map(|file| file.try_clone().map(Stdio::from));
        if ranks.label {
            command.stdout(Stdio::piped()).stderr(Stdio::piped());
        } else {
            command.stdout(output?).stderr(error?);
        }
        Ok(Self { command, outputs, reads_our_stdin: matches!(input, Place::Step) })
    }
}

/// Sets `SLURM_TASK_PID` and executes the task. A separate role, since the pid is only known after the fork.
pub fn become_task(argv: &[OsString]) -> anyhow::Result<u8> {
    let (program, arguments) = argv.split_first().context("there is no program")?;
    let mut command = Command::new(program);
    let error = command.args(arguments).env("SLURM_TASK_PID", Pid::this().to_string()).exec();
    Ok(cannot_run(&command, &error))
}

/// Runs the tasks and returns their highest exit status. Death by a signal ranks above any exit code.
pub fn lead_tasks(ranks: &OsString, argv: &[OsString]) -> anyhow::Result<u8> {
    let ranks: Ranks = serde_json::from_slice(ranks.as_encoded_bytes())?;
    // Open all files before any task starts, since opening one truncates it.
    let tasks = (0..ranks.count).map(|rank| Task::prepare(&ranks, argv, rank));
    let mut tasks: Vec<Task> = tasks.collect::<Result<_, _>>()?;
    if let Some(only) = tasks.first_mut().filter(|_| !ranks.keeps_a_leader()) {
        let error = only.command.exec();
        return Ok(cannot_run(&only.command, &error));
    }
    let stays = [libc::SIGCHLD, libc::SIGCONT, libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU];
    let is_terminated = Arc::new(AtomicBool::new(false));
    for signal in (1..32).chain(libc::SIGRTMIN()..=libc::SIGRTMAX()) {
        // Use a handler rather than SIG_IGN, since `exec` resets a handler to the default in the tasks.
        if !stays.contains(&signal) && !signal_hook::consts::FORBIDDEN.contains(&signal) {
            signal_hook::flag::register(
                signal,
                if signal == libc::SIGTERM { is_terminated.clone() } else { Arc::default() },
            )?;
        }
    }
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(lead(
        &ranks,
        tasks,
        &is_terminated,
    ))
}

async fn lead(ranks: &Ranks, tasks: Vec<Task>, is_terminated: &AtomicBool) -> anyhow::Result<u8> {
    let cpus: Vec<u16> = sys::affinity(Pid::this())?.iter().collect();
    let each =
        ranks.cpus_each.map(|each| each as usize).filter(|each| each * tasks.len() <= cpus.len());
    let mut own_cpus = each.into_iter().flat_map(|each| cpus.chunks(each.max(1)));
    let broadcasts = tasks.iter().filter(|task| task.reads_our_stdin).count() > 1;
    let (mut running, mut inputs, mut worst) = (FuturesUnordered::new(), Vec::new(), (false, 0));
    for (rank, Task { mut command, outputs, reads_our_stdin }) in tasks.into_iter().enumerate() {
        if broadcasts && reads_our_stdin {
            command.stdin(Stdio::piped());
        }
        // A child starts with our affinity.
        let own = own_cpus.next().map(|own| CpuSet::from_iter(own.iter().copied()));
        own.map_or(Ok(()), |own| sys::set_affinity(Pid::this(), Some(&own)))?;
        let mut command = tokio::process::Command::from(command);
        match command.spawn() {
            Ok(mut child) => {
                inputs.extend(child.stdin.take());
                let width = (ranks.count - 1).to_string().len();
                running.push(wait_for_task(rank, format!("{rank:width$}: "), child, outputs));
            }
            Err(error) => worst = (false, cannot_run(command.as_std(), &error)),
        }
    }
    sys::set_affinity(Pid::this(), Some(&cpus.iter().copied().collect()))?;
    if broadcasts {
        tokio::spawn(broadcast(read_stdin()?, inputs));
    }
    while let Some((rank, status)) = running.next().await {
        let status = status?;
        let (code, what) = match (status.code(), status.signal()) {
            (Some(0), _) => continue,
            (Some(code), _) => (code, format!("Exited with exit code {code}")),
            (None, signal) => {
                let signal = jobfence_types::Signal(signal.unwrap_or_default());
                (128 + signal.0, format!("Killed by {signal}"))
            }
        };
        if ranks.count > 1 {
            complain(format_args!("task {rank}: {what}"));
        }
        worst = worst.max((status.code().is_none(), u8::try_from(code).unwrap_or(u8::MAX)));
        // If we have received SIGTERM, the tasks have too.
        if ranks.kill_on_bad_exit && !is_terminated.load(Ordering::Relaxed) {
            // The supervisor kills any processes that are left when we exit.
            let (ended, _) =
                tokio::join!(end_tasks(), tokio::time::timeout(GRACE, running.count()));
            return ended.map(|()| worst.1);
        }
    }
    Ok(worst.1)
}

/// Terminates the tasks and their descendants. Returns when they have exited, or the grace period is over.
async fn end_tasks() -> anyhow::Result<()> {
    let mut descendants = family(vec![Pid::this()])?;
    descendants.remove(&Pid::this());
    let (began, members) = (Instant::now(), Member::read_all(descendants));
    let mut termination = Termination::new(TermOrder::Programs, members, [].into());
    while began.elapsed() < GRACE && termination.members().any(Member::is_alive) {
        termination.advance(began.elapsed() > GRACE * 3 / 4)?;
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    Ok(())
}

/// Prints the error and returns the exit status, which is the errno, as in Slurm.
fn cannot_run(command: &Command, error: &io::Error) -> u8 {
    complain(format_args!("cannot run {}: {error}", OsText::from(command.get_program())));
    error.raw_os_error().and_then(|errno| u8::try_from(errno).ok()).unwrap_or(1)
}

fn complain(what: std::fmt::Arguments) {
    // If stderr is closed, there is nowhere to report that.
    drop(
        io::stderr().write_all(
            format!("srun: error: {}: {what}\n", variable("SLURMD_NODENAME")).as_bytes(),
        ),
    );
}

async fn wait_for_task(
    rank: usize,
    label: String,
    mut child: Child,
    [output, error]: [File; 2],
) -> (usize, io::Result<ExitStatus>) {
    /// How long to keep reading after the task exits, since a process that it left may hold the pipe open.
    const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
    let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
    let mut pumps = std::pin::pin!(async {
        tokio::join!(pump(stdout, &label, output), pump(stderr, &label, error))
    });
    tokio::select! {
        _ = &mut pumps => (rank, child.wait().await),
        status = child.wait() => {
            drop(tokio::time::timeout(DRAIN_TIMEOUT, pumps).await);
            (rank, status)
        }
    }
}

/// Copies lines, adding the label. A write error closes the pipe, so the task too sees that its reader is gone.
async fn pump(from: Option<impl AsyncRead + Unpin>, label: &str, mut to: File) -> io::Result<()> {
    let Some(mut from) = from else { return Ok(()) };
    let mut unwritten = Vec::with_capacity(512);
    loop {
        let is_over = from.read_buf(&mut unwritten).await? == 0;
        let whole_lines = unwritten.iter().rposition(|byte| *byte == b'\n').map(|last| last + 1);
        let is_due = is_over || unwritten.len() >= MAX_LINE;
        let ready = whole_lines.unwrap_or(if is_due { unwritten.len() } else { 0 });
        let mut labelled = Vec::new();
        for line in unwritten[..ready].split_inclusive(|byte| *byte == b'\n') {
            labelled.extend(
                [label.as_bytes(), line.strip_suffix(b"\n").unwrap_or(line), b"\n"].concat(),
            );
        }
        to.write_all(&labelled)?;
        unwritten.drain(..ready);
        if is_over {
            return Ok(());
        }
    }
}

/// Reads stdin on a thread, since it is shared with other processes and must stay blocking.
fn read_stdin() -> io::Result<mpsc::Receiver<Vec<u8>>> {
    let (sender, receiver) = mpsc::channel(1);
    std::thread::Builder::new().spawn(move || {
        let mut buffer = [0; 8192];
        while let Ok(length @ 1..) = io::stdin().read(&mut buffer) {
            if sender.blocking_send(buffer[..length].to_vec()).is_err() {
                return;
            }
        }
    })?;
    Ok(receiver)
}

async fn broadcast(mut stdin: mpsc::Receiver<Vec<u8>>, mut inputs: Vec<ChildStdin>) {
    while !inputs.is_empty()
        && let Some(data) = stdin.recv().await
    {
        let mut open = Vec::new();
        for mut input in inputs {
            // An error means that the task has closed its stdin.
            let is_open = input.write_all(&data).await.is_ok();
            open.extend(is_open.then_some(input));
        }
        inputs = open;
    }
}
