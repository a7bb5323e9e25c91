//! Kubelet's gRPC calls: the plugin's registration, and DRA's `v1`.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;

use futures_util::future::join_all;
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;

use crate::api::DRIVER;
use crate::cdi;
use crate::claims::Claims;
use crate::resource_claim::ClaimName;
use crate::sockets::{self, Listener};

#[derive(Message)]
struct Empty {}

#[derive(Message)]
struct PluginInfo {
    #[prost(string, tag = "1")]
    kind: String,
    #[prost(string, tag = "2")]
    name: String,
    #[prost(string, tag = "3")]
    endpoint: String,
    #[prost(string, repeated, tag = "4")]
    versions: Vec<String>,
}

#[derive(Message)]
struct RegistrationStatus {
    #[prost(bool, tag = "1")]
    is_registered: bool,
    #[prost(string, tag = "2")]
    error: String,
}

#[derive(Message)]
struct ClaimList {
    #[prost(message, repeated, tag = "1")]
    claims: Vec<Claim>,
}

#[derive(Message)]
struct Claim {
    #[prost(string, tag = "1")]
    namespace: String,
    #[prost(string, tag = "2")]
    uid: String,
    #[prost(string, tag = "3")]
    name: String,
}

#[derive(Message)]
struct PrepareReply {
    #[prost(btree_map = "string, message", tag = "1")]
    by_uid: BTreeMap<String, Prepared>,
}

#[derive(Message, PartialEq)]
struct Prepared {
    #[prost(message, repeated, tag = "1")]
    devices: Vec<Device>,
    #[prost(string, tag = "2")]
    error: String,
}

#[derive(Message, PartialEq)]
struct Device {
    #[prost(string, repeated, tag = "1")]
    requests: Vec<String>,
    #[prost(string, tag = "2")]
    pool: String,
    #[prost(string, tag = "3")]
    name: String,
    #[prost(string, repeated, tag = "4")]
    cdi_ids: Vec<String>,
    #[prost(string, optional, tag = "5")]
    share_id: Option<String>,
}

#[derive(Message)]
struct UnprepareReply {
    #[prost(btree_map = "string, message", tag = "1")]
    by_uid: BTreeMap<String, Unprepared>,
}

#[derive(Message, PartialEq)]
struct Unprepared {
    #[prost(string, tag = "1")]
    error: String,
}

type Request = hyper::Request<Incoming>;
type Response = hyper::Response<tonic::body::Body>;

pub async fn serve(claims: &Arc<Claims>, kubelet_dir: &Path) -> anyhow::Result<()> {
    // In this order, since kubelet calls as soon as it sees the second.
    let endpoint = sockets::plugin(kubelet_dir);
    let (plugin, registration) =
        (Listener::bind(&endpoint)?, Listener::bind(&sockets::registration(kubelet_dir))?);
    loop {
        let stream = tokio::select! {
            stream = plugin.accept() => stream,
            stream = registration.accept() => stream,
        };
        let (claims, endpoint) = (claims.clone(), endpoint.to_string_lossy().into_owned());
        let service = hyper::service::service_fn(move |request| {
            route(request, claims.clone(), endpoint.clone())
        });
        // Kubelet connects again after an error.
        tokio::spawn(
            hyper::server::conn::http2::Builder::new(TokioExecutor::new())
                .serve_connection(TokioIo::new(stream), service),
        );
    }
}

async fn route(
    request: Request,
    claims: Arc<Claims>,
    endpoint: String,
) -> Result<Response, Infallible> {
    Ok(match request.uri().path() {
        "/pluginregistration.Registration/GetInfo" => {
            unary(request, |Empty {}| introduce(&endpoint)).await
        }
        "/pluginregistration.Registration/NotifyRegistrationStatus" => {
            unary(request, note_registration).await
        }
        "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/NodePrepareResources" => {
            unary(request, |list| prepare(&claims, list)).await
        }
        "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/NodeUnprepareResources" => {
            unary(request, |list| unprepare(&claims, list)).await
        }
        _ => tonic::Status::unimplemented("").into_http(),
    })
}

async fn unary<In, Out, Answer>(request: Request, handler: impl Fn(In) -> Answer) -> Response
where
    In: Message + Default + 'static,
    Out: Message + 'static,
    Answer: Future<Output = Out>,
{
    let service = tower::service_fn(|request: tonic::Request<In>| {
        let answer = handler(request.into_inner());
        async move { Ok(tonic::Response::new(answer.await)) }
    });
    tonic::server::Grpc::new(tonic_prost::ProstCodec::default()).unary(service, request).await
}

async fn introduce(endpoint: &str) -> PluginInfo {
    PluginInfo {
        kind: "DRAPlugin".to_owned(),
        name: DRIVER.to_owned(),
        endpoint: endpoint.to_owned(),
        versions: vec!["v1.DRAPlugin".to_owned()],
    }
}

async fn note_registration(status: RegistrationStatus) -> Empty {
    if status.is_registered {
        tracing::info!("registered with kubelet");
    } else {
        tracing::error!(
            reason = status.error,
            "kubelet refuses the driver, which needs Kubernetes 1.34 or later"
        );
    }
    Empty {}
}

async fn prepare(claims: &Claims, list: ClaimList) -> PrepareReply {
    let one = async |Claim { namespace, uid, name }| {
        let prepared = match claims.prepare(ClaimName { namespace, name, uid: uid.clone() }).await {
            Ok(record) => {
                let devices = record.devices.into_iter().enumerate().map(|(index, it)| Device {
                    // Kubelet wants a request without its `/subrequest`.
                    requests: it.request.split('/').take(1).map(str::to_owned).collect(),
                    pool: it.pool,
                    name: it.device,
                    cdi_ids: vec![cdi::device_id(&uid, index)],
                    share_id: it.share_id,
                });
                Prepared { devices: devices.collect(), error: String::new() }
            }
            Err(error) => Prepared { devices: Vec::new(), error: logged(&uid, &error) },
        };
        (uid, prepared)
    };
    PrepareReply { by_uid: join_all(list.claims.into_iter().map(one)).await.into_iter().collect() }
}

async fn unprepare(claims: &Claims, list: ClaimList) -> UnprepareReply {
    let one = async |Claim { uid, .. }| {
        let error = claims.unprepare(&uid).await.err().map(|error| logged(&uid, &error));
        (uid, Unprepared { error: error.unwrap_or_default() })
    };
    UnprepareReply {
        by_uid: join_all(list.claims.into_iter().map(one)).await.into_iter().collect(),
    }
}

fn logged(claim: &str, error: &anyhow::Error) -> String {
    let reason = format!("{error:#}");
    tracing::warn!(claim, reason, "refused kubelet's request");
    reason
}
