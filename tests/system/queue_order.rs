//! What the local queue starts when: priority, backfill, arrays, dependencies, limits and preemption.

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Fixture, Report, assert_has, until};

tests![
    priority_comes_before_arrival,
    a_short_job_backfills_without_delaying_the_head,
    an_array_keeps_to_its_limit_across_a_restart,
    dependencies_wait_for_the_true_ending,
    a_parent_outlives_the_journals_retention,
    holds_and_changes_are_their_owners_or_roots,
    a_job_is_queued_again_on_request,
    no_job_keeps_its_resources_beyond_its_turn,
    dependencies_are_bounded_and_never_missed,
    a_partition_preempts_another_by_requeue,
    partitions_and_qos_give_defaults_and_bounds,
    limits_and_licences_hold_back_only_their_own,
    a_job_starts_now_or_is_refused,
    a_job_gets_the_gpus_that_it_names,
    cpu_jobs_pass_one_that_waits_for_a_gpu,
];

const SMALL: &str = "--cpus 0.1 --mem 16M";

impl Fixture {
    #[track_caller]
    fn await_code(&self, id: u64, code: &str) -> Value {
        until(&format!("job {id} waits as {code}"), || self.show(id)["standing"]["code"] == code);
        self.show(id)
    }

    /// An option that asks for all memory but 32 MiB.
    fn nearly_all_memory(&self) -> String {
        format!("--cpus 0.1 --mem {}B", self.node().number("/memory_bytes") - 33_554_432.0)
    }
}

fn priority_comes_before_arrival() {
    let fixture =
        Fixture::with_config("[queue.qos]\nhigh.priority = 100\n[queue.licenses]\nturn = 1");
    fixture.sh(Root, "jobfence drain --reason test").ok();
    let submit = |options| {
        fixture.submit(
            Alice,
            &format!("{SMALL} -L turn {options} -- sh -c 'echo $JOBFENCE_JOB_ID >> order'"),
        )
    };
    let ids = ["--nice 5", "", "--qos high", ""].map(submit);
    assert_eq!(ids.map(|id| fixture.show(id)["standing"]["priority"].clone()), [-5, 0, 100, 0]);
    fixture.sh(Alice, "jobfence submit --nice -1 -- true").fails(1, "only root may raise");
    fixture.sh(Root, "jobfence update 4 --nice -1; jobfence resume; jobfence wait 1 2 3 4").ok();
    assert_eq!(fixture.file("order"), "3\n4\n2\n1");
}

fn a_short_job_backfills_without_delaying_the_head() {
    let fixture = Fixture::new();
    let running = fixture.occupy(Alice, &format!("{} --time 1h", fixture.nearly_all_memory()));
    let head = fixture.submit(Bob, "--cpus 0.1 --mem 0 -- true");
    let long = fixture.submit(Bob, &format!("{SMALL} --time 2h -- true"));
    let short = fixture.submit(Bob, &format!("{SMALL} --time 30m -- true"));
    fixture.wait(short).assert_ended("COMPLETED", "code 0");
    assert!(fixture.await_code(head, "Resources")["standing"]["expected_start"].is_string());
    assert_eq!(fixture.show(long)["reason"], "the job waits its turn behind job 2");
    fixture.release(running);
    let started = |id| fixture.wait(id).text("/started_at").parse::<jiff::Timestamp>().unwrap();
    assert!(started(head) < started(long));
}

fn an_array_keeps_to_its_limit_across_a_restart() {
    let mut fixture = Fixture::new();
    let task = "echo $SLURM_ARRAY_JOB_ID $SLURM_ARRAY_TASK_ID $SLURM_ARRAY_TASK_{COUNT,MIN,MAX,STEP} $SECRET
        until [ -e go ]; do sleep 0.1; done; [ $SLURM_ARRAY_TASK_ID != 7 ]";
    let array = fixture.submit(
        Alice,
        &format!("{SMALL} --array 1-9:2%2 --env SECRET=swordfish -- bash -c '{task}'"),
    );
    until("two tasks run", || !fixture.file("jobfence-1_3.out").is_empty());
    fixture.stop_daemon(Signal::SIGKILL);
    fixture.start_daemon();
    let last = fixture.await_code(array, "JobArrayTaskLimit");
    assert_eq!(
        (&last["queue"]["array"]["index"], &fixture.node()["running_jobs"]),
        (&9.into(), &2.into())
    );
    fixture.sh(Alice, "jobfence cancel 1_5; touch go").ok();
    let waited = fixture.sh(Alice, "jobfence wait 1");
    let states: Vec<_> =
        waited.out.lines().map(|line| line.split([' ', ':']).nth(2).unwrap()).collect();
    assert_eq!(states, ["COMPLETED", "COMPLETED", "CANCELLED", "FAILED", "COMPLETED"]);
    assert_eq!(fixture.sh(Alice, "jobfence logs 1_9").ok(), "1 9 5 1 9 2 swordfish");

    let held = fixture.submit(Alice, "--array 0-999 --hold -- true");
    fixture.sh(Bob, &format!("jobfence cancel {held}")).fails(1, "belongs to");
    fixture.sh(Alice, &format!("jobfence cancel {held}")).ok();
    assert_eq!(fixture.node()["pending_jobs"], 0);
    fixture
        .sh(Alice, "jobfence submit --array 10001 -- true")
        .fails(1, "indices must be below 10001");
    fixture.sh(Alice, "jobfence submit --array 0-10000 -- true").fails(1, "10000 unfinished jobs");
}

