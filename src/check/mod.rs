//! Finding out what a host can enforce.

mod doctor;

pub use doctor::{Diagnosis, Grade, diagnose, shortfall};
