//! Sends `sd_notify` messages to systemd. Does nothing if `NOTIFY_SOCKET` is not set.

use sd_notify::NotifyState;

use jobfence_node::{self as node, Node};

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

/// Pings systemd's watchdog only after a reply from the registry thread, so each ping shows that both threads run.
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
