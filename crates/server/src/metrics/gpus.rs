//! Metrics for each GPU and MIG slice, from the last GPU scan.

use super::metric_set::{Labels, MetricSet};
use jobfence_node::{GpuStatus, Snapshot};

type Figure = (&'static str, &'static str, fn(&GpuStatus) -> Option<f64>);

const FIGURES: [Figure; 9] = [
    ("healthy", "0 if it has failed, or is missing.", |card| {
        Some(f64::from(card.sensors.is_healthy))
    }),
    ("available", "0 while it is withheld from further jobs, for any reason.", |card| {
        Some(f64::from(card.reason.is_none()))
    }),
    ("jobs", "Jobs on the card.", |card| Some(card.holders.len() as f64)),
    ("memory_bytes", "The card's memory.", |card| Some(card.gpu.memory_bytes.0 as f64)),
    ("memory_allocated_bytes", "The sum of the GPU memory limits of the card's jobs.", |card| {
        Some(card.allocated_memory().0 as f64)
    }),
    ("memory_used_bytes", "Memory in use, by anyone.", |card| Some(card.used_memory_bytes as f64)),
    ("utilization_ratio", "The part of the time in which a kernel ran.", |card| {
        card.sensors.utilization
    }),
    ("temperature_celsius", "The card's temperature.", |card| card.sensors.celsius.map(f64::from)),
    ("power_watts", "The power that the card draws.", |card| card.sensors.watts),
];

pub fn add(metrics: &mut MetricSet, snapshot: &Snapshot) {
    let labels = |card: &GpuStatus| {
        Labels::default().with("gpu", card.gpu.minor).with("uuid", &card.gpu.uuid)
    };
    let cards: Vec<_> = snapshot.gpus.gpus.iter().map(|card| (labels(card), card)).collect();
    let driver = snapshot.gpus.driver_version.as_deref().unwrap_or_default();
    let info = cards
        .iter()
        .map(|(labels, card)| (labels.with("model", &card.gpu.name).with("driver", driver), 1.0));
    metrics.add("jobfence_gpu_info", "Each card, by its minor number.", info);
    for (name, help, value) in FIGURES {
        metrics.add_each(&format!("jobfence_gpu_{name}"), help, &cards, |card| value(card));
    }
    let ecc = cards.iter().flat_map(|(labels, card)| {
        let kinds = [
            ("corrected", card.sensors.corrected_ecc_errors),
            ("uncorrected", card.sensors.uncorrected_ecc_errors),
        ];
        kinds
            .into_iter()
            .filter_map(|(kind, count)| Some((labels.with("kind", kind), count? as f64)))
    });
    metrics.add("jobfence_gpu_ecc_errors_total", "ECC errors since the driver was loaded.", ecc);
    let xids_of = |card: &GpuStatus| snapshot.xids.get(&card.gpu.uuid).copied();
    let xids = cards.iter().flat_map(|(labels, card)| {
        let seen = xids_of(card).unwrap_or_default();
        [("fatal", seen.fatal), ("harmless", seen.harmless)]
            .map(|(kind, count)| (labels.with("kind", kind), count as f64))
    });
    metrics.add(
        "jobfence_gpu_xid_errors_total",
        "XID errors that the card raised under a job.",
        xids,
    );
    metrics.add_each(
        "jobfence_gpu_last_xid",
        "The number of the card's latest XID.",
        &cards,
        |card| Some(xids_of(card)?.last as f64),
    );

    let slices = cards.iter().flat_map(|(labels, card)| {
        card.slices
            .iter()
            .map(|slice| (labels.with("profile", &slice.profile).with("start", slice.start), slice))
    });
    let slices: Vec<_> = slices.collect();
    metrics.add_each("jobfence_slice_memory_bytes", "A MIG slice's memory.", &slices, |it| {
        Some(it.memory_bytes as f64)
    });
    metrics.add_each(
        "jobfence_slice_memory_used_bytes",
        "Memory in use on a MIG slice.",
        &slices,
        |it| Some(it.used_memory_bytes as f64),
    );
    metrics.add_each("jobfence_slice_jobs", "1 while a job has it.", &slices, |it| {
        Some(it.holder.is_some().into())
    });
    metrics.add_each("jobfence_slice_available", "0 while it is withheld.", &slices, |it| {
        Some(it.reason.is_none().into())
    });
    let age = snapshot
        .scan_age
        .filter(|_| !cards.is_empty())
        .map(|age| (Labels::default(), age.as_secs_f64()));
    metrics.add(
        "jobfence_gpu_survey_age_seconds",
        "How old the cards' and slices' figures are.",
        age,
    );
}
