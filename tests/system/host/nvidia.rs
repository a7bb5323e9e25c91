//! The simulator, checked from outside.

use crate::harness::User::Root;
use crate::harness::{A30, Fixture, H100, RunExt, fetched};

tests![nvidias_own_bindings_drive_the_simulator];

fn nvidias_own_bindings_drive_the_simulator() {
    let facts = "driver 615.71.09\nmig GPU-a\nmig GPU-d\nmig GPU-e\nbusy GPU-c 40\nfield GPU-c 230 1\nfabric GPU-c 3 10\nnuma GPU-c 2\nnvlink GPU-c 5e";
    let fixture = Fixture::with_gpus_only(&format!("{H100}{A30}{facts}"));
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/gpu-simulator/check.py");
    let mut check = fixture.shell(Root, "./enter python3 -B \"$0\"");
    assert_eq!(check.arg(script).env("PYTHONPATH", fetched().join("python")).run().ok(), "checked");
}
