//! Service management: configuration reload, and systemd's notifications and watchdog.

mod reload;
mod systemd;

pub use reload::{Reloader, check_config};
pub use systemd::{announce_ready, announce_stopping, feed_watchdog};
