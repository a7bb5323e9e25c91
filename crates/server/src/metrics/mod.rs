//! Prometheus metrics, health and readiness routes, and compatibility with cgroup_exporter and dcgm-exporter.

mod cgroup_names;
mod dcgm;
mod gpus;
mod jobs;
mod metric_set;
mod node;
mod server;

pub use server::Exporter;
