//! Prometheus metrics, with health and readiness routes, and what other exporters expect.

mod cgroup_names;
mod dcgm;
mod gpus;
mod jobs;
mod node;
mod server;
mod sheet;

pub use server::Exporter;
