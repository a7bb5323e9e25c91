//! Fuzzes the parser that `$PARSER` names.
//!
//! The larger crates would take minutes to build, so their parsers are included here as files, with
//! `stand_ins` for their neighbours that do I/O.
#![no_main]

// The included files name these crates.
extern crate self as jobfence_node;
extern crate self as jobfence_runtime;
extern crate self as jobfence_sys;

mod answers;
mod cluster;
mod commands;
mod documents;
mod files;
mod stand_ins;
mod values;

#[path = "../../crates/cli/src/slurm"]
mod slurm {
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
    pub mod scontrol {
        pub mod job_update;
        pub mod keywords;
    }
    pub mod squeue {
        pub mod fields;
    }
    pub mod view {
        pub use crate::stand_ins::tool;
        pub mod columns;
        pub mod entry;
        pub mod node_states;
        pub mod notation;
        pub mod pick;
        pub mod states;
        pub mod steps;
    }
}

#[path = "../../crates/slurmd/src"]
mod slurmd {
    pub mod binding;
    pub mod topology;
    pub mod site {
        pub mod plugstack;
    }
}

#[path = "../../crates/gpu/src/mps.rs"]
mod mps;

#[path = "../../crates/runtime/src"]
mod runtime {
    pub mod fence {
        pub use crate::stand_ins::{Core, cores_of};
        use kernel_text::Error;
        use processes::Process;
        #[path = "../../../../fuzz/src/proc_files.rs"]
        pub mod cgroup;
        mod huge_pages;
        mod kernel_text;
        mod memory_stat;
        mod node_memory;
        pub mod oom_record;
        pub mod processes;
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

use runtime::{fence, hooks, launch};
use stand_ins::cli::{client, container_options, options, render, say, submitted};
use stand_ins::node::Status;
use stand_ins::share_memory;

/// Panics if the input shows a fault.
type Trial = fn(&[u8]);

/// `fuzz/run` reads the names from here.
const TRIALS: &[(&str, Trial)] = &[
    ("wire_frame", cluster::frame),
    ("wire_body", cluster::body),
    ("tokens", cluster::tokens),
    ("pmi", cluster::pmi),
    ("pmix", cluster::pmix),
    ("lz4", cluster::lz4),
    ("slurm_conf", cluster::conf),
    ("hostlist", cluster::hosts),
    ("tasks", cluster::tasks),
    ("script", commands::script),
    ("command_line", commands::line),
    ("moment", commands::moment),
    ("format", commands::format),
    ("scontrol", commands::scontrol),
    ("sinfo_states", commands::sinfo_states),
    ("export_file", files::export_file),
    ("include", files::include),
    ("plugstack", files::plugstack),
    ("proc", fence::cgroup::read_all),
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
