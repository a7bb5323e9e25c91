//! Formats a job's resource usage as text, leaving out figures that were never measured.

use jobfence_types::{Bytes, GpuUsage, Usage};

pub const NOT_MEASURED: &str = "not measured";

/// Returns `text`, or "not measured". For peaks that are 0 only if no sample was taken.
pub fn if_measured(is_measured: bool, text: String) -> String {
    if is_measured { text } else { NOT_MEASURED.to_owned() }
}

pub fn memory(usage: &Usage) -> String {
    let peak = format!("{} peak", usage.memory_peak_bytes);
    if usage.held_peak().is_none() {
        return if_measured(usage.memory_peak_bytes.0 > 0, peak);
    }
    let kinds = [
        ("anonymous", Some(usage.anonymous_peak_bytes.0)),
        ("shared", Some(usage.shared_peak_bytes.0)),
        ("cache", Some(usage.cache_peak_bytes.0)),
        ("kernel", usage.kernel_peak_bytes),
        ("sockets", usage.socket_peak_bytes.filter(|bytes| *bytes > 0)),
        ("huge pages", usage.huge_pages_peak_bytes),
    ];
    let seen: u64 = kinds.iter().filter_map(|(_, bytes)| *bytes).sum();
    let missed = usage.memory_peak_bytes.0.saturating_sub(seen);
    // The kernel charges memory in batches, so a small difference is not a missed spike.
    let is_spike = missed > (usage.memory_peak_bytes.0 / 10).max(Bytes::mib(4).0);
    let kinds = kinds.into_iter().chain([("between samples", is_spike.then_some(missed))]);
    let parts = kinds.filter_map(|(kind, bytes)| Some(format!("{} {kind}", Bytes(bytes?))));
    format!("{peak}: {}", Vec::from_iter(parts).join(", "))
}

pub fn gpu_memory(gpu: &GpuUsage) -> String {
    match gpu.memory_peak_bytes {
        Bytes(0) => "no sample saw it hold GPU memory".to_owned(),
        peak => format!("{peak} of GPU memory at its peak"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_was_measured_is_given() {
        assert_eq!(memory(&Usage::default()), "not measured");
        let total = Usage { memory_peak_bytes: Bytes::mib(64), ..Usage::default() };
        assert_eq!(memory(&total), "64 MiB peak");
        let split = Usage {
            anonymous_peak_bytes: Bytes::mib(8),
            kernel_peak_bytes: Some(Bytes::mib(1).0),
            socket_peak_bytes: Some(Bytes::mib(30).0),
            ..total
        };
        assert_eq!(
            memory(&split),
            "64 MiB peak: 8 MiB anonymous, 0 B shared, 0 B cache, 1 MiB kernel, 30 MiB sockets, 25 MiB between samples"
        );
    }
}
