//! Writes a cgroup limit, and verifies it by reading it back.

use std::error::Error as _;
use std::io;

use cgroups_rs::fs::MaxValue;
use cgroups_rs::fs::blkio::BlkIoController;
use cgroups_rs::fs::cpu::CpuController;
use cgroups_rs::fs::cpuset::CpuSetController;
use cgroups_rs::fs::memory::MemController;
use cgroups_rs::fs::pid::PidController;

use super::cgroup::{Cgroup, Error, Result};
use super::controllers::Controller;
use super::numa::NodeSet;
use jobfence_types::{Bytes, CpuSet, CpuShare, IoLimits};

pub(super) enum Limit<'a> {
    Memory(Bytes),
    Swap(Bytes),
    Pids(u32),
    Cpus(&'a CpuSet),
    MemoryNodes(&'a NodeSet),
    Quota(CpuShare),
    Io { disk: (u64, u64), limits: &'a IoLimits },
}

impl Limit<'_> {
    pub fn controller(&self) -> Controller {
        match self {
            Self::Memory(_) | Self::Swap(_) => Controller::Memory,
            Self::Pids(_) => Controller::Pids,
            Self::Cpus(_) | Self::MemoryNodes(_) => Controller::Cpuset,
            Self::Quota(_) => Controller::Cpu,
            Self::Io { .. } => Controller::Io,
        }
    }

    /// Fails unless the kernel then shows exactly this limit.
    pub fn apply(&self, cgroup: &Cgroup) -> Result<()> {
        let (file, value) = self.as_kernel_shows_it();
        let failed = |cause| Error::new(format!("set {value:?} in"), cgroup.0.join(file), cause);
        self.write(cgroup).map_err(|error| {
            let errno =
                error.source().and_then(|cause| cause.downcast_ref::<io::Error>()?.raw_os_error());
            failed(errno.map_or_else(|| io::Error::other(error), io::Error::from_raw_os_error))
        })?;
        // If a cpuset cannot be granted, the kernel silently uses the parent's, so check the effective one.
        let proof = if matches!(self, Self::Cpus(_)) { "cpuset.cpus.effective" } else { file };
        let found = cgroup.read(proof)?;
        if found.lines().any(|line| line == value) {
            return Ok(());
        }
        Err(failed(io::Error::other(format!("{proof} reads {found:?} afterwards"))))
    }

    /// Sets the limit again if it has been changed, and then returns a message about that.
    pub fn repair(&self, cgroup: &Cgroup) -> Result<Option<String>> {
        let (file, value) = self.as_kernel_shows_it();
        let found = cgroup.read(file)?;
        if found.lines().any(|line| line == value) {
            return Ok(None);
        }
        self.apply(cgroup)?;
        Ok(Some(format!(
            "{}/{file} had been changed to {found:?}, and was put back to {value:?}",
            cgroup.name()
        )))
    }

    fn as_kernel_shows_it(&self) -> (&'static str, String) {
        match self {
            Self::Memory(bytes) => ("memory.max", bytes.0.to_string()),
            Self::Swap(bytes) => ("memory.swap.max", bytes.0.to_string()),
            Self::Pids(count) => ("pids.max", count.to_string()),
            Self::Cpus(cpus) => ("cpuset.cpus", cpus.to_string()),
            Self::MemoryNodes(nodes) => ("cpuset.mems", nodes.to_string()),
            Self::Quota(share) => {
                let (quota, period) = quota_and_period(*share);
                ("cpu.max", format!("{quota} {period}"))
            }
            Self::Io { disk: (major, minor), limits } => {
                let [rbps, wbps, riops, wiops] =
                    [limits.read_bps, limits.write_bps, limits.read_iops, limits.write_iops]
                        .map(|limit| limit.map_or("max".to_owned(), |limit| limit.to_string()));
                (
                    "io.max",
                    format!("{major}:{minor} rbps={rbps} wbps={wbps} riops={riops} wiops={wiops}"),
                )
            }
        }
    }

    fn write(&self, cgroup: &Cgroup) -> cgroups_rs::fs::error::Result<()> {
        let (path, root) = (cgroup.0.clone(), cgroup.0.clone());
        match *self {
            Self::Memory(bytes) => {
                MemController::new(path, root, true).set_limit(bytes.0.cast_signed())
            }
            Self::Swap(bytes) => {
                MemController::new(path, root, true).set_memswap_limit(bytes.0.cast_signed())
            }
            Self::Pids(count) => {
                PidController::new(path, root, true).set_pid_max(MaxValue::Value(count.into()))
            }
            Self::Cpus(cpus) => CpuSetController::new(path, root, true).set_cpus(&cpus.to_string()),
            Self::MemoryNodes(nodes) => {
                CpuSetController::new(path, root, true).set_mems(&nodes.to_string())
            }
            Self::Quota(share) => {
                let (quota, period) = quota_and_period(share);
                CpuController::new(path, root, true)
                    .set_cfs_quota_and_period(Some(quota.cast_signed()), Some(period))
            }
            Self::Io { disk: (major, minor), limits } => {
                let io = BlkIoController::new(path, root, true);
                limits
                    .read_bps
                    .map_or(Ok(()), |limit| io.throttle_read_bps_for_device(major, minor, limit))?;
                limits.write_bps.map_or(Ok(()), |limit| {
                    io.throttle_write_bps_for_device(major, minor, limit)
                })?;
                limits.read_iops.map_or(Ok(()), |limit| {
                    io.throttle_read_iops_for_device(major, minor, limit)
                })?;
                limits
                    .write_iops
                    .map_or(Ok(()), |limit| io.throttle_write_iops_for_device(major, minor, limit))
            }
        }
    }
}

/// In microseconds. The kernel takes no quota below 1 ms, so tiny shares get a longer period.
fn quota_and_period(share: CpuShare) -> (u64, u64) {
    let period = if share.thousandths() < 10 { 1_000_000 } else { 100_000 };
    (share.thousandths() * period / 1000, period)
}
