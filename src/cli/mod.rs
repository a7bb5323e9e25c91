//! Entry point: dispatches to the internal helper roles and to the CLI's commands.

mod adopt;
mod advice;
mod args;
mod client;
mod daemon;
mod ending;
mod figures;
mod foreground;
mod gpus;
mod http;
mod jobs;
mod logs;
mod manuals;
mod options;
mod outage;
mod policy;
mod queue_options;
mod relay;
mod render;
mod run;
mod show;
mod slurm;
mod standalone;
mod target;
mod top;
mod usage;
mod wait;

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::OnceLock;

use crate::api::SignalRequest;
use crate::job::{RequeueMode, State, Summary, printable};
use crate::supervisor::fork_server;
use crate::{check, controller, gpu, hooks, launch, node, supervisor};
use args::{Cli, Command, PolicyCommand};
use client::Client;

/// Exit status when jobfence itself fails, and not the command, as for `env` and `timeout`.
const OWN_FAILURE: u8 = 125;

/// The name that prefixes our messages, if we run as one of Slurm's commands.
static MESSAGE_PREFIX: OnceLock<&str> = OnceLock::new();

pub fn main() -> ExitCode {
    let args: Vec<_> = std::env::args_os().collect();
    if let Some(status) = slurm::run_if_named(&args) {
        return ExitCode::from(status);
    }
    let args = args.get(1..).unwrap_or_default();
    let (result, failure_code) = match args {
        [role] if role.as_encoded_bytes() == supervisor::ROLE.to_bytes() => {
            (supervisor::main(controller::relay).map(|()| 0), OWN_FAILURE)
        }
        [role] if role.as_encoded_bytes() == fork_server::ROLE.to_bytes() => {
            (fork_server::main(controller::relay).map(|()| 0), OWN_FAILURE)
        }
        [role, who] if role == node::LOOKUP_ROLE => {
            (node::look_up_user(&who.to_string_lossy()).map(|()| 0), 1)
        }
        [role] if role.as_encoded_bytes() == gpu::WATCH_ROLE.to_bytes() => {
            (gpu::watch().map(|()| 0), 1)
        }
        [role] if role.as_encoded_bytes() == hooks::ROLE.to_bytes() => {
            (hooks::run_as_role(), OWN_FAILURE)
        }
        [role, ranks, argv @ ..] if role == launch::RANKS_ROLE => {
            (launch::lead_tasks(ranks, argv), 1)
        }
        [role, argv @ ..] if role == launch::TASK_ROLE => (launch::become_task(argv), 1),
        [role] if role == controller::policy::ROLE => {
            (controller::policy::run_as_role().map(|()| 0), 1)
        }
        [role] if role == check::PROBE_ROLE => (check::run_probe(), OWN_FAILURE),
        [role, library, work] if role == gpu::ROLE => {
            (gpu::work_to_stdout(library, work).map(|()| 0), 1)
        }
        _ => {
            let cli = Cli::read(args);
            let failure_code = if cli.command.passes_on_exit_status() { OWN_FAILURE } else { 1 };
            (dispatch(cli), failure_code)
        }
    };
    ExitCode::from(conclude(result, failure_code))
}

fn conclude(result: anyhow::Result<u8>, failure_code: u8) -> u8 {
    result.unwrap_or_else(|error| {
        // The reader of our stdout, such as `head`, closed the pipe. Exit silently, with the status for SIGPIPE.
        if error
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
            && error.chain().count() == 1
        {
            return 141;
        }
        say(format!("{error:#}"));
        failure_code
    })
}

