//! Tests the queue against a small simulated machine that enforces only its capacity.

use proptest::prelude::*;

use super::*;
use jobfence_types::{
    Allocation, ArrayTask, Bytes, CardOffer, Cause, CpuRequest, Gpu, QueueAttributes, Request,
    Verdict, document,
};

const CPUS: u32 = 8;
const MEMORY: u64 = 100;
const GPUS: u32 = 3;
const CONFIG: &str = r#"
    default_partition = "main"
    partitions = { main = {}, urgent = { preempts = ["main"] } }
    users = { u0 = { cpus = 5, gpus = 2 }, u1 = { mem = 70 } }
    accounts.lab = { cpus = 6 }
    qos.high = { priority = 10, gpus = 2 }
    licenses.matlab = 4
"#;

#[derive(Clone, Debug)]
struct TestJob {
    cpus: u32,
    mib: u64,
    gpus: u32,
    user: u32,
    seconds: i64,
    has_limit: bool,
    attributes: QueueAttributes,
}

const SMALL: fn() -> TestJob = || TestJob {
    cpus: 1,
    mib: 1,
    gpus: 0,
    user: 2,
    seconds: 3,
    has_limit: true,
    attributes: QueueAttributes::default(),
};

fn wishes(with_priorities: bool) -> impl Strategy<Value = Vec<(i64, TestJob)>> {
    let size = (1u32..=5, 1u64..=70, 0u32..=2, 0u32..3, 1i64..20, prop::bool::weighted(0.8));
    let wish = (0i64..4, size, any::<[bool; 3]>(), 0u32..8).prop_map(
        move |(pause, size, flags, licences)| {
            let (cpus, mib, gpus, user, seconds, has_limit) = size;
            let attributes = QueueAttributes {
                account: flags[0].then(|| "lab".to_owned()),
                qos: (flags[1] && with_priorities).then(|| "high".to_owned()),
                partition: if flags == [true; 3] && with_priorities { "urgent" } else { "main" }
                    .to_owned(),
                licenses: (licences > 3)
                    .then(|| format!("matlab:{}", licences - 3).parse().unwrap()),
                ..QueueAttributes::default()
            };
            (pause, TestJob { cpus, mib, gpus, user, seconds, has_limit, attributes })
        },
    );
    prop::collection::vec(wish, 1..25)
}

struct Machine {
    queue: Queue,
    clock: i64,
    jobs: BTreeMap<JobId, (TestJob, Report)>,
    /// Each backfill: the job, the head that it overtook, the jobs running then, and the time.
    overtakings: Vec<(JobId, JobId, Vec<JobId>, i64)>,
    preempted: Vec<JobId>,
}

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

fn card(minor: u32) -> Gpu {
    Gpu::sample(minor, "A30", "")
}

impl Machine {
    fn new() -> Self {
        let queue = Queue::new(document::from_toml(CONFIG).unwrap());
        Self {
            queue,
            clock: 0,
            jobs: BTreeMap::new(),
            overtakings: Vec::new(),
            preempted: Vec::new(),
        }
    }

    fn tell(&mut self, id: JobId) {
        let report = self.jobs[&id].1.clone();
        let stage = match report.verdict.state {
            State::Pending => Stage::Waiting,
            State::Running => Stage::Started,
            _ => Stage::Ended,
        };
        let cards =
            (0..GPUS).map(|minor| (CardOffer { gpu: card(minor), slices: None }, true)).collect();
        let supply = Supply {
            cores: vec![1; CPUS as usize],
            memory: Bytes::mib(MEMORY),
            cards,
            ..Supply::default()
        };
        let update = Update { jobs: vec![(report, stage)], supply, has_changed: false };
        for target in self.queue.update(update, at(self.clock)) {
            let reports = self.jobs.values().map(|(_, report)| report);
            let family: Vec<_> =
                reports.filter(|job| job.reference().job == target).map(Report::result).collect();
            self.queue.learn(target, &family);
        }
    }

