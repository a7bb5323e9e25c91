//! Core specialisation: the cores that `CpuSpecList` or `CoreSpecCount` keep for the system.

use anyhow::Context;

use jobfence_slurm_proto::conf::{Line, Shape};
use jobfence_types::CpuSet;

/// In Slurm's numbering of cores. `counts_upwards` is `SchedulerParameters=spec_cores_first`.
pub fn read(node: &Line, shape: Shape, counts_upwards: bool) -> anyhow::Result<CpuSet> {
    let (sockets, width) = (shape.sockets, shape.cores_per_socket);
    if let Some(list) = node.get("CpuSpecList") {
        let cpus: CpuSet =
            list.parse().ok().with_context(|| format!("{}: CpuSpecList={list}", node.place))?;
        return Ok(cpus.iter().map(|cpu| cpu / cpus_per_core(shape)).collect());
    }
    // Slurm takes one core of each socket in turn.
    let all = (0..width).flat_map(|core| {
        (0..sockets).map(move |socket| socket.saturating_mul(width).saturating_add(core))
    });
    let count = node.number("CoreSpecCount")?.unwrap_or(0);
    Ok(if counts_upwards { all.take(count).collect() } else { all.rev().take(count).collect() })
}

/// The same cores, in Slurm's numbering of CPUs.
pub fn as_cpus(cores: &CpuSet, shape: Shape) -> CpuSet {
    let each = cpus_per_core(shape);
    cores
        .iter()
        .flat_map(|core| {
            (0..each).map(move |thread| core.saturating_mul(each).saturating_add(thread))
        })
        .collect()
}

/// 1 where `CPUs` counts cores.
fn cpus_per_core(shape: Shape) -> u16 {
    (shape.cpus / shape.sockets.saturating_mul(shape.cores_per_socket).max(1)).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cores_are_taken_as_slurm_takes_them() {
        let shape =
            Shape { cpus: 16, boards: 1, sockets: 2, cores_per_socket: 4, threads_per_core: 2 };
        let cpus = |keys, upwards| {
            as_cpus(&read(&Line::parse("", keys).unwrap(), shape, upwards).unwrap(), shape)
                .to_string()
        };
        assert_eq!(cpus("CoreSpecCount=3", false), "6-7,12-15");
        assert_eq!(cpus("CoreSpecCount=2", true), "0-1,8-9");
        assert_eq!([cpus("CpuSpecList=1,4", false), cpus("", false)], ["0-1,4-5", ""]);
    }
}
