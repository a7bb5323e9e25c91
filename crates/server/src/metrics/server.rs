//! The HTTP listener that Prometheus scrapes. It is read-only and unauthenticated.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use axum::Router;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::metric_set::MetricSet;
use super::{cgroup_names, dcgm, gpus, jobs, node};
use jobfence_node::Node;
use jobfence_types::config;

/// At this limit a new connection closes the oldest, so that idle connections cannot lock a scraper out.
const MAX_CONNECTIONS: usize = 64;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
const NODE_TIMEOUT: Duration = Duration::from_secs(5);
/// A page is cached for this multiple of its rendering time, so that a flood of scrapes cannot overload the daemon.
const REUSE_FACTOR: u32 = 10;

pub struct Exporter {
    listener: Option<std::net::TcpListener>,
    config: config::Metrics,
}

struct Shared {
    node: Node,
    has_cgroup_names: bool,
    /// The cached page and its expiry time.
    page: Mutex<Option<(Bytes, Instant)>>,
}

type Failure = (StatusCode, String);

impl Exporter {
    /// Failure to bind a configured address is fatal. Failure to bind the default address is only a warning.
    pub fn bind(config: &config::Metrics) -> anyhow::Result<Self> {
        let bind = |address| {
            let listener = std::net::TcpListener::bind(address)
                .and_then(|it| it.set_nonblocking(true).map(|()| it));
            listener.with_context(|| format!("metrics.listen: cannot listen on {address}"))
        };
        let listener = match config.listen.0.map(bind).transpose() {
            Err(error) if config.listen == Default::default() => {
                tracing::warn!("there are no metrics: {error:#}");
                None
            }
            bound => bound?,
        };
        Ok(Self { listener, config: config.clone() })
    }

    /// Serves until the runtime ends.
    pub fn start(self, node: &Node) -> std::io::Result<()> {
        if let Some(directory) = self.config.dcgm_mapping_dir {
            tokio::spawn(dcgm::keep_mapping(node.clone(), directory));
        }
        let Some(listener) = self.listener.map(TcpListener::from_std).transpose()? else {
            return Ok(());
        };
        tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
        let has_cgroup_names = self.config.cgroup_exporter_names;
        let router = Router::new()
            .route("/", get(async || "jobfence: /metrics, /healthz, /readyz\n"))
            .route("/metrics", get(scrape))
            .route("/healthz", get(health))
            .route("/readyz", get(readiness))
            .with_state(Arc::new(Shared {
                node: node.clone(),
                has_cgroup_names,
                page: Mutex::default(),
            }));
        tokio::spawn(serve(listener, router));
        Ok(())
    }
}

async fn serve(listener: TcpListener, router: Router) {
    let mut connections = VecDeque::<tokio::task::AbortHandle>::new();
    loop {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                tracing::warn!("cannot accept a scrape: {error}");
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            }
        };
        connections.retain(|connection| !connection.is_finished());
        if connections.len() >= MAX_CONNECTIONS {
            connections.pop_front().into_iter().for_each(|oldest| oldest.abort());
        }
        let service = TowerToHyperService::new(router.clone());
        let exchange = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(16 * 1024)
            .serve_connection(TokioIo::new(stream), service);
        connections.push_back(tokio::spawn(timeout(CONNECTION_TIMEOUT, exchange)).abort_handle());
    }
}

fn unavailable(cause: impl ToString) -> Failure {
    (StatusCode::SERVICE_UNAVAILABLE, format!("{}\n", cause.to_string()))
}

async fn ask<T>(question: impl Future<Output = jobfence_node::Result<T>>) -> Result<T, Failure> {
    let answer = timeout(NODE_TIMEOUT, question).await;
    answer
        .map_err(|_| unavailable("the node does not answer; its state disk may hang"))?
        .map_err(unavailable)
}

async fn scrape(State(shared): State<Arc<Shared>>) -> Result<impl IntoResponse, Failure> {
    let mut last = shared.page.lock().await;
    let began = Instant::now();
    let page = match last.as_ref().filter(|(_, until)| began < *until) {
        Some((page, _)) => page.clone(),
        None => {
            let mut snapshot = ask(shared.node.snapshot()).await?;
            let rendering = Instant::now();
            let mut metrics = MetricSet(std::mem::take(&mut snapshot.counters));
            node::add(&mut metrics, &snapshot);
            gpus::add(&mut metrics, &snapshot);
            jobs::add(&mut metrics, &snapshot.jobs);
            if shared.has_cgroup_names {
                cgroup_names::add(&mut metrics, &snapshot.jobs);
            }
            let page = Bytes::from(metrics.encode().map_err(unavailable)?);
            last.insert((page, Instant::now() + rendering.elapsed() * REUSE_FACTOR)).0.clone()
        }
    };
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page))
}

async fn health(State(shared): State<Arc<Shared>>) -> Result<&'static str, Failure> {
    ask(shared.node.obstacle()).await.map(|_| "ok\n")
}

async fn readiness(State(shared): State<Arc<Shared>>) -> Result<&'static str, Failure> {
    ask(shared.node.obstacle()).await?.map_or(Ok("ready\n"), |why| Err(unavailable(why)))
}