    fn submit(&mut self, wish: TestJob) -> JobId {
        let id = JobId(self.jobs.len() as u64 + 1);
        let request = Request {
            cpu: CpuRequest::Cores { count: wish.cpus },
            memory_bytes: Bytes::mib(wish.mib),
            gpus: (wish.gpus > 0).then(|| wish.gpus.to_string().parse().unwrap()),
            time_limit_seconds: wish.has_limit.then_some(wish.seconds as f64),
            ..Report::sample().requested
        };
        let report =
            Report::new(id, "job".to_owned(), format!("u{}", wish.user), Uid(wish.user), request);
        self.jobs.insert(id, (wish.clone(), Report { queue: wish.attributes, ..report }));
        self.tell(id);
        self.walk();
        id
    }

    fn state(&self, id: JobId) -> State {
        self.jobs[&id].1.verdict.state
    }

    fn code(&self, id: JobId) -> String {
        self.queue.pending_reason(&self.jobs[&id].1, at(self.clock)).unwrap().code
    }

    fn running(&self) -> Vec<JobId> {
        self.jobs.keys().copied().filter(|id| self.state(*id) == State::Running).collect()
    }

    fn total(&self, ids: &[JobId], amount: impl Fn(&TestJob) -> u64) -> u64 {
        ids.iter().map(|id| amount(&self.jobs[id].0)).sum()
    }

    fn holds(&self, ids: &[JobId]) -> bool {
        self.total(ids, |it| it.cpus.into()) <= CPUS.into()
            && self.total(ids, |it| it.mib) <= MEMORY
            && self.total(ids, |it| it.gpus.into()) <= GPUS.into()
    }

    fn start(&mut self, id: JobId) {
        let others = self.jobs.values().filter(|(_, job)| job.verdict.state == State::Running);
        let taken: Vec<Gpu> =
            others.flat_map(|(_, job)| job.allocation.clone().unwrap().gpus).collect();
        let (wish, report) = self.jobs.get_mut(&id).unwrap();
        let gpus = (0..GPUS)
            .map(card)
            .filter(|gpu| !taken.contains(gpu))
            .take(wish.gpus as usize)
            .collect();
        let cpus = (0..).take(wish.cpus as usize).collect();
        report.allocation = Some(Allocation {
            cpus,
            exclusive: true,
            gpus,
            ..Report::sample().allocation.unwrap()
        });
        (report.verdict.state, report.started_at) = (State::Running, Some(at(self.clock)));
        self.tell(id);
    }

    fn end(&mut self, id: JobId, state: State) {
        let report = &mut self.jobs.get_mut(&id).unwrap().1;
        report.verdict = Verdict { state, ..Verdict::ended(Cause::Exit, "") };
        report.ended_at = Some(at(self.clock));
        self.tell(id);
    }

    /// Runs a scheduling pass, and returns how many jobs it started.
    fn walk(&mut self) -> usize {
        let (mut moves, mut starts) = (Vec::new(), 0);
        while let Some(next) = moves.pop().or_else(|| self.queue.next(at(self.clock))) {
            match next {
                Move::Start(id) => {
                    let (head, running) =
                        (self.queue.pass.head.as_ref().map(|head| head.id), self.running());
                    if self.holds(&[&running[..], &[id]].concat()) {
                        self.overtakings.extend(head.map(|head| (id, head, running, self.clock)));
                        self.start(id);
                        starts += 1;
                    } else {
                        assert_eq!(head, None, "job {id} was to backfill without room");
                        let refusal =
                            Refusal { blocker: StartBlocker::Taken, reason: String::new() };
                        moves = self.queue.refused(id, refusal, at(self.clock));
                    }
                }
                Move::Preempt { victim, .. } => {
                    self.preempted.push(victim);
                    self.jobs.entry(victim).and_modify(|(_, job)| *job = job.clone().unstarted());
                    self.tell(victim);
                }
                Move::Abandon { job, .. } => self.end(job, State::Cancelled),
            }
        }
        self.check_limits();
        starts
    }

