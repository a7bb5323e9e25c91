//! Axum extractors that return our own errors and enforce our size and time limits.

use axum::body::HttpBody;
use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request};
use axum::http::request::Parts;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde::de::DeserializeOwned;
use tokio::sync::OwnedSemaphorePermit;

use super::Api;
use super::error::{ApiError, ErrorCode};
use super::peer::Peer;
use jobfence_node::{Caller, TimeShare};
use jobfence_types::{Bytes, Invalid, JobId, Report, RequestKey, Span, document, printable};

const LARGEST_BODY: Bytes = Bytes::mib(4);
/// A larger body is parsed on another thread, since it would block the runtime's only thread for too long.
const SMALL_BODY: usize = 64 * 1024;
const BODY_TIMEOUT: Span = Span::seconds(10);

fn peer(extensions: &axum::http::Extensions) -> Result<Peer, ApiError> {
    extensions
        .get()
        .cloned()
        .ok_or_else(|| ApiError::new(ErrorCode::Forbidden, "the caller is unknown"))
}

fn invalid(message: &str) -> ApiError {
    ApiError::new(ErrorCode::Invalid, printable(message))
}

fn too_large() -> ApiError {
    ApiError::new(
        ErrorCode::TooLarge,
        format!("the request is over {LARGEST_BODY}; keep large data in files"),
    )
}

pub fn check_size(body_bytes: u64) -> Result<(), ApiError> {
    if body_bytes > LARGEST_BODY.0 { Err(too_large()) } else { Ok(()) }
}

impl FromRequestParts<Api> for Peer {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &Api) -> Result<Self, ApiError> {
        peer(&parts.extensions)
    }
}

/// The job that the path names, if the peer acts for its owner.
/// No handler reaches a job in any other way.
pub struct OwnJob {
    pub job: Report,
    pub caller: Caller,
    /// The peer's name as it appears in a job's reason, as in "cancelled by root".
    pub sender: String,
    pub peer: Peer,
}

impl FromRequestParts<Api> for OwnJob {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self, ApiError> {
        let peer = peer(&parts.extensions)?;
        let Path(id) = Path::<JobId>::from_request_parts(parts, api)
            .await
            .map_err(|error| invalid(&error.body_text()))?;
        Self::find(api, &peer, id).await
    }
}

impl OwnJob {
    pub async fn find(api: &Api, peer: &Peer, id: JobId) -> Result<Self, ApiError> {
        Self::of(peer, api.node.last_known(id).await?)
    }

    pub fn of(peer: &Peer, job: Report) -> Result<Self, ApiError> {
        let Some(caller) = peer.acting_for(job.uid) else {
            return Err(ApiError::new(
                ErrorCode::Forbidden,
                format!("job {} belongs to {}", job.id, job.user),
            ));
        };
        Ok(Self { sender: peer.name_for_reason(&job), job, caller, peer: peer.clone() })
    }
}

/// The `Idempotency-Key` header.
pub struct Key(pub Option<RequestKey>);

impl FromRequestParts<Api> for Key {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &Api) -> Result<Self, ApiError> {
        let header = parts.headers.get("idempotency-key");
        let key = header.map(|key| String::from_utf8_lossy(key.as_bytes()).parse::<RequestKey>());
        Ok(Self(key.transpose().map_err(|bad| Invalid::new("Idempotency-Key", bad.to_string()))?))
    }
}

pub struct Admin(pub Caller);

impl FromRequestParts<Api> for Admin {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &Api) -> Result<Self, ApiError> {
        peer(&parts.extensions)?
            .as_admin()
            .map(Self)
            .ok_or_else(|| ApiError::new(ErrorCode::Forbidden, "only root may change the node"))
    }
}

pub struct Params<T>(pub T);

impl<T: DeserializeOwned> FromRequestParts<Api> for Params<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &Api) -> Result<Self, ApiError> {
        Query::try_from_uri(&parts.uri)
            .map(|Query(params)| Self(params))
            .map_err(|error| invalid(&error.body_text()))
    }
}

/// A parsed JSON body. Until it is dropped, it holds one of its user's `BODIES_AT_ONCE` permits.
pub struct Body<T> {
    pub value: T,
    _turn: Option<OwnedSemaphorePermit>,
}

impl<T: DeserializeOwned + Send + 'static> FromRequest<Api> for Body<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &Api) -> Result<Self, ApiError> {
        check_size(request.body().size_hint().lower())?;
        let peer = peer(request.extensions())?;
        let read = async {
            let turn = peer.seat.acquire_body_permit().await;
            let most = usize::try_from(LARGEST_BODY.0).unwrap_or(usize::MAX);
            (turn, Limited::new(request.into_body(), most).collect().await)
        };
        let too_slow = |_| {
            ApiError::new(
                ErrorCode::TooSlow,
                format!("the request's body did not arrive within {BODY_TIMEOUT}"),
            )
        };
        let (turn, body) = tokio::time::timeout(BODY_TIMEOUT.0, read).await.map_err(too_slow)?;
        let body = body.map_err(|error| {
            if error.is::<LengthLimitError>() { too_large() } else { invalid(&error.to_string()) }
        })?;
        let body = body.to_bytes();
        let is_small = body.len() <= SMALL_BODY;
        let parse = move || Ok::<T, ApiError>(document::from_json(&document::decode(&body)?)?);
        let value = if is_small { parse() } else { TimeShare::run_blocking(parse).await? }?;
        Ok(Self { value, _turn: turn })
    }
}
