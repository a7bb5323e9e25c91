//! Tests that need tools which the guest lacks.

pub mod clients;
pub mod executor;
pub mod nvidia;
pub mod prometheus;
mod remote;
pub mod tls;
