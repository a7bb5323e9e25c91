//! The daemon's HTTP servers: the API and the metrics.

pub mod api;
pub mod metrics;
