//! JSON and TOML: specs, changes to them, and the daemon's configuration.

use std::sync::LazyLock;

use serde::de::DeserializeOwned;

use crate::values::survives_json;
use jobfence_types::config::Config;
use jobfence_types::*;

static OFFER: LazyLock<Offer> = LazyLock::new(|| {
    let card = |minor, slices| CardOffer {
        gpu: Gpu {
            uuid: format!("GPU-{minor}"),
            name: "NVIDIA A30".to_owned(),
            minor,
            index: Some(0),
            numa_node: None,
            nvlink_peers: Vec::new(),
            pci_address: String::new(),
            memory_bytes: Bytes::mib(24_576),
            usable_memory_bytes: Bytes::mib(24_000),
            near_cpus: CpuSet::default(),
            share_level: Level::Watched,
        },
        slices,
    };
    let slice = SliceOffer { profile: "1g.6gb".to_owned(), memory: Bytes::mib(5952), count: 4 };
    Offer {
        cpus: (0..8).collect(),
        memory: Bytes::mib(65_536),
        swap: Bytes::mib(1024),
        gpus: GpuOffer {
            cards: vec![card(0, None), card(1, None), card(2, Some(vec![slice]))],
            card_count: 2,
            shards_per_gpu: 8,
            mps_memory: Bytes::mib(256),
            ..GpuOffer::default()
        },
        max_pids: 4096,
        limits_io: true,
        threads_per_core: 2,
        default_cpu: CpuRequest::Cores { count: 1 },
        default_memory_per_cpu: Bytes::mib(8192),
        default_pids_per_cpu: 1024,
        default_kill_wait: Span::seconds(30),
        max_kill_wait: Span::seconds(600),
        disk_scratch: Ok(Bytes::mib(1024)),
        has_namespaces: true,
        isolates_all_pids: false,
    }
});

/// Takes a spec the way that it goes: to the daemon, through its checks, and into the journal.
pub fn admit(spec: &Spec) {
    survives_json(spec);
    if spec.validate().is_err() {
        return;
    }
    assert!(!spec.display_name().contains(char::is_control));
    assert!(spec.warnings().len() <= 2);
    if let Ok(request) = OFFER.resolve(spec) {
        assert!(request.memory_bytes <= OFFER.memory && request.pids <= OFFER.max_pids);
        survives_json(&request.cpu);
        survives_json(&request.gpus);
    }
}

fn read<T: DeserializeOwned>(text: &str) -> Option<T> {
    let is_fit_to_print = |error: &document::DocumentError| {
        let message = error.to_string();
        assert!(message.len() < 8192 && !message.contains(char::is_control), "{message:?}");
    };
    document::from_json_or_toml(text).inspect_err(is_fit_to_print).ok()
}

pub fn spec(bytes: &[u8]) {
    let Ok(text) = document::decode(bytes) else { return };
    read(&text).iter().for_each(admit);
    if let Some(change) = read::<JobChange>(&text) {
        admit(&change.apply_to(Spec { command: vec!["true".into()], ..Spec::default() }));
    }
    read::<StepSpec>(&text).iter().filter(|step| step.validate().is_ok()).for_each(survives_json);
}

pub fn config(bytes: &[u8]) {
    if let Ok(config) = Config::parse(&String::from_utf8_lossy(bytes)) {
        assert!(config.socket.is_absolute() && config.jobs.kill_wait <= config.jobs.max_kill_wait);
    }
}
