//! Closes the slurmd port without breaking a connection.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::num::NonZeroU32;
use std::time::Duration;

use socket2::SockRef;

/// An index that no network interface has.
const NO_INTERFACE: Option<NonZeroU32> = NonZeroU32::new(i32::MAX.cast_unsigned());
/// Longer than a round trip inside a cluster.
const HANDSHAKE: Duration = Duration::from_millis(10);

/// Returns the connections that were waiting. `close` alone would reset those that arrive after the last `accept`.
pub async fn close(listener: TcpListener) -> io::Result<Vec<(TcpStream, SocketAddr)>> {
    // From here on the kernel refuses new connections, and still completes the handshakes that have begun.
    SockRef::from(&listener).bind_device_by_index_v4(NO_INTERFACE)?;
    tokio::time::sleep(HANDSHAKE).await;
    listener.set_nonblocking(true)?;
    Ok(std::iter::from_fn(|| listener.accept().ok()).collect())
}

#[cfg(test)]
mod tests {
    use std::io::{ErrorKind, Read, Write};

    use super::*;

    #[tokio::test]
    async fn a_connection_is_served_or_refused() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let mut early = TcpStream::connect(address).unwrap();
        // The copy stands for the time between the last `accept` and the `close`.
        let _copy = listener.try_clone().unwrap();
        let mut waiting = close(listener).await.unwrap();
        assert_eq!(TcpStream::connect(address).unwrap_err().kind(), ErrorKind::ConnectionRefused);
        early.write_all(b"x").unwrap();
        assert_eq!((waiting.len(), waiting[0].0.read(&mut [0]).unwrap()), (1, 1));
    }
}
