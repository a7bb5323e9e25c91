//! Ordinary shell and Python idioms give the same output, files and exit status in a job as in a bare shell.

mod idioms;
pub mod slurm;

use crate::harness::{Fixture, User};
use idioms::{Machine, Way};

tests![idioms_work_the_same_under_run, idioms_work_the_same_under_our_sbatch];

fn compare_locally(way: Way) {
    let fixture = Fixture::with_links("");
    Machine { fixture: &fixture, shell: &|line| fixture.shell(User::Alice, line) }
        .compare_with_bare_shell(way);
}

fn idioms_work_the_same_under_run() {
    compare_locally(Way::Run);
}

fn idioms_work_the_same_under_our_sbatch() {
    compare_locally(Way::Sbatch);
}
