//! The API's error codes, error body and HTTP statuses.

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use jobfence_node as node;
use jobfence_types::Invalid;
use jobfence_types::document::DocumentError;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ErrorCode {
    Invalid,
    Forbidden,
    NotFound,
    MethodNotAllowed,
    TooSlow,
    Conflict,
    CursorGone,
    TooLarge,
    UpgradeRequired,
    /// Too many requests or connections just now.
    RateLimited,
    /// Too many unfinished jobs.
    OverQuota,
    #[serde(other)]
    Unavailable,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ErrorBody {
    pub error: ApiError,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub code: ErrorCode,
    /// Says what is wrong and how to fix it.
    pub message: String,
    /// The field at fault, if there is one.
    pub field: Option<String>,
}

impl ApiError {
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), field: None }
    }
}

impl From<node::Error> for ApiError {
    fn from(error: node::Error) -> Self {
        let code = match error {
            node::Error::Invalid(invalid) => return invalid.into(),
            node::Error::Forbidden(_) => ErrorCode::Forbidden,
            node::Error::NoSuchJob(_) => ErrorCode::NotFound,
            node::Error::Conflict(_) => ErrorCode::Conflict,
            node::Error::CursorGone(_) => ErrorCode::CursorGone,
            node::Error::OverQuota(_) => ErrorCode::OverQuota,
            node::Error::Unavailable(_) => ErrorCode::Unavailable,
        };
        Self::new(code, error.to_string())
    }
}

impl From<Invalid> for ApiError {
    fn from(invalid: Invalid) -> Self {
        Self { code: ErrorCode::Invalid, message: invalid.to_string(), field: Some(invalid.field) }
    }
}

impl From<DocumentError> for ApiError {
    fn from(error: DocumentError) -> Self {
        Self { code: ErrorCode::Invalid, message: error.to_string(), field: error.field }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let status = match self.code {
            ErrorCode::Invalid => StatusCode::BAD_REQUEST,
            ErrorCode::Forbidden => StatusCode::FORBIDDEN,
            ErrorCode::NotFound => StatusCode::NOT_FOUND,
            ErrorCode::MethodNotAllowed => StatusCode::METHOD_NOT_ALLOWED,
            ErrorCode::TooSlow => StatusCode::REQUEST_TIMEOUT,
            ErrorCode::Conflict => StatusCode::CONFLICT,
            ErrorCode::CursorGone => StatusCode::GONE,
            ErrorCode::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            ErrorCode::UpgradeRequired => StatusCode::UPGRADE_REQUIRED,
            ErrorCode::RateLimited | ErrorCode::OverQuota => StatusCode::TOO_MANY_REQUESTS,
            ErrorCode::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        };
        let retry = (self.code == ErrorCode::RateLimited).then_some([(header::RETRY_AFTER, "1")]);
        (status, retry, Json(ErrorBody { error: self })).into_response()
    }
}