fn dependencies_wait_for_the_true_ending() {
    let fixture = Fixture::new();
    // Its shell exits 0, but it has run out of memory.
    let parent =
        fixture.submit(Alice, "--cpus 0.5 --mem 16M --hold -- sh -c 'tail /dev/zero; true'");
    let after = |options: &str| fixture.submit(Alice, &format!("{SMALL} {options} -- true"));
    let [ok, not_ok, killed] =
        ["-d afterok:1", "-d afternotok:1", "-d afterok:1 --kill-on-invalid-dep"].map(after);
    let grandchild = after(&format!("-d afterany:{ok}"));
    assert_eq!(fixture.show(ok)["reason"], "the job waits for its dependency afterok:1");
    fixture
        .sh(Alice, &format!("jobfence update {ok} -d afterok:{grandchild}"))
        .fails(1, "wait for itself");
    fixture.sh(Alice, &format!("jobfence release {parent}")).ok();
    fixture.wait(not_ok).assert_ended("COMPLETED", "code 0");
    fixture.wait(killed).assert_ended("CANCELLED", "its dependency afterok:1 can never be met");
    assert_has(fixture.await_code(ok, "DependencyNeverSatisfied").text("/reason"), "can never run");
    fixture.await_code(grandchild, "Dependency");
    fixture.sh(Alice, &format!("jobfence update {ok} -d ''")).ok();
    fixture.wait(grandchild).assert_ended("COMPLETED", "code 0");

    fixture.sh(Alice, "jobfence submit -d afterok:999 -- true").fails(1, "there is no job 999");
    fixture.wait(after("-d afterany:999")).assert_ended("COMPLETED", "code 0");
    let first = fixture.occupy(Alice, &format!("{SMALL} -J one"));
    let second = after("-J one -d singleton");
    fixture
        .wait(fixture.submit(Bob, &format!("{SMALL} -J one -d singleton -- true")))
        .assert_ended("COMPLETED", "code 0");
    fixture.await_code(second, "Dependency");
    fixture.release(first);
    fixture.wait(second).assert_ended("COMPLETED", "code 0");
    let later = fixture.wait(after("--begin now+2"));
    let time = |pointer| later.text(pointer).parse::<jiff::Timestamp>().unwrap();
    assert!(
        time("/started_at") >= time("/queue/begin") && time("/queue/begin") > time("/submitted_at")
    );
}

fn a_parent_outlives_the_journals_retention() {
    let mut fixture = Fixture::with_config("journal.keep_jobs = 1");
    let parent = fixture.submit(Alice, "--hold -- false");
    let child = fixture.submit(Alice, &format!("--hold -d afterok:{parent} -- true"));
    fixture
        .sh(
            Alice,
            "jobfence release 1; jobfence wait 1; jobfence run -- true; jobfence run -- true",
        )
        .ok();
    fixture.stop_daemon(Signal::SIGTERM);
    fixture.start_daemon();
    fixture.sh(Alice, "jobfence show 3").fails(1, "older than the journal keeps");
    fixture.sh(Alice, &format!("jobfence release {child}")).ok();
    fixture.await_code(child, "DependencyNeverSatisfied");
}

