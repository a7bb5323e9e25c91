//! Listens on loopback for this user alone.

use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};

const PAUSE: Duration = Duration::from_millis(100);

/// Closes other users' connections, and outlasts errors, so that they can end no step.
pub async fn accept_own(listener: &TcpListener) -> TcpStream {
    loop {
        let accept = async {
            let (client, peer) = listener.accept().await?;
            let is_own = jobfence_sys::is_own_connection(client.local_addr()?, peer)?;
            std::io::Result::Ok(is_own.then_some(client))
        };
        match accept.await {
            Ok(Some(client)) => return client,
            Ok(None) => tokio::task::yield_now().await,
            Err(_) => tokio::time::sleep(PAUSE).await,
        }
    }
}
