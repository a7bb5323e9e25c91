//! Prometheus metrics, with health and readiness routes, and what other exporters expect.

mod cgroup_names;
mod dcgm;
mod gpus;
mod jobs;
mod metric_set;
mod node;
mod server;

pub use server::Exporter;
