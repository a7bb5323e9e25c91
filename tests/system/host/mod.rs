//! Tests that need tools which the guest lacks.

pub mod nvidia;
