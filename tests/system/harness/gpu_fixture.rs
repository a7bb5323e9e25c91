//! A test's directory as a simulated GPU node.

use std::fs;

use serde_json::Value;

use super::User::{Bob, Root};
use super::programs::gpu_simulator;
use super::{Fixture, RunExt, User};

pub const H100: &str = "gpu GPU-d 203 d8 81920 1 NVIDIA H100 80GB HBM3\n";
pub const A30: &str = "gpu GPU-e 204 d9 24576 1 NVIDIA A30\n";

impl Fixture {
    /// `facts` are added to the simulator's three cards, and `config` to the `[gpu]` table.
    pub fn with_gpus(facts: &str, config: &str) -> Self {
        let mut fixture = Self::with_gpus_only(facts);
        fixture.configure(&format!("[gpu]\ntimeout = 8\nmps_memory = \"64M\"\n{config}"));
        fixture.start_daemon();
        fixture
    }

    /// Without a daemon. `./enter` runs a command on the node.
    pub fn with_gpus_only(facts: &str) -> Self {
        let mut fixture = Self::without_daemon();
        fixture.simulate(facts);
        let install = "cp \"$0\"/* . && ./enter true && mknod -m 666 dev/infiniband c 231 250";
        fixture.shell(Root, install).arg(gpu_simulator()).run().ok();
        fixture.wrapper = "./enter";
        fixture
    }

    /// Replaces the simulated node in one step, since a scan may be reading it.
    pub fn simulate(&self, facts: &str) {
        let node = format!("{}{facts}\n", include_str!("../../gpu-simulator/node"));
        fs::write(self.work.join("node.new"), node).unwrap();
        fs::rename(self.work.join("node.new"), self.work.join("node")).unwrap();
    }

    pub fn gpus(&self) -> Value {
        self.sh(Bob, "jobfence gpus --json").json()
    }

    /// A small well-behaved job that holds this much GPU memory until `release`.
    pub fn hold_gpu(&self, user: User, options: &str, mib: u64) -> u64 {
        self.occupy_under(
            user,
            &format!("--cpus 1 --mem 32M {options}"),
            &format!("./workload {mib}"),
        )
    }

    /// What the simulator has been made to do.
    pub fn gpu_log(&self) -> String {
        self.file("live/.log")
    }

    /// The names of the simulator's files of one kind.
    pub fn live(&self, kind: &str) -> Vec<String> {
        let names = fs::read_dir(self.work.join("live"))
            .unwrap()
            .map(|file| file.unwrap().file_name().into_string().unwrap());
        let mut names: Vec<String> = names.filter(|name| name.starts_with(kind)).collect();
        names.sort();
        names
    }
}