    fn check_limits(&self) {
        let sum = |amount: fn(&TestJob) -> u64| self.total(&self.running(), amount);
        assert!(sum(|it| if it.user == 0 { it.cpus.into() } else { 0 }) <= 5);
        assert!(sum(|it| if it.user == 0 { it.gpus.into() } else { 0 }) <= 2);
        assert!(sum(|it| if it.user == 1 { it.mib } else { 0 }) <= 70);
        assert!(sum(|it| it.attributes.account.as_ref().map_or(0, |_| it.cpus.into())) <= 6);
        assert!(sum(|it| it.attributes.qos.as_ref().map_or(0, |_| it.gpus.into())) <= 2);
        assert!(
            sum(|it| it.attributes.licenses.as_ref().map_or(0, |all| all.0["matlab"].into())) <= 4
        );
    }

    fn end_of(&self, id: JobId) -> i64 {
        let (wish, report) = &self.jobs[&id];
        report.started_at.unwrap().as_second() + wish.seconds
    }

    fn tick(&mut self, seconds: i64) {
        for _ in 0..seconds {
            self.clock += 1;
            for id in self.running() {
                if self.end_of(id) <= self.clock {
                    self.end(id, State::Completed);
                }
            }
            self.walk();
        }
    }

    fn play(&mut self, wishes: Vec<(i64, TestJob)>) {
        for (pause, wish) in wishes {
            self.submit(wish);
            self.tick(pause);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..jobfence_types::testing::seeded() })]

    /// `walk` checks each action against the machine's size and the site's limits.
    #[test]
    fn nothing_is_oversubscribed_and_every_job_runs(wishes in wishes(true)) {
        let mut machine = Machine::new();
        let work: i64 = wishes.iter().map(|(_, wish)| wish.seconds).sum();
        machine.play(wishes);
        machine.tick(work);
        prop_assert!(machine.jobs.keys().all(|id| machine.state(*id) == State::Completed));
        prop_assert!(machine.preempted.iter().all(|id| machine.jobs[id].0.attributes.partition == "main"));
    }

    #[test]
    fn backfill_never_delays_the_head(wishes in wishes(false)) {
        let mut machine = Machine::new();
        machine.play(wishes);
        machine.tick(100);
        for (overtaker, head, running, now) in &machine.overtakings {
            let runs_at = |id: &JobId, then| !machine.jobs[id].0.has_limit || machine.end_of(*id) > then;
            let fits_at = |others: &[JobId], then| {
                machine.holds(&others.iter().copied().filter(|id| runs_at(id, then)).chain([*head]).collect::<Vec<_>>())
            };
            let with_it = [&running[..], &[*overtaker]].concat();
            if let Some(promised) = (*now..now + 20).find(|then| fits_at(running, *then)) {
                prop_assert!(fits_at(&with_it, promised));
                continue;
            }
            // No time limit bounds the head's start, so check every combination of jobs that could end first.
            for ended in 0..1u32 << running.len() {
                let left = running.iter().zip(0..).filter(|(_, bit)| ended >> bit & 1 == 0).map(|(id, _)| *id);
                let left: Vec<_> = left.chain([*head]).collect();
                prop_assert_eq!(machine.holds(&left), machine.holds(&[&left[..], &[*overtaker]].concat()));
            }
        }
    }

    #[test]
    fn an_endless_stream_of_small_jobs_starves_none(wishes in wishes(false), stream in wishes(false)) {
        let mut machine = Machine::new();
        let (count, work) = (wishes.len(), wishes.iter().map(|(_, wish)| wish.seconds + 3).sum::<i64>());
        machine.play(wishes);
        let has_waiting = |machine: &Machine| machine.jobs.values().take(count).any(|(_, job)| job.started_at.is_none());
        for (_, like) in stream.iter().cycle() {
            if !has_waiting(&machine) {
                break;
            }
            prop_assert!(machine.clock <= work + 3 * 25);
            let licenses = like.attributes.licenses.as_ref().map(|_| "matlab".parse().unwrap());
            machine.submit(TestJob { cpus: 1, mib: 1, seconds: 3, attributes: QueueAttributes { licenses, ..like.attributes.clone() }, ..like.clone() });
            machine.tick(1);
        }
    }

    #[test]
    fn a_pass_that_goes_on_misses_no_job_that_a_new_one_would_start(wishes in wishes(true)) {
        let mut machine = Machine::new();
        for (pause, wish) in wishes {
            machine.submit(wish);
            machine.queue.restart_pass();
            prop_assert_eq!(machine.walk(), 0);
            machine.tick(pause);
        }
    }
}

