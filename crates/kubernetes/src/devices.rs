//! Describes each card as a pool of DRA devices.

use serde_json::{Map, Value, json};

use jobfence_node::{AssignableCard, PossibleSlice};
use jobfence_types::{Bytes, Gpu};

/// The least that a claim takes of a card. Half of it is the share's own.
pub const MIN_AMOUNT: Bytes = Bytes::mib(256);
const COUNTER_SET: &str = "card";

/// Where a pool's counters go.
#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    /// Kubernetes 1.34
    BesideDevices,
    /// 1.35 and later
    InOwnSlice,
}

pub fn card_name(gpu: &Gpu) -> String {
    format!("gpu-{}", gpu.minor)
}

pub fn slice_name(gpu: &Gpu, slice: &PossibleSlice) -> String {
    let profile = slice.profile.replace(|it: char| !it.is_ascii_alphanumeric(), "-");
    format!("{}-{profile}-at-{}", card_name(gpu), slice.spot.start)
}

/// What claims can take of a whole card.
pub fn capacity(gpu: &Gpu) -> Bytes {
    Bytes::mib(gpu.usable_memory_bytes.0 >> 20)
}

/// The card's part of each ResourceSlice's spec, with the end of that object's name.
pub fn contents(card: &AssignableCard, layout: Layout) -> Vec<(&'static str, Value)> {
    let Some(slices) = &card.slices else { return vec![("", json!({"devices": [whole(card)]}))] };
    let devices = Vec::from_iter(slices.iter().map(|slice| describe_slice(&card.gpu, slice)));
    let overlap = |a: &PossibleSlice| {
        slices.iter().any(|b| a != b && places(a).any(|it| places(b).contains(&it)))
    };
    if !slices.iter().any(overlap) {
        // A fixed layout then needs no feature gate.
        return vec![("", json!({"devices": devices}))];
    }
    let consumers = devices.into_iter().zip(slices).map(|(mut device, slice)| {
        device["consumesCounters"] = json!([{"counterSet": COUNTER_SET, "counters": counters(places(slice), slice.compute_slices)}]);
        device
    });
    let (end, compute) = slices
        .iter()
        .fold((0, 0), |(end, most), it| (places(it).end.max(end), it.compute_slices.max(most)));
    // Slices that others have made take their compute slices for good, so the largest that fits says too little.
    let compute =
        compute.max(slices.iter().filter(|it| it.size == 1).map(|it| it.compute_slices).sum());
    let (devices, sets) = (
        Vec::from_iter(consumers),
        json!([{"name": COUNTER_SET, "counters": counters(0..end, compute)}]),
    );
    match layout {
        Layout::BesideDevices => vec![("", json!({"devices": devices, "sharedCounters": sets}))],
        Layout::InOwnSlice => {
            vec![("", json!({"devices": devices})), ("-counters", json!({"sharedCounters": sets}))]
        }
    }
}

fn places(slice: &PossibleSlice) -> std::ops::Range<u32> {
    slice.spot.start..slice.spot.start + slice.size
}

fn counters(places: std::ops::Range<u32>, compute: u32) -> Map<String, Value> {
    let all =
        places.map(|place| (format!("memory-{place}"), 1)).chain([("compute".to_owned(), compute)]);
    all.map(|(name, count)| (name, json!({"value": count.to_string()}))).collect()
}

fn quantity(bytes: Bytes) -> String {
    format!("{}Mi", bytes.0 >> 20)
}

fn device(name: &str, kind: &str, gpu: &Gpu, memory: Bytes) -> Value {
    let text = |text: &str| json!({"string": String::from_iter(text.chars().take(64))});
    json!({
        "name": name,
        "attributes": {"type": text(kind), "model": text(&gpu.name), "uuid": text(&gpu.uuid)},
        "capacity": {"memory": {"value": quantity(memory)}},
    })
}

fn whole(card: &AssignableCard) -> Value {
    let memory = capacity(&card.gpu);
    let mut device = device(&card_name(&card.gpu), "gpu", &card.gpu, memory);
    if card.can_be_shared && memory > MIN_AMOUNT {
        device["allowMultipleAllocations"] = true.into();
        // A claim that names no amount takes all.
        device["capacity"]["memory"]["requestPolicy"] = json!({"default": quantity(memory), "validRange": {"min": quantity(MIN_AMOUNT), "step": "1Mi"}});
    }
    device
}

fn describe_slice(gpu: &Gpu, slice: &PossibleSlice) -> Value {
    let mut device = device(&slice_name(gpu, slice), "slice", gpu, slice.memory);
    device["attributes"]["profile"] = json!({"string": slice.profile});
    device
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use jobfence_types::Spot;

    /// Each slice is a start and a size.
    pub fn card(minor: u32, slices: Option<&[(u32, u32)]>) -> AssignableCard {
        let gpu = Gpu::sample(minor, "A30", "");
        let slice = |&(start, size): &(u32, u32)| PossibleSlice {
            spot: Spot { gpu: gpu.uuid.clone(), profile_id: size, start },
            profile: format!("{size}g.6gb"),
            memory: Bytes::mib(200),
            size,
            compute_slices: size,
        };
        let slices = slices.map(|all| all.iter().map(slice).collect());
        AssignableCard { gpu, obstacle: None, withdrawn: None, can_be_shared: true, slices }
    }

    #[test]
    fn counters_go_where_the_server_wants_them_and_only_if_slices_overlap() {
        let keys = |card: &AssignableCard, layout| {
            let all = contents(card, layout).into_iter();
            Vec::from_iter(all.map(|(_, spec)| {
                Vec::from_iter(spec.as_object().unwrap().keys().cloned()).join("+")
            }))
        };
        let overlapping = card(0, Some(&[(0, 1), (1, 1), (0, 2)]));
        assert_eq!(keys(&overlapping, Layout::BesideDevices), ["devices+sharedCounters"]);
        assert_eq!(keys(&overlapping, Layout::InOwnSlice), ["devices", "sharedCounters"]);
        assert_eq!(keys(&card(0, Some(&[(0, 1), (2, 2)])), Layout::InOwnSlice), ["devices"]);
        let spec = &contents(&overlapping, Layout::BesideDevices)[0].1;
        assert_eq!(spec["devices"][2]["name"], "gpu-0-2g-6gb-at-0");
        assert_eq!(
            spec["devices"][2]["consumesCounters"][0]["counters"],
            spec["sharedCounters"][0]["counters"]
        );
    }
}
