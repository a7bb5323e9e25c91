//! Collects the series of one scrape. Nothing is kept between scrapes, so a job's series vanish when the job ends.

use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};
use prometheus::{Encoder, TextEncoder};

use jobfence_types::{Enforcement, Level, printable};

/// Maximum length of a label value, in characters. Users control some values.
const MAX_VALUE: usize = 200;

#[derive(Clone, Default)]
pub struct Labels(Vec<LabelPair>);

impl Labels {
    pub fn with(&self, name: &str, value: impl ToString) -> Self {
        self.with_unescaped(name, printable(&value.to_string()).chars().take(MAX_VALUE).collect())
    }

    /// Adds a label without escaping or truncating it. Only for values that the daemon generates.
    pub fn with_unescaped(&self, name: &str, value: String) -> Self {
        let mut pair = LabelPair::default();
        pair.set_name(name.to_owned());
        pair.set_value(value);
        Self(self.0.iter().cloned().chain([pair]).collect())
    }
}

pub struct MetricSet(pub Vec<MetricFamily>);

impl MetricSet {
    /// Adds a metric family: a counter if `name` ends in `_total`, otherwise a gauge.
    pub fn add(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (Labels, f64)>) {
        let is_counter = name.ends_with("_total");
        let metric = |(labels, value): (Labels, f64)| {
            let mut metric = Metric::from_label(labels.0);
            if is_counter {
                let mut counter = Counter::default();
                counter.set_value(value);
                metric.set_counter(counter);
            } else {
                let mut gauge = Gauge::default();
                gauge.set_value(value);
                metric.set_gauge(gauge);
            }
            metric
        };
        let mut family = MetricFamily::default();
        family.set_name(name.to_owned());
        family.set_help(help.to_owned());
        family.set_field_type(if is_counter { MetricType::COUNTER } else { MetricType::GAUGE });
        family.set_metric(series.into_iter().map(metric).collect());
        self.0.extend((!family.get_metric().is_empty()).then_some(family));
    }

    pub fn add_one(&mut self, name: &str, help: &str, value: f64) {
        self.add(name, help, [(Labels::default(), value)]);
    }

    /// One series for each item that has a value.
    pub fn add_each<T>(
        &mut self,
        name: &str,
        help: &str,
        items: &[(Labels, T)],
        value: impl Fn(&T) -> Option<f64>,
    ) {
        self.add(
            name,
            help,
            items.iter().filter_map(|(labels, item)| Some((labels.clone(), value(item)?))),
        );
    }

    pub fn encode(&self) -> prometheus::Result<Vec<u8>> {
        let mut text = Vec::new();
        TextEncoder::new().encode(&self.0, &mut text).map(|()| text)
    }
}

/// One series per resource, with the level as a number so that alerts can compare it. `gpu` is omitted at level none.
pub fn levels(labels: &Labels, levels: Enforcement) -> impl Iterator<Item = (Labels, f64)> {
    let Enforcement { memory, cpu, pids, io, devices, gpu, scratch, signals } = levels;
    let always = [
        ("memory", memory),
        ("cpu", cpu),
        ("pids", pids),
        ("io", io),
        ("devices", devices),
        ("scratch", scratch),
        ("signals", signals),
    ];
    let all = always.into_iter().chain((gpu != Level::None).then_some(("gpu", gpu)));
    all.map(move |(resource, level)| (labels.with("resource", resource), f64::from(level as u8)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_text_stays_one_short_value() {
        let mut metrics = MetricSet(Vec::new());
        let name = format!("a\"}} 1\nb\\{}", "é".repeat(900));
        metrics.add("info", "Help.", [(Labels::default().with("name", name), 1.0)]);
        let text = String::from_utf8(metrics.encode().unwrap()).unwrap();
        let expected = format!(r#"info{{name="a\"}} 1\\nb\\{}"}} 1"#, "é".repeat(191));
        assert_eq!(text.lines().skip(2).collect::<Vec<_>>(), [expected]);
    }
}