fn holds_and_changes_are_their_owners_or_roots() {
    let fixture = Fixture::new();
    let id = fixture.submit(
        Alice,
        "--hold --time 1h --mem 16M -- sh -c 'echo $SLURM_JOB_NAME $SLURM_MEM_PER_NODE'",
    );
    fixture.await_code(id, "JobHeldUser");
    fixture.sh(Alice, "jobfence update 1 -J renamed --mem 32M --time 30m --comment why").ok();
    fixture.sh(Alice, "jobfence update 1 --time 1h").fails(1, "only root may raise");
    fixture.sh(Alice, "jobfence update 1 --mem 900T").fails(1, "can never be granted");
    fixture.sh(Bob, "jobfence hold 1").fails(1, "belongs to");
    fixture.sh(Root, "jobfence hold 1").ok();
    fixture.await_code(id, "JobHeldAdmin");
    fixture
        .sh(Alice, "jobfence hold 1; jobfence update 1 --nice 1; jobfence release 1")
        .fails(1, "only root may release");
    fixture.sh(Root, "jobfence release 1").ok();
    assert_eq!(fixture.wait(id)["queue"]["comment"], "why");
    assert_eq!(fixture.output(id), "renamed 32");

    let running = fixture.occupy(Alice, SMALL);
    fixture.sh(Alice, "jobfence update 2 --mem 1G").fails(1, "has started");
    fixture.sh(Alice, "jobfence hold 2").fails(1, "is RUNNING");
    fixture.sh(Alice, "jobfence update 2 -J late").ok();
    fixture.release(running);
    assert_eq!(fixture.show(running)["name"], "late");
}

fn a_job_is_queued_again_on_request() {
    let fixture = Fixture::new();
    let script = "echo ready ${SLURM_RESTART_COUNT:-0}; [ -e last ] || sleep 600";
    let id = fixture.start(Alice, &format!("{SMALL} --open-mode append -- sh -c '{script}'"));
    fixture.sh(Alice, "jobfence requeue 1").ok();
    until("it runs again", || fixture.output(id).contains("ready 1"));
    fixture.sh(Alice, "jobfence requeue 1 --hold").ok();
    fixture.await_code(id, "JobHeldUser");
    fixture.sh(Alice, "touch last; jobfence release 1").ok();
    assert_eq!(
        (fixture.wait(id)["attempt"].clone(), fixture.output(id)),
        (3.into(), "ready 0\nready 1\nready 2".into())
    );

    let once = fixture.occupy(Alice, &format!("{SMALL} --no-requeue"));
    fixture.sh(Alice, &format!("jobfence requeue {once}")).fails(1, "may not run again");
    fixture.release(once);
    let stubborn =
        fixture.start(Alice, &format!("{SMALL} -- sh -c 'trap \"\" TERM; echo ready; sleep 600'"));
    fixture.sh(Alice, "jobfence requeue 3; jobfence cancel 3; jobfence signal --all 3 KILL").ok();
    assert_eq!(fixture.wait(stubborn)["attempt"], 1);

    let held = fixture.occupy(Alice, SMALL);
    fixture.sh(Alice, &format!("jobfence requeue {held} --hold")).ok();
    fixture.await_code(held, "JobHeldUser");
    fixture.sh(Alice, &format!("jobfence cancel {held}")).ok();
    fixture.wait(held).assert_ended("CANCELLED", "while it waited to run again");
}

fn no_job_keeps_its_resources_beyond_its_turn() {
    let fixture =
        Fixture::with_config("queue.licenses.turn = 1\nqueue.partitions.main.max_time = '1h'");
    let hog = fixture.occupy(Alice, &format!("{SMALL} -L turn"));
    let other = fixture.submit(Bob, &format!("{SMALL} -L turn -- true"));
    fixture.sh(Alice, "jobfence suspend 1").fails(1, "only root may suspend job 1");
    fixture.sh(Root, "jobfence suspend 1 && jobfence resume 1").ok();
    fixture.sh(Alice, "jobfence requeue 1").ok();
    fixture.wait(other).assert_ended("COMPLETED", "code 0");
    fixture.sh(Alice, &format!("jobfence cancel {hog}")).ok();

    fixture.submit(Alice, "--hold -- true");
    fixture.sh(Root, "jobfence update 3 --time 5h").ok();
    fixture.sh(Alice, "jobfence update 3 --comment granted").ok();
    fixture.sh(Alice, "jobfence update 3 --time 4h").fails(1, "too long");
}

