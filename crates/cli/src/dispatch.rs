//! Runs the subcommand that the command line names.

use std::ffi::OsString;
use std::path::PathBuf;

use crate::slurmd::SlurmdQuery;
use jobfence_server::api::{Action, SignalRequest};
use jobfence_types::config::Config;
use jobfence_types::{State, Summary};

use crate::args::{Cli, Command, PolicyCommand};
use crate::client::Client;
use crate::messages::{OWN_FAILURE, conclude};
use crate::render::{self, Output};
use crate::{
    adopt, gpus, jobs, list, logs, manuals, policy, requeue, run, show, slurm, top, usage, wait,
};

/// The subcommands that need every crate, and so live in the program's own. Each returns its exit status.
pub struct HostCommands {
    pub daemon: fn(Config) -> anyhow::Result<u8>,
    pub slurmd_query: fn(Config, SlurmdQuery) -> anyhow::Result<String>,
    pub doctor: fn(Config, Output) -> anyhow::Result<u8>,
    /// Takes `--socket` and `--gpu`.
    pub verify: fn(Option<PathBuf>, bool, Output) -> anyhow::Result<u8>,
}

/// `args` are those after the program's name. Returns the exit status.
pub fn run_subcommand(args: &[OsString], host: &HostCommands) -> u8 {
    let cli = Cli::read(args);
    let failure_code = if cli.command.passes_on_exit_status() { OWN_FAILURE } else { 1 };
    conclude(dispatch(cli, host), failure_code)
}

fn dispatch(Cli { general, command }: Cli, host: &HostCommands) -> anyhow::Result<u8> {
    let out = Output { json: general.json };
    let client = || Client::locate(general.socket.clone());
    let done = |()| 0;
    let runs = |job: &Summary| job.state == State::Running;
    let act = |name, is_fit, action: &str| {
        jobs::act_on_each(name, is_fit, &client()?, out, |client, id| client.act(id, action))
    };
    let act_on_all =
        |name, is_fit, action| jobs::act_on_all(name, is_fit, &action, &client()?, out);
    match command {
        Command::Daemon(args) => (host.daemon)(args.load()?),
        Command::Reload => out.show(&client()?.reload()?, render::changes).map(done),
        Command::Completions { shell } => manuals::print_completions(shell).map(done),
        Command::ManPages { directory } => manuals::write_man_pages(&directory).map(done),
        Command::Slurmd(args) => {
            let (query, config) = (args.query(), Config::load(args.config_file())?);
            let config = args.apply_to(config)?;
            match query {
                Some(query) => {
                    out.show(&(host.slurmd_query)(config, query)?, Clone::clone).map(done)
                }
                None => (host.daemon)(config),
            }
        }
        Command::Doctor { node, slurmd } => {
            let mut config = crate::running_slurmd::config_to_check(node, slurmd)?;
            config.socket = general.socket.clone().unwrap_or(config.socket);
            (host.doctor)(config, out)
        }
        Command::Verify { gpu } => (host.verify)(general.socket.clone(), gpu, out),
        Command::Policy(PolicyCommand::Test(args)) => policy::test(args, &client()?, out),
        Command::Run(args) => run::run(args, client, general.json),
        Command::Exec(args) => run::exec(args, &client()?),
        Command::Submit(args) => jobs::submit(args, &client()?, out),
        Command::Wait { ids, report } => wait::wait(&ids, report.as_deref(), &client()?, out),
        Command::Show { id, script } => show::show(id, script, &client()?, out).map(done),
        Command::List(args) => list::list(args, &client()?, out).map(done),
        Command::Logs { id, follow, stderr } => logs::logs(id, follow, stderr, &client()?),
        Command::Cancel { ids } => Ok(jobs::cancel(&ids, &client()?, out)),
        Command::Signal { id, signal, all } => {
            let request = SignalRequest { signal, all, steps: None };
            jobs::act_on_each(id, runs, &client()?, out, |client, id| client.signal(id, &request))
        }
        Command::Suspend { id } => act(id, runs, "suspend"),
        Command::Resume { id: Some(id) } => {
            act(id.whole(), |job| job.state == State::Suspended, "resume")
        }
        Command::Hold { id } => {
            act_on_all(id.whole(), |job| job.started_at.or(job.ended_at).is_none(), Action::Hold)
        }
        Command::Release { id } => act_on_all(id.whole(), |job| job.held, Action::Release),
        Command::Requeue(args) => requeue::requeue(args, &client()?, out),
        Command::Update { id, change } => {
            act_on_all(id, |job| !job.state.has_ended(), Action::Change(Box::new((*change).into())))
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