fn dispatch(Cli { general, command }: Cli) -> anyhow::Result<u8> {
    let out = render::Output { json: general.json };
    let client = || Client::locate(general.socket.clone());
    let done = |()| 0;
    let runs = |job: &Summary| job.state == State::Running;
    let act = |name, is_fit, action: &str| {
        jobs::act_on_target(name, is_fit, &client()?, out, |client, id| client.act(id, action))
    };
    match command {
        Command::Daemon(args) => daemon::run(args.load()?),
        Command::Reload => out.show(&client()?.reload()?, render::changes).map(done),
        Command::Completions { shell } => manuals::print_completions(shell).map(done),
        Command::ManPages { directory } => manuals::write_man_pages(&directory).map(done),
        Command::Doctor(args) => {
            let mut config = args.load()?;
            config.socket = general.socket.clone().unwrap_or(config.socket);
            let diagnosis = check::diagnose(config)?;
            out.show(&diagnosis, render::diagnosis)?;
            Ok(u8::from(!diagnosis.ready))
        }
        Command::Verify { gpu } => {
            let scoreboard = check::verify(general.socket.clone(), gpu, say)?;
            out.show(&scoreboard, render::scoreboard)?;
            Ok(u8::from(!scoreboard.passed))
        }
        Command::Policy(PolicyCommand::Test(args)) => policy::test(args, &client()?, out),
        Command::Run(args) => run::run(args, client, general.json),
        Command::Exec(args) => run::exec(args, &client()?),
        Command::Submit(args) => jobs::submit(args, &client()?, out),
        Command::Wait { ids, report } => wait::wait(&ids, report.as_deref(), &client()?, out),
        Command::Show { id } => show::show(id, &client()?, out).map(done),
        Command::List { all, user } => jobs::list(all, user, &client()?, out).map(done),
        Command::Logs { id, follow, stderr } => logs::logs(id, follow, stderr, &client()?),
        Command::Cancel { ids } => Ok(jobs::cancel(&ids, &client()?, out)),
        Command::Signal { id, signal, all } => {
            let request = SignalRequest { signal, all, steps: None };
            jobs::act_on_target(id, runs, &client()?, out, |client, id| client.signal(id, &request))
        }
        Command::Suspend { id } => act(id, runs, "suspend"),
        Command::Resume { id: Some(id) } => {
            act(id.whole(), |job| job.state == State::Suspended, "resume")
        }
        Command::Hold { id } => {
            act(id.whole(), |job| job.started_at.or(job.ended_at).is_none(), "hold")
        }
        Command::Release { id } => act(id.whole(), |job| job.held, "release"),
        Command::Requeue { id, hold } => {
            let requeue_mode = if hold { RequeueMode::Held } else { RequeueMode::Waiting };
            jobs::act_on_target(id, runs, &client()?, out, |client, id| {
                client.requeue(id, requeue_mode)
            })
        }
        Command::Update { id, change } => {
            let (change, is_live) = ((*change).into(), |job: &Summary| !job.state.has_ended());
            jobs::act_on_target(id, is_live, &client()?, out, |client, id| {
                jobs::update(id, &change, client)
            })
        }
        Command::Events { after, job } => jobs::events(after, job, &client()?, out).map(done),
        Command::SlurmLinks(args) => slurm::link(args).map(done),
        Command::Top(args) => top::top(args, &client()?, out).map(done),
        Command::Usage(args) => usage::usage(args, &client()?, out).map(done),
        Command::Node => out.show(&client()?.status()?, render::node).map(done),
        Command::Gpus(args) => gpus::gpus(args, &client()?, out).map(done),
        Command::Adopt(args) => adopt::adopt(args, client, out).map(done),
        Command::Drain { reason, down } => out.confirm(&client()?.drain(reason, down)?).map(done),
        Command::Resume { id: None } => out.confirm(&client()?.undrain()?).map(done),
    }
}

/// Prints a message to stderr after the program's name. A write error is ignored: there is nowhere to report it.
fn say(message: impl AsRef<str>) {
    let lines: Vec<String> = message.as_ref().lines().map(printable).collect();
    drop(
        io::stderr().write_all(
            format!("{}: {}\n", MESSAGE_PREFIX.get().unwrap_or(&"jobfence"), lines.join("\n"))
                .as_bytes(),
        ),
    );
}
