//! Upgrades an HTTP connection to the attach protocol. The supervisor then takes the connection over,
//! so the daemon never holds a user's descriptors, and a daemon restart does not disconnect the client.

use axum::extract::{FromRequestParts, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use tokio::net::UnixStream;
use utoipa::IntoParams;

use super::Api;
use super::audit::asked;
use super::error::{ApiError, ErrorBody, ErrorCode};
use super::extract::{Body, OwnJob, Params};
use super::peer::Peer;
use jobfence_runtime::launch::Terminal;
use jobfence_types::{JobId, StepSpec};

pub const UPGRADE_PROTOCOL: &str = "jobfence-attach/1";

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct AttachParams {
    /// Set if the client will send a pty.
    terminal: Option<Terminal>,
}

pub struct Upgrade(OnUpgrade, Peer);

impl FromRequestParts<Api> for Upgrade {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self, ApiError> {
        let peer = Peer::from_request_parts(parts, api).await?;
        peer.ensure_can_attach()?;
        let asked = parts.headers.get(header::UPGRADE).is_some_and(|name| name == UPGRADE_PROTOCOL);
        let missing = || {
            ApiError::new(ErrorCode::UpgradeRequired, format!("send `Upgrade: {UPGRADE_PROTOCOL}`"))
        };
        let upgrade = parts.extensions.remove().filter(|_| asked).ok_or_else(missing)?;
        Ok(Self(upgrade, peer))
    }
}

impl Upgrade {
    fn then<F>(self, id: JobId, serve: impl FnOnce(UnixStream) -> F + Send + 'static) -> Response
    where
        F: Future<Output = anyhow::Result<()>> + Send,
    {
        let Self(upgrade, peer) = self;
        tokio::spawn(async move {
            if let Ok(Ok(parts)) =
                upgrade.await.map(|upgraded| upgraded.downcast::<TokioIo<UnixStream>>())
                && let Err(error) = serve(parts.io.into_inner()).await
            {
                tracing::warn!(job = %id, "lost a client: {error:#}");
            }
            // The connection counts against its user's connection limit until `peer` is dropped.
            drop(peer);
        });
        (
            StatusCode::SWITCHING_PROTOCOLS,
            [(header::CONNECTION, "upgrade"), (header::UPGRADE, UPGRADE_PROTOCOL)],
        )
            .into_response()
    }
}

/// Become the client of a job that was submitted with `attach`.
#[utoipa::path(post, path = "/v1/jobs/{id}/attach", params(("id" = JobId, Path), AttachParams), responses(
    (status = 101, description = "The connection now speaks jobfence-attach/1"),
    (status = 426, description = "Send `Connection: upgrade` and `Upgrade: jobfence-attach/1`", body = ErrorBody),
    (status = "default", description = "Refused", body = ErrorBody),
))]
pub async fn attach(
    State(api): State<Api>,
    own: OwnJob,
    Params(params): Params<AttachParams>,
    upgrade: Upgrade,
) -> Response {
    asked!(own.peer, on own.job, "asked to attach");
    let id = own.job.id;
    upgrade.then(id, move |stream| async move {
        Ok(api.node.attach(id, params.terminal, stream).await?)
    })
}

/// Run a further step inside a job's fence, and become its client.
#[utoipa::path(post, path = "/v1/jobs/{id}/steps", request_body = StepSpec, params(("id" = JobId, Path), AttachParams), responses(
    (status = 101, description = "The connection now speaks jobfence-attach/1"),
    (status = 426, description = "Send `Connection: upgrade` and `Upgrade: jobfence-attach/1`", body = ErrorBody),
    (status = "default", description = "Refused", body = ErrorBody),
))]
pub async fn start_step(
    State(api): State<Api>,
    own: OwnJob,
    Params(params): Params<AttachParams>,
    upgrade: Upgrade,
    spec: Body<StepSpec>,
) -> Result<Response, ApiError> {
    spec.value.validate()?;
    asked!(own.peer, on own.job, "asked to run a step");
    let id = own.job.id;
    Ok(upgrade.then(id, move |stream| async move {
        api.node.start_step(id, spec.value, params.terminal, stream.into_std()?).await;
        Ok(())
    }))
}
