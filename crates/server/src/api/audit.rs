//! Audit log: records who requested each change.

use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;

use super::peer::Peer;

/// `asked!(peer, on report, fields…, "message")`, or without `on` for a change to the node. Call it before
/// making the change, which still takes effect if the client disconnects and the handler is dropped.
macro_rules! asked {
    ($peer:expr, on $job:expr, $($rest:tt)+) => {
        tracing::info!(job = %$job.id, user = $job.user, by = $peer.uid(), client = $peer.client(), $($rest)+)
    };
    ($peer:expr, $($rest:tt)+) => {
        tracing::info!(by = $peer.uid(), client = $peer.client(), $($rest)+)
    };
}
pub(super) use asked;

/// Logs refused requests for changes. The response body is not logged, since it can quote a job's environment.
pub async fn log_refusal(request: Request, next: Next) -> Response {
    let peer = request.extensions().get::<Peer>().filter(|_| !request.method().is_safe()).cloned();
    let (method, uri) = (request.method().clone(), request.uri().clone());
    let response = next.run(request).await;
    if let Some(peer) = peer.filter(|_| response.status().as_u16() >= 400) {
        let id = uri.path().strip_prefix("/v1/jobs/").and_then(|rest| rest.split('/').next());
        let job = id.and_then(|id| id.parse::<u64>().ok());
        let (request, status) = (format!("{method} {}", uri.path()), response.status().as_u16());
        asked!(peer, job, request, status, "refused");
    }
    response
}
