//! Reading a daemon's metrics.

use std::io::{Read, Write};
use std::net::TcpStream;

use super::{Fixture, TIMEOUT, until};

/// For a configuration's top level.
pub const ANY_PORT: &str = "metrics.listen = '127.0.0.1:0'\n";

/// The status and the body.
pub fn http_get(address: &str, path: &str) -> (u16, String) {
    let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    write!(stream, "GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").unwrap();
    stream.read_to_string(&mut answer).unwrap();
    (answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.to_owned())
}

impl Fixture {
    /// With `ANY_PORT`, and the simulator's cards and these.
    pub fn with_metrics(gpu_facts: &str, more: &str) -> Self {
        let mut fixture = Self::with_gpus_only(gpu_facts);
        fixture.configure(&format!("{ANY_PORT}gpu.timeout = 8\ngpu.mps_memory = '64M'\n{more}"));
        fixture.start_daemon();
        fixture
    }

    pub fn metrics_address(&self) -> String {
        let find = || {
            let log = self.log();
            Some(log.rsplit_once("metrics are at http://")?.1.split('/').next()?.to_owned())
        };
        until("the metrics are served", || find().is_some());
        find().unwrap()
    }

    pub fn scrape(&self) -> String {
        let (status, page) = http_get(&self.metrics_address(), "/metrics");
        assert_eq!(status, 200, "{page}");
        page
    }

    /// The sum of the series that `selector`, a name and then labels as `key=value`, picks.
    pub fn metric(&self, selector: &str) -> Option<f64> {
        let (name, labels) = selector.split_once(' ').unwrap_or((selector, ""));
        let is_picked = |series: &str| {
            let has = |label: &str| series.contains(&format!("{}\"", label.replace('=', "=\"")));
            series.split('{').next() == Some(name) && labels.split_whitespace().all(has)
        };
        let page = self.scrape();
        let samples = page.lines().filter_map(|line| line.rsplit_once(' '));
        let values = samples.filter(|(series, _)| is_picked(series));
        values.map(|(_, value)| value.parse::<f64>().unwrap()).reduce(|a, b| a + b)
    }

    #[track_caller]
    pub fn await_metric(&self, selector: &str, holds: impl Fn(f64) -> bool) {
        until(&format!("{selector} is as expected"), || self.metric(selector).is_some_and(&holds));
    }
}
