//! Slurm's wire format, authentication and configuration files. No jobfence logic.

pub mod auth;
#[cfg(test)]
mod captures;
pub mod conf;
pub mod hostlist;
pub mod jwt;
pub mod lz4;
pub mod multi_prog;
pub mod munge;
pub mod sack;
pub mod slurm_key;
pub mod wire;