#[test]
fn a_short_job_backfills_and_a_long_one_only_on_what_is_spare() {
    let mut machine = Machine::new();
    machine.submit(TestJob { cpus: 5, seconds: 10, ..SMALL() });
    let head = machine.submit(TestJob { cpus: 7, ..SMALL() });
    let [spare, long, short] =
        [99, 11, 10].map(|seconds| machine.submit(TestJob { seconds, ..SMALL() }));
    let codes = [head, spare, long, short].map(|id| machine.code(id));
    assert_eq!(codes, ["Resources", "None", "Priority", "None"]);
    machine.tick(10);
    assert_eq!(machine.running(), [head, spare]);
}

#[test]
fn cpu_jobs_pass_a_job_that_waits_for_a_gpu() {
    let mut machine = Machine::new();
    let unlimited = |cpus, gpus| TestJob { cpus, gpus, has_limit: false, ..SMALL() };
    let ids = [(1, 2), (2, 2), (1, 1), (5, 0), (1, 0)]
        .map(|(cpus, gpus)| machine.submit(unlimited(cpus, gpus)));
    assert_eq!(machine.running(), [ids[0], ids[3]]);
}

#[test]
fn preemption_takes_the_fewest_and_youngest_and_none_in_vain() {
    let mut machine = Machine::new();
    let urgent = |cpus| TestJob {
        cpus,
        attributes: QueueAttributes {
            partition: "urgent".to_owned(),
            ..QueueAttributes::default()
        },
        seconds: 99,
        ..SMALL()
    };
    let [_, young, _] = [3, 3, 2].map(|cpus| {
        machine.tick(1);
        machine.submit(TestJob { cpus, seconds: 99, ..SMALL() })
    });
    let first = machine.submit(urgent(2));
    assert_eq!(
        (machine.state(first), &machine.preempted[..]),
        (State::Running, &[JobId(young.0 + 1)][..])
    );
    let too_large = machine.submit(urgent(7));
    assert_eq!((machine.code(too_large), machine.preempted.len()), ("Resources".to_owned(), 1));
}

#[test]
fn dependencies_follow_jobs_and_arrays() {
    let mut machine = Machine::new();
    let task = |job, index| Some(ArrayTask { job: JobId(job), index, limit: None });
    let mut submit = |array, dependency: &str| {
        let attributes = QueueAttributes {
            array,
            dependency: dependency.parse().ok().filter(|_| !dependency.is_empty()),
            ..QueueAttributes::default()
        };
        machine.submit(TestJob { seconds: 999, attributes, ..SMALL() })
    };
    let [good, bad] = [0, 1].map(|index| submit(task(1, index), ""));
    let twins = [0, 1].map(|index| submit(task(3, index), "aftercorr:1"));
    let others = [
        "afterok:1",
        "afternotok:1",
        "afterany:1",
        "afterok:1_1?afterok:1_0",
        "after:1+1",
        "singleton",
    ]
    .map(|dependency| submit(None, dependency));
    let codes = |machine: &Machine| {
        twins.iter().chain(&others).map(|id| machine.code(*id)).collect::<Vec<_>>()
    };
    assert_eq!(codes(&machine), ["Dependency"; 8]);
    machine.end(good, State::Completed);
    machine.end(bad, State::OutOfMemory);
    machine.tick(59);
    let never = "DependencyNeverSatisfied";
    assert_eq!(
        codes(&machine),
        ["None", never, never, "None", "None", "None", "Dependency", "Dependency"]
    );
    machine.tick(1);
    assert_eq!(machine.state(others[4]), State::Running);
    let circles = |own: JobId, text: &str| {
        machine.queue.would_create_cycle(&[own], &text.parse().unwrap()).contains(&own)
    };
    assert!(circles(JobId(5), "afterok:10") && !circles(JobId(5), "afterok:4"));
}
