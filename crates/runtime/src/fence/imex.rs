//! IMEX channels, through which the GPUs of an NVLink rack share memory across nodes.

use std::fs;
use std::os::fd::{AsRawFd, BorrowedFd};

use anyhow::Context;
use nix::mount::{MsFlags, mount};
use nix::sys::stat::makedev;

use super::{Error, Fence, Imex, devices, nvidia_caps};

const DIRECTORY: &str = "/dev/nvidia-caps-imex-channels";

impl Imex {
    /// The initial state for a job whose controller assigns the channels. Drivers before 550 have no channels.
    pub fn assigned() -> Result<Self, Error> {
        Ok(if devices::imex_major()?.is_some() { Self::Own(None) } else { Self::Any })
    }
}

/// Hides the host's channels under a tmpfs, since CUDA uses the lowest channel that it finds.
pub(super) fn mount_directory() -> anyhow::Result<()> {
    fs::create_dir_all(DIRECTORY).context(DIRECTORY)?;
    let (flags, options) = (MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC, "size=4k,mode=755");
    mount(Some("tmpfs"), DIRECTORY, Some("tmpfs"), flags, Some(options)).context(DIRECTORY)
}

impl Fence {
    /// `root` is the root of the job's mount namespace, where only root can write to the channel directory.
    pub fn grant_imex_channel(&mut self, channel: u32, root: BorrowedFd) -> anyhow::Result<()> {
        if self.plan.imex != Imex::Own(None) {
            return Ok(());
        }
        let major = devices::imex_major()?.context("the driver no longer has IMEX channels")?;
        self.plan.imex = Imex::Own(Some(channel));
        // Every filter of a cgroup must allow an open, so this one narrows the first.
        self.plan.cgroup.iter().try_for_each(|job| devices::apply(job, &self.plan))?;
        let path = format!("/proc/self/fd/{}{DIRECTORY}/channel{channel}", root.as_raw_fd());
        nvidia_caps::make_node(path.as_ref(), makedev(major.into(), channel.into()), 0o666)
            .with_context(|| format!("cannot create IMEX channel {channel}"))
    }
}
