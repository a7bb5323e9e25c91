//! The table of routes, and the OpenAPI document that is made from it.

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use utoipa::OpenApi;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::error::{ApiError, ErrorCode};
use super::state::Api;
use super::{attach, audit, bulk, history, jobs, lists, node, unsigned};

#[derive(OpenApi)]
#[openapi(
    info(
        title = "jobfence",
        version = "1",
        description = "Served on a Unix socket, where the caller is known by its peer credentials, \
                       and optionally over TLS, where it is known by its certificate. \
                       Later releases may add fields, and values to enumerations."
    ),
    components(schemas(jobfence_types::Event, jobfence_runtime::launch::Terminal))
)]
struct Document;

fn routes() -> OpenApiRouter<Api> {
    let mut document = Document::openapi();
    document.info.license = None;
    OpenApiRouter::with_openapi(document)
        .routes(routes!(jobs::submit, lists::list))
        .routes(routes!(lists::reports))
        .routes(routes!(history::results))
        .routes(routes!(history::attempts))
        .routes(routes!(lists::queue))
        .routes(routes!(jobs::cancel_all))
        .routes(routes!(bulk::bulk))
        .routes(routes!(jobs::hold))
        .routes(routes!(jobs::requeue))
        .routes(routes!(jobs::show, jobs::change))
        .routes(routes!(jobs::submission))
        .routes(routes!(jobs::step_usage))
        .routes(routes!(jobs::cancel))
        .routes(routes!(jobs::signal))
        .routes(routes!(jobs::suspend))
        .routes(routes!(jobs::resume))
        .routes(routes!(jobs::release))
        .routes(routes!(jobs::adopt))
        .routes(routes!(attach::attach))
        .routes(routes!(attach::start_step))
        .routes(routes!(node::status))
        .routes(routes!(node::gpus))
        .routes(routes!(node::overview))
        .routes(routes!(node::restore_gpu))
        .routes(routes!(node::set_mig_mode))
        .routes(routes!(node::drain))
        .routes(routes!(node::resume_node))
        .routes(routes!(node::reload))
        .routes(routes!(node::events))
        .routes(routes!(openapi))
}

pub fn router(api: Api) -> Router {
    let no_route = async || {
        ApiError::new(ErrorCode::NotFound, "there is no such route; /v1/openapi.json lists them")
    };
    let no_method = async || {
        ApiError::new(
            ErrorCode::MethodNotAllowed,
            "this route takes another method; see /v1/openapi.json",
        )
    };
    routes()
        .split_for_parts()
        .0
        .fallback(no_route)
        .method_not_allowed_fallback(no_method)
        .layer(axum::middleware::from_fn(audit::log_refusal))
        .with_state(api)
}

/// This document.
#[utoipa::path(get, path = "/v1/openapi.json", responses((status = 200, description = "OpenAPI 3.1", content_type = "application/json")))]
async fn openapi(_: State<Api>) -> Result<impl IntoResponse, ApiError> {
    let json = serde_json::to_value(routes().into_openapi())
        .and_then(|mut document| {
            unsigned::widen(&mut document);
            serde_json::to_string_pretty(&document)
        })
        .map_err(jobfence_node::Error::unavailable("write the document"))?;
    Ok((StatusCode::OK, [(header::CONTENT_TYPE, "application/json")], json))
}
