//! The daemon as a service: reloading its configuration, and answering to systemd.

mod reload;
mod systemd;

pub use reload::{Reloader, vet};
pub use systemd::{announce_ready, announce_stopping, feed_watchdog};