fn dependencies_are_bounded_and_never_missed() {
    let fixture = Fixture::new();
    let late = fixture.submit(Alice, &format!("{SMALL} --hold --nice 50 -J twin -- sleep 600"));
    let eager = fixture.submit(Alice, &format!("{SMALL} -d after:{late} -- true"));
    fixture.submit(Alice, &format!("{SMALL} -d singleton -J twin -- true"));
    fixture.sh(Alice, "jobfence update 1 -d afterok:3").fails(1, "wait for itself");
    let many = format!("jobfence submit --array 0-999 -d afterok{} -- true", ":1".repeat(101));
    fixture.sh(Alice, &many).fails(1, "100000 dependencies");
    fixture.sh(Alice, "jobfence release 1").ok();
    fixture.wait(eager).assert_ended("COMPLETED", "code 0");
    fixture.sh(Alice, "jobfence cancel 1 3").ok();
}

fn a_partition_preempts_another_by_requeue() {
    let fixture = Fixture::with_config("[queue.partitions]\nmain.preempts = ['spare']\nspare = {}");
    let (most, loop_) = (
        fixture.nearly_all_memory(),
        "-- sh -c 'echo ready; [ -n \"$SLURM_RESTART_COUNT\" ] || sleep 600'",
    );
    let spared = fixture.occupy(Bob, &format!("{SMALL} -p spare"));
    let victim = fixture.start(Bob, &format!("{most} -p spare --now {loop_}"));
    fixture.run(Alice, "--cpus 0.1 --mem 64M -- true").0.ok();
    let again = fixture.wait(victim);
    assert_eq!((&again["state"], &again["attempt"]), (&"COMPLETED".into(), &2.into()));
    assert_has(
        again["notes"].to_string(),
        "attempt 1 ended as PREEMPTED: the job was preempted by job 3",
    );

    let once = fixture.start(Bob, &format!("{most} -p spare --no-requeue {loop_}"));
    fixture.run(Alice, "--cpus 0.1 --mem 64M -- true").0.ok();
    fixture.wait(once).assert_ended("PREEMPTED", "preempted by job 5");
    fixture.release(spared);
}

fn partitions_and_qos_give_defaults_and_bounds() {
    let fixture = Fixture::with_config(&format!(
        "[queue]\ndefault_partition = 'short'\n\
         [queue.partitions]\nshort = {{ default_time = '10m', max_time = '1h', default_mem_per_cpu = 24, max_mem = 48 }}\n\
         long = {{ max_time = '2d', max_mem = 64 }}\n\
         [queue.qos]\ndebug.max_time = '5m'\nvip.users = [{:?}]",
        Bob.name()
    ));
    let got = |options: &str| {
        let job = fixture.run(Alice, &format!("{options} -- sh -c 'echo $SLURM_JOB_PARTITION'"));
        (
            job.0.ok(),
            job.1.number("/requested/time_limit_seconds"),
            job.1.number("/requested/memory_bytes") / 1_048_576.0,
        )
    };
    assert_eq!(got(""), ("short".to_owned(), 600.0, 24.0));
    assert_eq!(got("--qos debug --mem 0"), ("short".to_owned(), 300.0, 48.0));
    assert_eq!(got("-p long"), ("long".to_owned(), 172_800.0, 64.0));
    for (options, message) in [
        ("-p gpu", "there is no \"gpu\"; this node has long, short"),
        ("--time 2h", "2h is too long; its partition allows 1h"),
        ("--time unlimited --qos debug", "its QoS allows 5m"),
        ("--mem 49M", "the partition short allows 48 MiB"),
        ("--qos vip", "may not use vip"),
        ("-L matlab", "this node has none"),
    ] {
        fixture.sh(Alice, &format!("jobfence submit {options} -- true")).fails(1, message);
    }
    fixture.submit(Alice, "--hold -p long --mem 16M -- true");
    fixture.sh(Alice, "jobfence update 4 -p short").fails(1, "its partition allows 1h");
}

