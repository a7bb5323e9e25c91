//! Bad input names the field, the value and the mend, and starts nothing.

use std::fs;

use crate::harness::User::{Alice, Root};
use crate::harness::{Fixture, Report};

tests![
    bad_requests_are_refused_at_once,
    a_refusal_spares_the_report_file,
    spec_files_read_alike_however_they_were_saved,
    a_bad_configuration_stops_the_daemon,
    a_scripts_directives_are_not_dropped_in_silence,
    a_script_that_uses_srun_gets_no_advice_on_its_signal,
];

fn bad_requests_are_refused_at_once() {
    let fixture = Fixture::new();
    fs::write(fixture.work.join("typo.toml"), "cpus_per_tsk = 1\n").unwrap();
    fs::write(fixture.work.join("bad.json"), "// a job\n{\"mem\": 64}\n").unwrap();
    let cases = [
        ("--spec bad.json", 125, "not valid JSON: expected value at column 1 (line 1)"),
        ("--mem 64X", 2, "\"64X\" is not a size: write a number and a unit"),
        ("--mem -5", 2, "\"-5\" is not a size"),
        ("--time soon", 2, "\"soon\" is not a time limit: write 90s"),
        ("--signal NOPE@5", 2, "\"NOPE\" is not a signal"),
        ("--memory 1G", 2, "a similar argument exists: '--mem'"),
        ("--mem 900T", 125, "mem: 900 TiB can never be granted; this node gives jobs at most"),
        ("-c 9999", 125, "cpus_per_task: 9999 can never be granted"),
        ("-c 1 --cpus 0.5", 125, "cpus: it cannot be combined with cpus_per_task"),
        ("--kill-wait 2d", 125, "kill_wait: 2d is too long; this node allows 10m"),
        (
            "--spec typo.toml",
            125,
            "typo.toml: cpus_per_tsk: unknown key `cpus_per_tsk`; did you mean `cpus_per_task`? (line 1)",
        ),
        ("-J $(printf %0200d) -o $(printf %%x%.0s {1..30})", 125, "output: it has 60"),
        ("--spec absent.json", 125, "absent.json: No such file"),
        ("--report /no/such/dir", 125, "--report: cannot write /no/such/dir"),
    ];
    for (options, code, message) in cases {
        for run in ["run", "run --standalone"] {
            fixture
                .sh(Root, &format!("jobfence {run} {options} -- touch ran"))
                .fails(code, message);
        }
    }
    fixture.sh(Alice, "jobfence submit").fails(1, "command: there is no program to run");
    assert_eq!(fixture.sh(Alice, "jobfence list --all --json").ok(), "[]");
    assert!(!fixture.work.join("ran").exists());
}

fn a_refusal_spares_the_report_file() {
    let fixture = Fixture::new();
    let refused = "jobfence run --mem 900T --report";
    fixture.sh(Alice, &format!("echo earlier > old; {refused} old true; {refused} new true"));
    assert_eq!(
        (fixture.file("old").as_str(), fixture.work.join("new").exists()),
        ("earlier", false)
    );
    fixture.sh(Alice, "jobfence run --report old true").ok();
    assert!(fixture.file("old").starts_with('{'));
}

fn spec_files_read_alike_however_they_were_saved() {
    let fixture = Fixture::new();
    let toml = "command = [\"echo\", \"café\"]\nmem = \"64M\"\ntime = \"1h30m\"\ncpus = 0.5\n";
    let json = "{\"command\": [\"echo\", \"café\"],\n\"mem\": 64, \"time\": \"1:30:00\", \"cpus\": \"0.5\"}\n";
    let windows = |text: &str| {
        format!(
            "\u{feff}{}",
            text.replace('\n', " \r\n").replace("64M", "64mb").replace("1h30m", "1H30M")
        )
    };
    for text in [toml.to_owned(), json.to_owned(), windows(toml), windows(json)] {
        fs::write(fixture.work.join("spec"), text).unwrap();
        let (ran, report) = fixture.run(Alice, "--spec spec");
        assert_eq!(ran.ok(), "café");
        let asked = ["memory_bytes", "time_limit_seconds", "cpu/cpus"]
            .map(|key| report.number(&format!("/requested/{key}")));
        assert_eq!(asked, [67_108_864.0, 5400.0, 0.5]);
    }
    let (ran, report) = fixture.run(Alice, "--spec spec -c 1 -- echo other");
    assert_eq!((ran.ok().as_str(), report.text("/requested/cpu/kind")), ("other", "cores"));
}

fn a_bad_configuration_stops_the_daemon() {
    let fixture = Fixture::without_daemon();
    let daemon = format!("jobfence daemon --config {:?}", fixture.config);
    let cases = [
        ("minimum_levl = \"watched\"", "unknown key `minimum_levl`; did you mean `minimum_level`?"),
        ("[node]\nreserved_memory = \"900T\"", "node.reserved_memory: 900 TiB leaves jobs none"),
        ("[node]\ncpus = \"4000\"", "node.cpus: \"4000\" is not among this node's CPUs"),
        ("cgroup_root = \"/var/tmp\"", "is not in a cgroup v2 file system"),
    ];
    for (text, message) in cases {
        fixture.configure(text);
        fixture.sh(Root, &daemon).fails(1, message);
    }
    fixture.configure("");
    let state = fixture.state_dir();
    fixture.sh(Root, &format!("mkdir -m 777 {state:?}; {daemon}")).fails(1, "lets others in");
    assert!(!fixture.socket.exists());
}

fn a_scripts_directives_are_not_dropped_in_silence() {
    let fixture = Fixture::new();
    let script = "#!/bin/sh\n#SBATCH --gres=gpu:1 --array=0-3\ntouch ran\n";
    fs::write(fixture.work.join("it.sh"), script).unwrap();
    let spec = serde_json::json!({"script": script});
    fs::write(fixture.work.join("it.json"), spec.to_string()).unwrap();
    let refusal = "line 2 is a #SBATCH directive, which only sbatch reads";
    for (line, code) in [
        ("submit --script it.sh", 1),
        ("submit --spec it.json", 1),
        ("run --script it.sh", 125),
        ("run --standalone --script it.sh", 125),
    ] {
        fixture.sh(Alice, &format!("jobfence {line}")).fails(code, refusal);
    }
    assert_eq!(fixture.sh(Alice, "jobfence list --all --json").ok(), "[]");
    assert!(!fixture.work.join("ran").exists());
    fixture
        .sh(Root, "chmod +x it.sh; jobfence submit --wait ./it.sh")
        .fails(0, "the #SBATCH lines of ./it.sh have no effect; `jobfence sbatch` obeys them");
    // In a here-document they are another script's.
    fixture
        .sh(Alice, r"printf '#!/bin/sh\ncat <<E\n#SBATCH -H\nE\n' > a; jobfence run --script a")
        .ok();
}

fn a_script_that_uses_srun_gets_no_advice_on_its_signal() {
    let fixture = Fixture::with_links("");
    let advice = |script| {
        fixture.sh(Alice, &format!("sbatch -H -t 10 --signal USR1@60 --wrap '{script}'")).err
    };
    assert_eq!(advice("srun python3 train.py"), "");
    assert!(advice("python3 train.py").contains("with srun, or have the script trap the signal"));
}
