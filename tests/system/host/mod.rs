//! Tests that need tools which the guest lacks.

pub mod clients;
pub mod clock;
pub mod containers;
pub mod executor;
pub mod manual;
pub mod nvidia;
pub mod openapi;
pub mod prometheus;
mod remote;
pub mod stalls;
pub mod tls;
pub mod transparency;
