//! What the daemon tells systemd. Without `NOTIFY_SOCKET` all of it does nothing.

use sd_notify::NotifyState;

use crate::node::{self, Node};

fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}

pub fn announce_ready(status: &str) {
    notify(&[NotifyState::Ready, NotifyState::Status(status)]);
}

pub fn announce_stopping() {
    notify(&[NotifyState::Stopping]);
}

/// Each ping follows an answer from the registry's thread, so it vouches for both threads.
pub async fn feed_watchdog(node: &Node) -> node::Error {
    let Some(deadline) = sd_notify::watchdog_enabled() else {
        return std::future::pending().await;
    };
    loop {
        if let Err(error) = node.ping().await {
            return error;
        }
        notify(&[NotifyState::Watchdog]);
        tokio::time::sleep(deadline / 4).await;
    }
}
