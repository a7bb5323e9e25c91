//! A file system or a name service that stops answering, for the daemon and its jobs alone.

use nix::sys::signal::Signal::{SIGCONT, SIGSTOP};

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{ANY_PORT, Fixture, Report, assert_has, http_get, is_alive, kill, until};

tests![
    a_hung_state_disk_is_named_and_lifts_no_limit,
    a_hung_working_directory_holds_up_its_own_job_only,
    a_hung_group_lookup_spares_running_jobs,
];

const SMALL: &str = "--cpus 0.1 --mem 32M";

/// The pid of the process that serves a FUSE mount. Dropping it lets go of whoever waits there.
struct Fuse(i64);

impl Drop for Fuse {
    fn drop(&mut self) {
        kill(self.0, SIGCONT);
    }
}

/// The process ends with the daemon.
fn start_with_fuse(fixture: &mut Fixture, directory: &str) -> Fuse {
    fixture.configure(ANY_PORT);
    let script = format!(
        "mkdir -m 755 ../backing {directory} && touch ../backing/mounted || exit
         setpriv --pdeathsig KILL bindfs -f -o attr_timeout=0,entry_timeout=0 ../backing {directory} > /dev/null &
         echo $! > fuse.pid
         until [ -e {directory}/mounted ]; do kill -0 $! || exit; sleep 0.05; done
         exec \"$@\""
    );
    fixture.install("with-fuse", &script);
    fixture.wrapper = "unshare --mount --propagation private sh ../with-fuse";
    fixture.start_daemon();
    Fuse(fixture.file("fuse.pid").parse().unwrap())
}

fn a_hung_state_disk_is_named_and_lifts_no_limit() {
    let mut fixture = Fixture::without_daemon();
    let fuse = start_with_fuse(&mut fixture, "../state");
    let [stays, late] = [(); 2].map(|()| fixture.occupy(Alice, SMALL));
    let (main, address) = (fixture.main_pid(late), fixture.metrics_address());
    let limit = fixture.show(late).number("/usage/elapsed_seconds") + 10.0;
    fixture.sh(Alice, &format!("jobfence update {late} --time {limit:.0}s")).ok();
    // Its answer follows the journalling of that.
    fixture.submit(Bob, "--hold true");
    kill(fuse.0, SIGSTOP);
    for command in ["submit --hold true", "list"] {
        fixture
            .sh(Bob, &format!("jobfence {command}"))
            .fails(1, "journal.db may hang; running jobs");
    }
    assert_has(fixture.log(), "the node has not answered for 30s");
    let (status, text) = http_get(&address, "/healthz");
    assert_eq!((status, text.contains("state disk may hang")), (503, true));
    until("the time limit is held", || !is_alive(main));
    drop(fuse);
    until("it answers", || fixture.log().contains("the node answers again"));
    fixture.wait(late).assert_ended("TIMEOUT", "time limit");
    fixture.release(stays);
}

fn a_hung_working_directory_holds_up_its_own_job_only() {
    let mut fixture = Fixture::without_daemon();
    let fuse = start_with_fuse(&mut fixture, "remote");
    let neighbour = fixture.occupy(Bob, SMALL);
    kill(fuse.0, SIGSTOP);
    let stuck = fixture.submit(Alice, &format!("{SMALL} --chdir $PWD/remote -o /dev/null true"));
    fixture.run(Bob, "true").0.ok();
    assert_has(fixture.show(stuck).text("/reason"), "the job is starting");
    assert_eq!(http_get(&fixture.metrics_address(), "/healthz").0, 200);
    fixture.sh(Alice, &format!("jobfence cancel {stuck}")).ok();
    fixture.wait(stuck).assert_ended("CANCELLED", "cancelled by");
    fixture.release(neighbour);
}

fn a_hung_group_lookup_spares_running_jobs() {
    let mut fixture = Fixture::without_daemon();
    fixture.wrapper = "unshare --mount --propagation private";
    fixture.start_daemon();
    let neighbour = fixture.occupy(Bob, SMALL);
    let inside = format!("nsenter --mount --target {}", fixture.daemon_pid());
    fixture.sh(Root, &format!("mkfifo fifo && {inside} mount --bind $PWD/fifo /etc/group")).ok();
    let stuck = fixture.submit(Alice, &format!("{SMALL} true"));
    until("it says why", || fixture.show(stuck).text("/reason").contains("the job is starting"));
    fixture.release(neighbour);
    fixture.sh(Alice, &format!("jobfence cancel {stuck}")).ok();
    fixture.wait(stuck).assert_ended("CANCELLED", "cancelled by");
}
