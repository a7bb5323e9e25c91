//! Fuzzes the parser that `$PARSER` names. The product exports nothing, so its files are included
//! here under their own module paths, with `stand_ins` for their neighbours that do I/O.
#![no_main]

mod answers;
mod commands;
mod documents;
mod slurm;
mod stand_ins;
mod values;

#[path = "../../src/config/mod.rs"]
mod config;
#[path = "../../src/job/mod.rs"]
mod job;

#[path = "../../src"]
mod product {
    pub mod cli {
        pub use crate::stand_ins::cli::*;
        pub mod slurm {
            pub mod exports;
            pub mod foreign;
            pub mod getopt;
            pub mod header;
            pub mod job_options;
            pub mod moment;
            pub mod shape;
            pub mod sacct {
                pub mod fields;
                pub mod table;
            }
            pub mod squeue {
                pub mod fields;
            }
            pub mod view {
                pub use crate::stand_ins::tool;
                pub mod columns;
                pub mod entry;
                pub mod notation;
                pub mod pick;
                pub mod states;
                pub mod steps;
            }
        }
    }
    pub mod controller {
        pub mod slurm {
            pub mod binding;
            pub mod conf {
                pub use nodes::Shape;
                pub mod memory;
                pub mod network;
                pub mod nodes;
                pub mod resources;
                pub mod syntax;
            }
            pub mod hostlist;
            pub mod multi_prog;
            pub mod topology;
            pub mod wire;
        }
    }
    pub mod fence {
        pub use crate::stand_ins::Process;
        pub mod oom_record;
    }
    pub mod gpu {
        pub mod mps;
    }
    pub mod hooks {
        pub use crate::stand_ins::node_name;
        pub mod answer;
    }
    pub mod launch {
        pub use crate::stand_ins::own_soft_limits;
        pub use environment::*;
        mod environment;
    }
}

use std::sync::LazyLock;

use product::{cli, controller, fence, gpu, hooks, launch};
use stand_ins::node;

/// Panics if the input shows a fault.
type Trial = fn(&[u8]);

/// `fuzz/run` reads the names from here.
const TRIALS: &[(&str, Trial)] = &[
    ("wire_frame", slurm::frame),
    ("wire_body", slurm::body),
    ("slurm_conf", slurm::conf),
    ("hostlist", slurm::hosts),
    ("tasks", slurm::tasks),
    ("script", commands::script),
    ("command_line", commands::line),
    ("moment", commands::moment),
    ("format", commands::format),
    ("units", values::units),
    ("lists", values::lists),
    ("spec", documents::spec),
    ("config", documents::config),
    ("answers", answers::all),
];

static CHOSEN: LazyLock<Trial> = LazyLock::new(|| {
    let name = std::env::var("PARSER").expect("PARSER is not set");
    TRIALS.iter().find(|(known, _)| *known == name).expect("there is no such parser").1
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| CHOSEN(bytes));
