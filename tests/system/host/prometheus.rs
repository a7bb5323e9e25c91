//! Debian's Prometheus on a node that runs jobs, with the dashboard's queries and the alert rules.

use std::net::TcpListener;
use std::process::Command;

use serde_json::Value;

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{ANY_PORT, Fixture, H100, RunExt, read, until};

tests![promtool_passes_the_alert_rules, every_panel_has_data_and_alerts_follow_the_node];

const MONITORING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/monitoring");

fn promtool_passes_the_alert_rules() {
    for line in ["check rules --lint-fatal alerts.yml", "test rules alerts-test.yml"] {
        Command::new("promtool").args(line.split(' ')).current_dir(MONITORING).run().ok();
    }
}

/// As Grafana would send them.
fn dashboard_queries() -> Vec<String> {
    let dashboard: Value =
        serde_json::from_str(&read(format!("{MONITORING}/dashboard.json"))).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    let targets = panels.iter().filter_map(|panel| panel["targets"].as_array()).flatten();
    let fill = |query: &str| query.replace("$node", ".*").replace("$__rate_interval", "2m");
    targets.map(|target| fill(target["expr"].as_str().unwrap())).collect()
}

fn every_panel_has_data_and_alerts_follow_the_node() {
    let facts = format!("{H100}mig GPU-d\n");
    let mut fixture = Fixture::with_gpus_only(&facts);
    let hooks = fixture.install_hooks(&[(
        "prolog",
        "[ $SLURM_JOB_COMMENT != slow ] || until [ -e $work/go ]; do sleep 0.1; done; true",
    )]);
    fixture.configure(&format!("{ANY_PORT}metrics.cgroup_exporter_names = true\n{hooks}"));
    fixture.start_daemon();
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let config = serde_json::json!({
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [format!("{MONITORING}/alerts.yml")],
        "scrape_configs": [{"job_name": "jobfence", "static_configs": [{"targets": [fixture.metrics_address()]}]}],
    });
    fixture.install("prometheus.yml", &config.to_string());
    let start = format!(
        "exec prometheus --config.file ../prometheus.yml --storage.tsdb.path tsdb --web.listen-address {address} 2> prometheus.log"
    );
    let _prometheus = fixture.shell(Root, &start).background();
    let query = |text: &str| {
        let url = format!("http://{address}/api/v1/query");
        let answer = Command::new("curl")
            .args(["-s", &url, "--data-urlencode", &format!("query={text}")])
            .run();
        let answer: Value = serde_json::from_str(&answer.out).unwrap_or_default();
        assert_ne!(answer["status"], "error", "{text}: {answer}");
        answer["data"]["result"].as_array().cloned().unwrap_or_default()
    };
    let alerts = || -> Vec<Value> {
        let names = query("sort(count by (alertname) (ALERTS))");
        let mut names: Vec<_> = names.iter().map(|it| it["metric"]["alertname"].clone()).collect();
        names.sort_by_key(Value::to_string);
        names
    };
    until("Prometheus scrapes", || !query("up == 1").is_empty());

    // A job in its Prolog has no fence yet, which is no weak one.
    let slow = fixture.submit(Alice, "--cpus 0.1 --mem 32M --comment slow true");
    until("it has been seen thrice", || {
        !query("count_over_time(jobfence_job_info[1m]) > 2").is_empty()
    });
    assert_eq!(alerts(), [""; 0]);
    fixture.sh(Root, "touch go").ok();
    fixture.wait(slow);

    fixture.hold_gpu(Alice, r#"-J 'a "quoted\ näme' --gpus t4:1 --gpu-mem 2G"#, 500);
    fixture.hold_gpu(Bob, "--gres gpu:1g.10gb:1", 3000);
    fixture.sh(
        Bob,
        "jobfence wait $(jobfence submit --array 1-6 --cpus 0.5 --mem 16M tail /dev/zero)",
    );
    fixture.sh(Root, "jobfence drain --reason fans").ok();
    let queries = dashboard_queries();
    assert!(queries.len() > 30);
    for text in queries {
        until(&format!("{text} has a number"), || {
            query(&text).iter().any(|it| it["value"][1] != "NaN")
        });
    }
    assert_eq!(query("jobfence_job_info{jobid='2'}")[0]["metric"]["name"], r#"a "quoted\ näme"#);
    let page = fixture.scrape();
    // cgroup_exporter's names do not keep Prometheus's conventions.
    let own: String = page.split_inclusive('\n').filter(|line| !line.contains("cgroup_")).collect();
    Command::new("promtool").args(["check", "metrics"]).feed(own.as_bytes()).ok();

    fixture.simulate(&format!("{facts}xid GPU-d 79\nlost GPU-a"));
    let expected = ["GpuAllocatedButIdle", "GpuUnhealthy", "NodeDrained", "OomBurst"];
    until("the alerts are raised", || alerts() == expected.map(|name| format!("Jobfence{name}")));
}
