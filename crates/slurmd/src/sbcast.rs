//! `sbcast` and `srun --bcast`: checks each block, and passes it to the file's `writer`.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;
use nix::sys::socket::{setsockopt, sockopt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::agent::{Agent, POLL_INTERVAL};
use super::allocation::os_text;
use super::launch::broadcast_name;
use super::refusal::Refusal;
use super::requests::Request;
use super::transfers::writer::{Attributes, Block, Open, ROLE};
use super::transfers::{Key, Writer};
use jobfence_runtime::fence::JobDirectory;
use jobfence_runtime::launch::Account;
use jobfence_slurm_proto::auth::Purpose;
use jobfence_slurm_proto::hostlist;
use jobfence_slurm_proto::wire::numbers::{broadcast, code};
use jobfence_slurm_proto::wire::{BlockHead, BroadcastCredential, FileBlock, Text};
use jobfence_sys::Channel;
use jobfence_types::{JobId, OsText, Uid};

const MAX_PATH: usize = 4095;
/// For one block. `sbcast` itself gives up long before, unless it is told otherwise.
const WRITE_TIMEOUT: Duration = Duration::from_secs(120);

impl Agent {
    /// Returns 0, or the errno that `sbcast` prints.
    pub async fn take_block(&self, request: &Request) -> Result<u32, Refusal> {
        let FileBlock { head: block, data, credential } =
            FileBlock::read(request.reader()?).map_err(Refusal::malformed)?;
        let site = self.settings.site();
        let (grant, has) = (&credential.grant, |flag| block.flags & flag != 0);
        if Uid(grant.uid) != request.sender {
            return Err(Refusal::new(code::BAD_CREDENTIAL, "the credential is another user's"));
        } else if [&block.file, &block.program].iter().any(|path| path.bytes().len() > MAX_PATH) {
            return Ok(libc::ENAMETOOLONG.cast_unsigned());
        }
        let key_of = |path: &Text| {
            let path = broadcast_name(os_text(path), &grant.name, &site.name).0;
            Key { uid: request.sender, job: grant.name.job, step: grant.name.step, path }
        };
        let program = has(broadcast::LIBRARY).then(|| key_of(&block.program));
        let key = match &program {
            Some(program) => Key {
                path: OsString::from_iter([
                    program.library_directory().0,
                    "/".into(),
                    os_text(&block.file).0,
                ]),
                ..program.clone()
            },
            None => key_of(&block.file),
        };
        let unknown = || {
            Refusal::new(
                code::BAD_CREDENTIAL,
                "sbcast sends a part of a transfer that has not begun here",
            )
        };
        let take = async {
            // As under slurmd, the credential is checked once, since a transfer may outlast its signature.
            let mut writer = match (block.number, program) {
                (1, Some(program)) => {
                    let account = self.transfers.programs.take(&program).ok_or_else(unknown)?;
                    self.transfers.programs.insert(program, account.clone());
                    self.open_file(&key, account, &block).await?
                }
                (1, None) => {
                    let account = self.check_broadcast(&credential).await?;
                    if has(broadcast::LIBRARIES_FOLLOW) {
                        self.transfers.programs.insert(key.clone(), account.clone());
                    }
                    self.open_file(&key, account, &block).await?
                }
                _ => self.transfers.writers.take(&key).ok_or_else(unknown)?,
            };
            let code = write(&mut writer.socket, &block, data).await?;
            if code == code::OK && !has(broadcast::LAST_BLOCK) {
                self.transfers.writers.insert(key.clone(), writer);
                // A long program must not outlast the leave to send its libraries.
                self.transfers
                    .programs
                    .take(&key)
                    .into_iter()
                    .for_each(|account| self.transfers.programs.insert(key.clone(), account));
            }
            Ok(code)
        };
        let timed_out = |_| {
            Refusal::new(
                libc::ETIMEDOUT.cast_unsigned(),
                "the file of sbcast is not written in time",
            )
        };
        tokio::time::timeout(WRITE_TIMEOUT, take).await.map_err(timed_out)?
    }

    async fn check_broadcast(&self, credential: &BroadcastCredential) -> Result<Account, Refusal> {
        let (site, grant) = (self.settings.site(), &credential.grant);
        self.check_signature(&credential.signature, &credential.signed_bytes, Purpose::Broadcast)
            .await?;
        if grant.expires < Timestamp::now().as_second() {
            return Err(Refusal::new(code::EXPIRED, "the credential of sbcast has expired"));
        } else if hostlist::position(&grant.nodes.lossy(), &site.name)
            .map_err(Refusal::malformed)?
            .is_none()
        {
            return Err(Refusal::new(
                code::BAD_CREDENTIAL,
                format!("the credential is not for {}", site.name),
            ));
        }
        if let Some(slot) = self.jobs.find(grant.name.job).filter(|_| grant.created != 0) {
            slot.entry.lock().await.record.ensure_not_revoked(grant.created)?;
        }
        self.account_of(
            (grant.uid, grant.gid),
            [&grant.user, &grant.home, &grant.shell],
            &grant.groups,
        )
        .await
    }

    /// Starts the file's writer: inside the job, if that has reached this node.
    async fn open_file(
        &self,
        key: &Key,
        account: Account,
        block: &BlockHead,
    ) -> Result<Writer, Refusal> {
        let (job, failed) = (JobId(key.job.into()), |error: anyhow::Error| {
            Refusal::new(libc::EIO.cast_unsigned(), error)
        });
        let (ours, theirs) =
            std::os::unix::net::UnixStream::pair().map_err(|error| failed(error.into()))?;
        let is_here = self.run_of(key.job).await.is_some_and(|run| run.uid == key.uid);
        let mut process = None;
        if is_here {
            while self
                .node
                .last_known(job)
                .await
                .is_ok_and(|it| it.allocation.is_none() && !it.verdict.state.has_ended())
            {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
            self.node
                .start_helper(job, ROLE, theirs)
                .await
                .map_err(|error| Refusal::new(code::UNKNOWN_JOB, error))?;
        } else {
            self.prepare_for_absent_job(job, &account, key.path.as_ref()).await?;
            let spawned = spawn_writer(theirs.into()).context("cannot start the writer of sbcast");
            process = Some(spawned.map_err(failed)?);
        }
        let has = |flag| block.flags & flag != 0;
        let open = Open {
            account: Some(account).filter(|_| !is_here),
            path: OsText(key.path.clone()),
            replaces: has(broadcast::REPLACES),
            libraries: (has(broadcast::LIBRARIES_FOLLOW) && !has(broadcast::LIBRARY))
                .then(|| key.library_directory()),
        };
        let begin = async {
            ours.set_nonblocking(true)?;
            // So that the daemon and the writer take fewer turns. The kernel caps it at `net.core.wmem_max`.
            setsockopt(&ours, sockopt::SndBuf, &(1 << 20))?;
            let mut socket = UnixStream::from_std(ours)?;
            socket
                .write_all(&Channel::encode(&open)?)
                .await
                .map(|()| Writer { socket, _process: process })
        };
        begin.await.context("the writer of sbcast has not started").map_err(failed)
    }

    /// Without `PrologFlags=Alloc`, a node hears of a job only at its first step.
    async fn prepare_for_absent_job(
        &self,
        job: JobId,
        account: &Account,
        path: &Path,
    ) -> Result<(), Refusal> {
        let config = self.settings.config().await;
        if config
            .isolation
            .private_directories(false)
            .iter()
            .any(|private| path.starts_with(private))
        {
            return Err(Refusal::unsupported(
                "the job has no private /tmp here before its first step; set PrologFlags=Alloc",
            ));
        }
        let tmpdir = JobDirectory::usual_path(&config.isolation.disk_directory, job);
        if path.starts_with(&tmpdir) {
            let made = JobDirectory::reserve(&tmpdir, (account.uid, account.gid), &config.socket);
            made.map_err(|error| {
                Refusal::new(
                    libc::EIO.cast_unsigned(),
                    format!("cannot make {}: {error}", tmpdir.display()),
                )
            })?;
        }
        Ok(())
    }

    /// Ends a job's transfers, and removes the `$TMPDIR` that one has made for a job that never came.
    pub async fn end_transfers(&self, job: u32, is_here: bool) {
        self.transfers.end(job);
        if is_here {
            return;
        }
        let config = self.settings.config().await;
        tokio::task::spawn_blocking(move || {
            let path =
                JobDirectory::usual_path(&config.isolation.disk_directory, JobId(job.into()));
            if let Some(Err(error)) =
                JobDirectory::reserved(&path, &config.socket).map(|directory| directory.remove())
            {
                tracing::warn!(job, "cannot remove {}: {error:#}", path.display());
            }
        });
    }
}

fn spawn_writer(socket: OwnedFd) -> std::io::Result<tokio::process::Child> {
    let mut writer = tokio::process::Command::new("/proc/self/exe");
    writer.arg0("jobfence").arg(ROLE).env_clear().current_dir("/").process_group(0);
    // tokio reaps it.
    writer
        .stdin(socket.try_clone()?)
        .stdout(socket)
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()
}

async fn write(writer: &mut UnixStream, block: &BlockHead, data: &[u8]) -> Result<u32, Refusal> {
    let unpacked_length = match block.compression {
        broadcast::PLAIN => None,
        broadcast::LZ4 => Some(block.unpacked_length as usize),
        other => {
            return Err(Refusal::unsupported(format!("sbcast's compression {other} is unknown")));
        }
    };
    let times = u32::try_from(block.accessed)
        .ok()
        .zip(u32::try_from(block.modified).ok())
        .filter(|_| block.accessed != 0);
    let last = (block.flags & broadcast::LAST_BLOCK != 0)
        .then_some(Attributes { mode: block.mode.into(), times });
    let head = Channel::encode(&Block { length: data.len() as u64, unpacked_length, last })
        .map_err(Refusal::malformed)?;
    // A writer that has failed takes no more, and its code says why.
    drop(async { writer.write_all(&head).await.and(writer.write_all(data).await) }.await);
    writer.read_u32().await.map_err(|_| {
        Refusal::new(
            libc::EIO.cast_unsigned(),
            "the writer of sbcast was killed, or its job has ended",
        )
    })
}
