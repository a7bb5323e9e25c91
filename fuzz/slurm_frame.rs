//! What is read of a request before its sender is known.
#![no_main]

#[path = "../src/controller/slurm/wire/mod.rs"]
mod wire;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    wire::trial::frame(bytes);
});
