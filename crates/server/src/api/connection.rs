//! Serves HTTP on one connection, from either the Unix socket or the TLS listener.

use std::time::Duration;

use axum::Router;
use axum::response::IntoResponse;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};

use super::error::{ApiError, ErrorBody};
use super::limits::ConnectionPermit;
use super::peer::{Identity, Peer};

/// Timeout for reading a request's headers, and so also the idle timeout of a connection.
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
/// Delay before each refusal, so that a client that retries in a tight loop cannot keep the daemon busy.
const REFUSAL_PAUSE: Duration = Duration::from_millis(20);
const LARGEST_HEADERS: usize = 32 * 1024;

/// Serves the connection's requests, and calls `identify` for each one that passes the rate limit.
pub async fn serve_http_connection<F: Future<Output = Result<Identity, ApiError>>>(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    seat: ConnectionPermit,
    router: Router,
    identify: impl Fn() -> F,
) {
    let router = TowerToHyperService::new(router);
    let peer = async || {
        seat.count_request()?;
        Ok::<_, ApiError>(Peer { identity: identify().await?, seat: seat.clone() })
    };
    let service = service_fn(|mut request: hyper::Request<hyper::body::Incoming>| async {
        match peer().await {
            Ok(peer) => {
                request.extensions_mut().insert(peer);
                router.call(request).await
            }
            Err(refusal) => {
                tokio::time::sleep(REFUSAL_PAUSE).await;
                Ok(refusal.into_response())
            }
        }
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT).max_buf_size(LARGEST_HEADERS);
    let connection = http.serve_connection(TokioIo::new(stream), service).with_upgrades();
    if let Err(error) = seat.run_metered(connection).await {
        tracing::debug!("a connection ended: {error}");
    }
}

/// The raw HTTP 429 response for a connection that exceeds the connection limit.
pub fn too_many_connections(error: ApiError) -> serde_json::Result<String> {
    let body = serde_json::to_string(&ErrorBody { error })?;
    let head = "HTTP/1.1 429 Too Many Requests\r\nconnection: close\r\nretry-after: 1\r\ncontent-type: application/json";
    Ok(format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()))
}

/// Backs off after `accept` fails. Descriptors or memory may be exhausted, and an immediate retry would spin.
pub async fn back_off_after_accept_error(error: std::io::Error) {
    tracing::warn!("cannot accept a connection: {error}");
    tokio::time::sleep(Duration::from_millis(100)).await;
}
