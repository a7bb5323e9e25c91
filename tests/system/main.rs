//! Drives the real binary on a real kernel. The same tests run natively, at whatever level the
//! host has, and in the guest at level `kernel`. Those under `guest::` run there only, and
//! those under `host::` need tools that the guest lacks.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::print_stdout, clippy::print_stderr)]

/// Lists a module's tests. One that is left out is dead code, which fails the build in CI.
macro_rules! tests {
    ($($test:ident),* $(,)?) => {
        pub const TESTS: &[(&str, fn())] =
            &[$((concat!(module_path!(), "::", stringify!($test)), $test)),*];
    };
}

mod api;
mod arrays;
mod batch;
mod checkpoints;
mod commands;
mod crash;
mod damage;
mod floods;
mod foreground;
mod gpu_machines;
mod gpu_shares;
mod gpus;
mod guest;
mod harness;
mod history;
mod hooks;
mod host;
mod idle;
mod input;
mod kubernetes;
mod lab;
mod launch;
mod leftovers;
mod limits;
mod logging;
mod metrics;
mod mig;
mod mps;
mod node_state;
mod nvidia;
mod outages;
mod output_files;
mod policy;
mod queue;
mod queue_order;
mod recovery;
mod reruns;
mod scratch;
mod service;
mod shipped_hooks;
mod signals;
mod slurm;
mod standalone;
mod steps;
mod terminal;
mod time;
mod tmpdir;
mod upgrade;
mod upstream;
mod verify;

use std::process::ExitCode;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use libtest_mimic::{Arguments, Completion, Trial};

static DURATIONS: Mutex<Vec<(Duration, &str)>> = Mutex::new(Vec::new());

fn all_tests() -> Vec<(&'static str, fn())> {
    let modules = [
        api::TESTS,
        arrays::TESTS,
        batch::TESTS,
        checkpoints::TESTS,
        commands::sacct::TESTS,
        commands::scancel::TESTS,
        commands::scontrol::TESTS,
        commands::sinfo::TESTS,
        commands::squeue::TESTS,
        crash::TESTS,
        damage::TESTS,
        floods::TESTS,
        foreground::TESTS,
        gpu_machines::TESTS,
        gpu_shares::TESTS,
        gpus::TESTS,
        history::TESTS,
        hooks::TESTS,
        idle::TESTS,
        input::TESTS,
        kubernetes::TESTS,
        lab::TESTS,
        launch::TESTS,
        leftovers::TESTS,
        limits::TESTS,
        logging::TESTS,
        metrics::TESTS,
        mig::TESTS,
        mps::TESTS,
        node_state::TESTS,
        nvidia::TESTS,
        outages::TESTS,
        output_files::TESTS,
        policy::TESTS,
        queue::TESTS,
        queue_order::TESTS,
        recovery::TESTS,
        reruns::TESTS,
        scratch::TESTS,
        service::TESTS,
        shipped_hooks::TESTS,
        signals::TESTS,
        slurm::accounted::TESTS,
        slurm::alike::TESTS,
        slurm::cases::TESTS,
        slurm::cloud::TESTS,
        slurm::defaults::TESTS,
        slurm::duties::TESTS,
        slurm::mpi::TESTS,
        slurm::newest::TESTS,
        slurm::sites::TESTS,
        slurm::pmix::TESTS,
        slurm::spank::TESTS,
        slurm::sbcast::TESTS,
        slurm::sattach::TESTS,
        slurm::x11::TESTS,
        slurm::oci::TESTS,
        slurm::switching::TESTS,
        slurm::gpus::TESTS,
        slurm::likeness::TESTS,
        slurm::node::TESTS,
        slurm::restarts::TESTS,
        slurm::settings::TESTS,
        slurm::steps::TESTS,
        slurm::tasks::TESTS,
        slurm::trust::TESTS,
        standalone::TESTS,
        steps::TESTS,
        terminal::TESTS,
        time::TESTS,
        tmpdir::TESTS,
        upgrade::TESTS,
        upstream::TESTS,
        verify::TESTS,
        host::clients::TESTS,
        host::clock::TESTS,
        host::containers::TESTS,
        host::executor::TESTS,
        host::manual::TESTS,
        host::nvidia::TESTS,
        host::openapi::TESTS,
        host::prometheus::TESTS,
        host::stalls::TESTS,
        host::tls::TESTS,
        host::transparency::TESTS,
        host::transparency::slurm::TESTS,
        guest::gpu_limit::TESTS,
        guest::gpu_numa::TESTS,
        guest::accidents::TESTS,
        guest::kernel::TESTS,
        guest::logins::TESTS,
        guest::memory::TESTS,
        guest::pools::TESTS,
        guest::power::TESTS,
        guest::slurm::TESTS,
    ];
    let named = |(path, test): (&'static str, fn())| (path.trim_start_matches("system::"), test);
    modules.concat().into_iter().map(named).collect()
}

fn main() -> ExitCode {
    // A suite that runs in the background may inherit these as ignored, and would pass that on.
    for signal in [libc::SIGINT, libc::SIGQUIT, libc::SIGHUP] {
        signal_hook::flag::register_conditional_default(signal, std::sync::Arc::new(true.into()))
            .unwrap();
    }
    let is_strict = std::env::var_os("JOBFENCE_TEST_STRICT").is_some();
    // A filter may be several, parted by commas.
    let mut arguments = Arguments::from_args();
    let several = arguments.filter.take_if(|filter| filter.contains(','));
    let mut tests = all_tests();
    if let Some(several) = several {
        let is_known = |filter| tests.iter().any(|(name, _)| name.contains(filter));
        several
            .split(',')
            .for_each(|filter| assert!(is_known(filter), "no test matches {filter:?}"));
        tests.retain(|(name, _)| several.split(',').any(|filter| name.contains(filter)));
    }
    let trials = tests.into_iter().map(|(name, test)| {
        Trial::ignorable_test(name, move || match harness::obstacle(name) {
            Some(why) if is_strict => Err(why.into()),
            Some(why) => Ok(Completion::ignored_with(why)),
            None => {
                let began = Instant::now();
                test();
                DURATIONS.lock().unwrap().push((began.elapsed(), name));
                Ok(Completion::Completed)
            }
        })
    });
    let conclusion = libtest_mimic::run(&arguments, trials.collect());
    print_slow_tests();
    if is_strict && !arguments.list && conclusion.num_passed + conclusion.num_failed == 0 {
        eprintln!("no test matches the filter {:?}", arguments.filter.unwrap_or_default());
        return ExitCode::FAILURE;
    }
    conclusion.exit_code()
}

fn print_slow_tests() {
    let mut durations = DURATIONS.lock().unwrap();
    durations.sort_by(|a, b| b.cmp(a));
    for (time, name) in durations.iter().take_while(|(time, _)| time.as_secs() >= 10) {
        println!("slow: {:3} s  {name}", time.as_secs());
    }
}
