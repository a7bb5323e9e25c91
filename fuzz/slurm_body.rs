//! The body of each message. An input starts with its type.
#![no_main]

#[path = "../src/controller/slurm/wire/mod.rs"]
mod wire;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some((kind, body)) = bytes.split_first_chunk() {
        wire::trial::body(u16::from_be_bytes(*kind), body);
    }
});
