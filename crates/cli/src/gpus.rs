//! `jobfence gpus`: lists GPUs and MIG slices, restores a GPU, or sets its MIG mode.

use super::args::GpusArgs;
use super::client::Client;
use super::render::{Output, table};
use jobfence_node::{GpuList, GpuStatus, SliceOrigin, SliceStatus};
use jobfence_types::{Bytes, Summary, printable};

pub fn gpus(args: GpusArgs, client: &Client, out: Output) -> anyhow::Result<()> {
    let list = match (args.restore, args.mig_on, args.mig_off) {
        (Some(gpu), ..) => client.restore_gpu(gpu)?,
        (_, Some(gpu), _) => client.set_mig_mode(gpu, true)?,
        (.., Some(gpu)) => client.set_mig_mode(gpu, false)?,
        (None, None, None) => client.gpus()?,
    };
    out.show(&list, render)
}

fn render(list: &GpuList) -> String {
    let problem = list.problem.as_deref().map(printable);
    if list.gpus.is_empty() {
        return format!(
            "no GPUs: {}",
            problem.unwrap_or_else(|| "the driver lists none".to_owned())
        );
    }
    let header = ["GPU", "NAME", "MEMORY", "USED", "UUID", "STATE"].map(str::to_owned);
    let rows = list
        .gpus
        .iter()
        .flat_map(|card| [card_row(card)].into_iter().chain(card.slices.iter().map(slice_row)));
    [table([header].into_iter().chain(rows))]
        .into_iter()
        .chain(problem)
        .collect::<Vec<_>>()
        .join("\n\n")
}

fn owner(job: &Summary) -> String {
    let who = if job.requested.borrows_cgroups { &job.name } else { &job.user };
    format!("job {} of {who}", job.id)
}

fn state(holders: Vec<String>, reason: Option<&String>) -> String {
    let parts: Vec<String> =
        holders.into_iter().chain(reason.map(|reason| format!("withheld: {reason}"))).collect();
    if parts.is_empty() { "free".to_owned() } else { parts.join(", ") }
}

fn card_row(card: &GpuStatus) -> [String; 6] {
    let holders = card.holders.iter().map(|holder| {
        let share = holder.memory_bytes.map(|bytes| format!(" ({})", Bytes(bytes)));
        format!("{}{}", owner(&holder.job), share.unwrap_or_default())
    });
    // In MIG mode, the jobs are listed in the rows of the slices.
    let holders =
        if card.mig_profiles.is_some() { vec!["MIG mode".to_owned()] } else { holders.collect() };
    [
        card.gpu.minor.to_string(),
        card.gpu.name.clone(),
        if card.gpu.memory_bytes.0 == 0 {
            "-".to_owned()
        } else {
            card.gpu.memory_bytes.to_string()
        },
        Bytes(card.used_memory_bytes).to_string(),
        card.gpu.uuid.clone(),
        state(holders, card.reason.as_ref()),
    ]
}

fn slice_row(slice: &SliceStatus) -> [String; 6] {
    let origin = match slice.origin {
        SliceOrigin::OnDemand => "",
        SliceOrigin::Layout => " (layout)",
        SliceOrigin::Foreign => " (foreign)",
    };
    [
        String::new(),
        format!("  {} at {}{origin}", slice.profile, slice.start),
        Bytes(slice.memory_bytes).to_string(),
        Bytes(slice.used_memory_bytes).to_string(),
        slice.uuid.clone().unwrap_or_else(|| "-".to_owned()),
        state(slice.holder.iter().map(owner).collect(), slice.reason.as_ref()),
    ]
}
