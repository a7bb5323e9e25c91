//! A socket for each step in `SlurmdSpoolDir`, from which `scontrol listjobs`, `liststeps` and `listpids` read.
//! Its integers are in the host's byte order.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::bail;
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::Mutex;
use tokio::task::JoinHandle;

use super::local_socket;
use super::records::Run;
use super::site::Site;
use jobfence_node::Node;
use jobfence_slurm_proto::wire::Version;
use jobfence_slurm_proto::wire::numbers::{NONE, step};
use jobfence_types::{JobId, StepId, TasksReport, config};

const FRESH_FOR: Duration = Duration::from_millis(200);

const UNIQUE_ID: u32 = 1;
const STATE: u32 = 5;
const TASKS: u32 = 14;
const PIDS: u32 = 15;
const OWNER: u32 = 20;
const RUNNING: u32 = 2;

/// What a step's socket tells.
#[derive(Clone)]
struct Facts {
    node: Node,
    job: JobId,
    /// `None` for the extern step, of which we list no process.
    step: Option<StepId>,
    ranks: Vec<u32>,
    uid: u32,
    unique: u64,
    /// Shared for a moment, since any user may ask, and each measurement takes the supervisor's time.
    measured: Arc<Mutex<Option<(Instant, TasksReport)>>>,
}

struct Socket {
    path: PathBuf,
    server: JoinHandle<()>,
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.server.abort();
        // The next daemon removes a socket that is left.
        std::fs::remove_file(&self.path).unwrap_or_default();
    }
}

/// One job's, by Slurm's step number. `None` for one that could not be made.
#[derive(Default)]
pub struct StepSockets(BTreeMap<u32, Option<Socket>>);

impl StepSockets {
    pub fn update(&mut self, node: &Node, site: &Site, job: u32, run: Option<&Run>) {
        let Some(run) = run else { return self.0.clear() };
        let steps = run.steps.iter().map(|(id, step)| (step.number, Some(*id), step.srun.as_ref()));
        let all =
            Vec::from_iter(steps.chain(run.owes_extern_step.then_some((step::EXTERN, None, None))));
        let numbers = BTreeSet::from_iter(all.iter().map(|it| it.0));
        self.0.retain(|number, _| numbers.contains(number));
        for (number, step, srun) in all {
            self.0.entry(number).or_insert_with(|| {
                let component = srun.map(|it| it.component).filter(|it| *it != NONE);
                let component = component.map(|it| format!(".{it}")).unwrap_or_default();
                let path = site.spool.join(format!("{}_{job}.{number}{component}", site.name));
                let ranks = srun.map(|it| it.ranks.clone()).unwrap_or_default();
                let facts = Facts {
                    node: node.clone(),
                    job: JobId(job.into()),
                    step,
                    ranks,
                    uid: run.uid.0,
                    unique: run.unique,
                    measured: Arc::default(),
                };
                let opened = open(site, path, facts);
                opened
                    .inspect_err(|error| {
                        tracing::warn!(job, "`scontrol listpids` will miss a step: {error:#}")
                    })
                    .ok()
            });
        }
    }
}

fn open(site: &Site, path: PathBuf, facts: Facts) -> anyhow::Result<Socket> {
    config::ensure_trusted(&site.spool, site.slurm_user)?;
    let listener = local_socket::bind(&path)?;
    let server = tokio::spawn(async move {
        local_socket::serve(listener, |stream, _| converse(stream, facts.clone())).await
    });
    Ok(Socket { path, server })
}

fn sockets_in_spool(site: &Site) -> std::io::Result<Vec<PathBuf>> {
    let mut sockets = Vec::new();
    for entry in std::fs::read_dir(&site.spool)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        let rest = name.strip_prefix(&site.name).and_then(|rest| rest.strip_prefix('_'));
        let is_ours =
            rest.is_some_and(|rest| rest.split('.').all(|part| part.parse::<u32>().is_ok()));
        if is_ours && entry.file_type()?.is_socket() {
            sockets.push(entry.path());
        }
    }
    Ok(sockets)
}

/// How many steps a slurmd has left running on this node. Its step daemons outlive it.
pub fn count_slurmds_steps(site: &Site) -> usize {
    let is_slurms = |path: &PathBuf| {
        let stream = std::os::unix::net::UnixStream::connect(path).ok()?;
        let pid = getsockopt(&stream, PeerCredentials).ok()?.pid();
        Some(std::fs::read_to_string(format!("/proc/{pid}/comm")).ok()?.starts_with("slurmstepd"))
    };
    sockets_in_spool(site).iter().flatten().filter(|path| is_slurms(path) == Some(true)).count()
}

/// Makes the spool directory, and removes the sockets that an earlier daemon left in it.
pub fn prepare_spool(site: &Site) -> anyhow::Result<()> {
    std::fs::DirBuilder::new().recursive(true).mode(0o755).create(&site.spool)?;
    config::ensure_trusted(&site.spool, site.slurm_user)?;
    Ok(sockets_in_spool(site)?.into_iter().try_for_each(std::fs::remove_file)?)
}

async fn converse(mut stream: UnixStream, facts: Facts) -> anyhow::Result<()> {
    let mut word = [0; 4];
    stream.read_exact(&mut word).await?;
    let version = u32::from_ne_bytes(word).min(Version::NEWEST.number().into());
    stream.write_all(&version.to_ne_bytes()).await?;
    while stream.read_exact(&mut word).await.is_ok() {
        let reply = match u32::from_ne_bytes(word) {
            UNIQUE_ID => facts.unique.to_ne_bytes().to_vec(),
            STATE => RUNNING.to_ne_bytes().to_vec(),
            OWNER => facts.uid.to_ne_bytes().to_vec(),
            request @ (TASKS | PIDS) => facts.list(request == TASKS).await,
            other => bail!("a step's socket does not answer request {other}"),
        };
        stream.write_all(&reply).await?;
    }
    Ok(())
}

impl Facts {
    /// A count, and each task or each process.
    async fn list(&self, wants_tasks: bool) -> Vec<u8> {
        let measure = async || {
            self.node.measure(self.job, self.step?).await.ok()?.step(self.step?)?.tasks.clone()
        };
        let mut measured = self.measured.lock().await;
        let recent = measured.take().filter(|(at, _)| at.elapsed() < FRESH_FOR);
        let (_, tasks) = measured.insert(match recent {
            Some(recent) => recent,
            None => measure()
                .await
                .map_or((Instant::now(), TasksReport::default()), |tasks| (Instant::now(), tasks)),
        });
        let describe = |&(pid, index): &(i32, u32)| {
            let rank = self.ranks.get(index as usize).copied().unwrap_or(0);
            // The last five bytes say that it has not exited.
            [&index.to_ne_bytes()[..], &rank.to_ne_bytes(), &pid.to_ne_bytes(), &[0; 5]].concat()
        };
        let items: Vec<Vec<u8>> = if wants_tasks {
            tasks.task_pids.iter().map(describe).collect()
        } else {
            tasks.pids.iter().map(|pid| pid.to_ne_bytes().to_vec()).collect()
        };
        [u32::try_from(items.len()).unwrap_or(u32::MAX).to_ne_bytes().to_vec(), items.concat()]
            .concat()
    }
}