fn limits_and_licences_hold_back_only_their_own() {
    let mut fixture = Fixture::with_config(&format!(
        "[queue]\nusers.'*'.mem = 48\naccounts.lab = {{ cpus = 1, users = [{:?}] }}\nlicenses.matlab = 8",
        Bob.name()
    ));
    let first = fixture.occupy(Alice, "--cpus 0.1 --mem 32M -L matlab:6");
    let over = fixture.submit(Alice, "--cpus 0.1 --mem 32M -- true");
    let behind = fixture.submit(Alice, &format!("{SMALL} -- true"));
    let limited = format!("the user {} is limited to 48 MiB of memory", Alice.name());
    assert_has(
        fixture.await_code(over, "AssocGrpMemLimit").text("/reason"),
        &format!("{limited}, and has 32 MiB"),
    );
    assert_has(fixture.await_code(behind, "AssocGrpMemLimit").text("/reason"), "behind job 2");
    let other = fixture.occupy(Bob, "--cpus 0.6 --mem 16M -L matlab:2");
    let unlicensed = fixture.submit(Bob, &format!("{SMALL} -L matlab -- true"));
    let of_lab = fixture.submit(Bob, "--cpus 0.6 --mem 16M -- true");
    fixture.await_code(unlicensed, "Licenses");
    assert_has(fixture.await_code(of_lab, "AssocGrpCpuLimit").text("/reason"), "the account lab");
    fixture
        .sh(Alice, "jobfence submit --mem 64M -- true")
        .fails(1, &format!("could never run: it asks for 64 MiB of memory, and {limited}"));
    fixture.sh(Alice, "jobfence submit -A lab -- true").fails(1, "may not use lab");

    fixture.stop_daemon(Signal::SIGTERM);
    fixture.configure("queue.licenses.stata = 1");
    fixture.start_daemon();
    fixture.sh(Root, &format!("jobfence wait {over} {behind} {of_lab}")).ok();
    assert_has(
        fixture.show(unlicensed).text("/reason"),
        "the job can never run: it asks for 1 matlab",
    );
    [first, other].into_iter().for_each(|id| fixture.release(id));
}

fn a_job_starts_now_or_is_refused() {
    let fixture = Fixture::new();
    let first = fixture.occupy(Alice, "-c 1 --mem 16M");
    let cpus = fixture.show(first).text("/allocation/cpus").to_owned();
    let submit = format!("jobfence submit --now --key k --cpu-list {cpus} --mem 16M -- true");
    fixture.sh(Bob, &submit).fails(1, "which are taken");
    assert_eq!(
        (&fixture.show(2)["cause"], &fixture.node()["pending_jobs"]),
        (&"refused".into(), &0.into())
    );
    fixture.release(first);
    assert_eq!([(); 2].map(|()| fixture.sh(Bob, &submit).ok()), ["3", "3"]);
    assert!(fixture.show(3)["started_at"].is_string());
    let keys =
        |user| fixture.sh(user, "jobfence list --all --json").json()[2]["queue"]["key"].clone();
    assert_eq!([keys(Bob), keys(Alice)], ["k".into(), Value::Null]);
    fixture.sh(Root, "jobfence drain --reason fan").ok();
    fixture.sh(Bob, "jobfence run --now -- true").fails(143, "the node is drained: fan");
}

fn a_job_gets_the_gpus_that_it_names() {
    let fixture = Fixture::with_gpus("", "");
    let gpus = fixture.gpus();
    let (uuid, minor) = (gpus.text("/gpus/1/uuid"), &gpus["gpus"][1]["minor"]);
    let holder = fixture.hold_gpu(Alice, &format!("--now --gpu-list {minor}"), 1);
    assert_eq!(fixture.show(holder).text("/allocation/gpus/0/uuid"), uuid);
    fixture
        .sh(Bob, &format!("jobfence submit --now {SMALL} --gpu-list {uuid} -- true"))
        .fails(1, "1 GPU, with 0 free");
    fixture.sh(Bob, "jobfence submit --gpu-list GPU-none -- true").fails(1, "there is no GPU");
    fixture.release(holder);
    let share =
        fixture.run(Bob, &format!("--now {SMALL} --gpu-list {uuid} --gpu-mem 1G -- true")).1;
    assert_eq!((share.text("/allocation/gpus/0/uuid"), share.text("/state")), (uuid, "COMPLETED"));
    assert_eq!(share["allocation"]["gpu_memory_bytes"], 1 << 30);
}

fn cpu_jobs_pass_one_that_waits_for_a_gpu() {
    let fixture = Fixture::with_gpus("", &format!("[queue.users]\n{:?}.gpus = 1", Bob.name()));
    let half = fixture.hold_gpu(Bob, "--gres mps:50", 1);
    let over = fixture.submit(Bob, &format!("{SMALL} --gpus 1 -- true"));
    assert_has(
        fixture.await_code(over, "AssocGrpGRES").text("/reason"),
        "limited to 1 GPUs, and has 0.5 GPUs in use",
    );
    let head = fixture.submit(Alice, &format!("{SMALL} --gpus 3 -- true"));
    fixture.await_code(head, "Resources");
    let on_gpu = fixture.submit(Alice, &format!("{SMALL} --gpus 1 -- true"));
    fixture.run(Alice, &format!("{SMALL} -- true")).0.ok();
    fixture.await_code(on_gpu, "Priority");
    fixture.release(half);
    fixture.sh(Root, &format!("jobfence wait {over} {head} {on_gpu}")).ok();
}
