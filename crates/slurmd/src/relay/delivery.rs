//! Sends a step's requests to other nodes and to slurmctld, with the user's own token.

use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};

use super::io_config::{Address, DAEMON_TIMEOUT, IoConfig, Srun, TIMEOUT};
use crate::link;
use jobfence_slurm_proto::wire::{Wire, encode};
use jobfence_types::Uid;

#[derive(Clone, Copy)]
pub struct Sender<'a> {
    pub io_config: &'a IoConfig,
    pub srun: &'a Srun,
}

impl Sender<'_> {
    /// Tries the hosts in turn until one's reply code `is_settled`, and returns that. A daemon may be restarting, or
    /// have yet to launch the step.
    pub async fn deliver(
        &self,
        hosts: &[Address],
        reader: Uid,
        (kind, body): (u16, &impl Wire),
        is_settled: impl Fn(u32) -> bool,
    ) -> anyhow::Result<u32> {
        let (signer, version, began) =
            (self.io_config.signer(), self.srun.protocol, Instant::now());
        let send = async |host: &str, port: u16| {
            let frame = signer.frame(version, kind, &encode(version, body), reader).await?;
            let reply = link::exchange((host, port), &frame, TIMEOUT).await?;
            let code = reply.and_then(|it| it.as_code()).context("there is no reply")?;
            ensure!(is_settled(code), "it is refused with the code {code}");
            Ok(code)
        };
        for (host, port) in hosts.iter().cycle() {
            match send(host, *port).await {
                Err(_) if began.elapsed() < DAEMON_TIMEOUT => {
                    let pause = (began.elapsed() / 2)
                        .clamp(Duration::from_millis(10), Duration::from_secs(2));
                    tokio::time::sleep(pause).await
                }
                result => return result.with_context(|| format!("cannot reach {host}:{port}")),
            }
        }
        bail!("there is no host to send to")
    }
}
