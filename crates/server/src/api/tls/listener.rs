//! Accepts TCP connections, does the TLS handshake, and hands each connection to the HTTP server.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::Router;
use jiff::Timestamp;
use rustls::CertificateError::{
    ApplicationVerificationFailure, BadSignature, Expired, NotValidYet,
};
use rustls::Error::{
    AlertReceived, InvalidCertificate, InvalidMessage, NoCertificatesPresented, PeerIncompatible,
};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::clients::{Client, Clients};
use super::credentials::Credentials;
use super::handshakes::{Handshakes, RefusalLog};
use crate::api::connection::{
    back_off_after_accept_error, serve_http_connection, too_many_connections,
};
use crate::api::limits::ConnectionPermit;
use crate::api::peer::Identity;
use jobfence_types::config;

const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

pub struct TlsListener {
    listener: std::net::TcpListener,
    credentials: Credentials,
}

#[derive(Clone)]
struct ConnectionAcceptor {
    acceptor: TlsAcceptor,
    clients: Arc<Clients>,
    router: Router,
    log: RefusalLog,
}

impl TlsListener {
    /// `None` unless `[api.tls]` is configured.
    pub fn bind(api: &config::Api) -> anyhow::Result<Option<Self>> {
        let Some(tls) = &api.tls else { return Ok(None) };
        let credentials = Credentials::read(tls, api)?;
        let listener = std::net::TcpListener::bind(tls.listen).with_context(|| {
            format!("api.tls.listen: {} must be a free port at this host's address", tls.listen)
        })?;
        listener.set_nonblocking(true)?;
        tracing::info!(address = %listener.local_addr()?, "listening for TLS clients");
        for complaint in credentials.validity_warnings() {
            tracing::warn!("{complaint}; make a new one, and restart the daemon");
        }
        Ok(Some(Self { listener, credentials }))
    }

    /// Serves forever. Returns only if the listener cannot be set up.
    pub(in crate::api) async fn serve(self, router: Router) -> io::Error {
        let listener = match TcpListener::from_std(self.listener) {
            Ok(listener) => listener,
            Err(error) => return error,
        };
        let Credentials { server, clients, .. } = self.credentials;
        let door =
            ConnectionAcceptor { acceptor: server.into(), clients, router, log: RefusalLog::new() };
        let mut handshakes = Handshakes::new(door.log.clone());
        loop {
            match listener.accept().await {
                Ok((stream, from)) => handshakes.begin(from, door.clone().admit(stream, from)),
                Err(error) => back_off_after_accept_error(error).await,
            }
            // Yield after each connection, so that a flood cannot starve the other tasks on this thread.
            tokio::task::yield_now().await;
        }
    }
}

impl ConnectionAcceptor {
    async fn admit(self, stream: TcpStream, from: SocketAddr) {
        // Disable Nagle's algorithm, so that an event does not wait for the ACK of the previous one.
        if let Err(error) = stream.set_nodelay(true) {
            return self.log.note(from, &error.to_string());
        }
        let stream = match self.acceptor.accept(stream).into_fallible().await {
            Ok(stream) => stream,
            Err((error, stream)) => {
                self.log.note(from, &cause_of(&error));
                return reply_and_close(stream, "").await;
            }
        };
        let shown = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let Some(client) = shown.and_then(|shown| self.clients.owner_of(shown)) else {
            return self.log.note(from, "it is no known client");
        };
        match client.allowance.connect().map_err(too_many_connections) {
            Ok(seat) => drop(tokio::spawn(serve_until_certificate_expires(
                stream,
                client.clone(),
                seat,
                self.router,
            ))),
            Err(Ok(answer)) => reply_and_close(stream, &answer).await,
            Err(Err(error)) => self.log.note(from, &error.to_string()),
        }
    }
}

/// Serves the connection until the client's certificate expires. An event stream would otherwise outlive it.
async fn serve_until_certificate_expires(
    stream: TlsStream<TcpStream>,
    client: Arc<Client>,
    seat: ConnectionPermit,
    router: Router,
) {
    let left = Timestamp::now().duration_until(client.certificate.valid_until);
    let identify = || async { client.allowed_users().await.map(Identity::Remote) };
    let conversation = serve_http_connection(stream, seat, router, identify);
    if tokio::time::timeout(left.try_into().unwrap_or_default(), conversation).await.is_err() {
        tracing::warn!("hung up on client {}, whose certificate has expired", client.config.name);
    }
}

/// Writes the text, then reads to EOF: closing with unread data sends an RST, and the peer could lose the error.
async fn reply_and_close(mut stream: impl AsyncRead + AsyncWrite + Unpin, reply_text: &str) {
    let farewell = async {
        stream.write_all(reply_text.as_bytes()).await?;
        stream.shutdown().await?;
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
    };
    if let Ok(Err(error)) = tokio::time::timeout(SHUTDOWN_TIMEOUT, farewell).await {
        tracing::debug!("a refused connection ended: {error}");
    }
}

fn cause_of(error: &io::Error) -> String {
    let cause = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(NoCertificatesPresented) => "it showed no certificate",
        Some(InvalidCertificate(ApplicationVerificationFailure)) => {
            "its certificate is not among api.tls.clients"
        }
        Some(InvalidCertificate(Expired)) => "its certificate has expired",
        Some(InvalidCertificate(NotValidYet)) => "its certificate is not valid yet",
        Some(InvalidCertificate(BadSignature)) => "it lacks its certificate's key",
        Some(InvalidMessage(_) | PeerIncompatible(_)) => {
            return format!("it does not speak TLS 1.3 ({error})");
        }
        Some(AlertReceived(alert)) => {
            return format!("it broke off ({alert:?}); does it trust api.tls.certificate?");
        }
        _ => return error.to_string(),
    };
    cause.to_owned()
}
