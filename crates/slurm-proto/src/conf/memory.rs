//! Reads the memory settings of `cgroup.conf`.

use super::syntax::Line;
use jobfence_types::Bytes;

/// Converts an allocation's memory to its RAM and swap limits.
#[derive(Clone, Debug, PartialEq)]
pub struct MemoryRules {
    ram_percent: f64,
    swap_percent: f64,
    least: Bytes,
}

impl MemoryRules {
    pub fn read(cgroup: &Line) -> anyhow::Result<Self> {
        Ok(Self {
            ram_percent: cgroup.number("AllowedRAMSpace")?.unwrap_or(100.0),
            swap_percent: cgroup.number("AllowedSwapSpace")?.unwrap_or(0.0),
            least: Bytes::mib(cgroup.number::<u32>("MinRAMSpace")?.unwrap_or(30).max(1).into()),
        })
    }

    /// `None` means no limit.
    pub fn ram(&self, mib: u64) -> Option<Bytes> {
        (mib > 0).then(|| percent_of(mib, self.ram_percent).max(self.least))
    }

    pub fn swap(&self, mib: u64) -> Bytes {
        percent_of(mib, self.swap_percent)
    }
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
fn percent_of(mib: u64, percent: f64) -> Bytes {
    Bytes::mib(u64::from((mib as f64 * percent / 100.0).ceil() as u32))
}
