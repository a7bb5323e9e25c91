//! Carries PMIx's messages between a step's nodes. slurmd has a private format for them, and ours is another.

use anyhow::{Context, bail};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::delivery::Sender;
use super::io_config::{Mpi, Pmix, TIMEOUT};
use jobfence_pmi::pmix::Transport;
use jobfence_slurm_proto::wire::ForStep;
use jobfence_slurm_proto::wire::numbers::{code, kind};
use jobfence_types::{PmixWorld, Uid, printable};

pub struct Nodes<'a> {
    pub sender: Sender<'a>,
    pub mpi: &'a Mpi,
    pub pmix: &'a Pmix,
    pub world: &'a PmixWorld,
}

impl Nodes<'_> {
    pub fn mixed(node: &str) -> String {
        format!(
            "{node} runs slurmd, and PMIx does not work between slurmd and jobfence; use nodes of one kind, or --mpi=pmi2 if your MPI has it"
        )
    }

    /// srun then exits with that status.
    pub async fn tell_srun_of_abort(&self, status: i32) -> anyhow::Result<()> {
        let tell = async {
            let mut stream =
                TcpStream::connect(self.pmix.abort_agent.context("srun has no abort agent")?)
                    .await?;
            stream.write_i32(status).await?;
            Ok(stream.read_i32().await.map(drop)?)
        };
        tokio::time::timeout(TIMEOUT / 10, tell).await?
    }
}

impl Transport for Nodes<'_> {
    async fn send(&self, node: usize, message: Vec<u8>) -> anyhow::Result<()> {
        let name = printable(self.world.name_of(node));
        let address = self
            .pmix
            .addresses
            .get(node)
            .and_then(Option::as_ref)
            .with_context(|| format!("{name} has no address"))?;
        let message =
            ForStep::new(&format!("{}.{}.{}", Pmix::PATH, self.mpi.job, self.mpi.step), message);
        let is_settled =
            |code| ![code::UNKNOWN_JOB, code::TRY_AGAIN, code::BAD_TOKEN].contains(&code);
        match self
            .sender
            .deliver(
                std::slice::from_ref(address),
                Uid::ROOT,
                (kind::FOR_STEP, &message),
                is_settled,
            )
            .await?
        {
            code::OK => Ok(()),
            code::ALREADY_DONE => bail!("those on {name} have ended"),
            code::NOT_SUPPORTED => bail!("{name} runs an earlier release of jobfence"),
            code::NOT_PERMITTED | code::MALFORMED => bail!("{name} refuses the step's messages"),
            _ => bail!(Self::mixed(&name)),
        }
    }
}
