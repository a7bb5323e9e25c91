//! The TLS listener, for schedulers on other hosts. Each client's certificate is pinned, so there
//! is no certificate authority to run or to trust.

mod clients;
mod credentials;
mod files;
mod handshakes;
mod listener;

pub use credentials::Credentials;
pub use listener::TlsListener;
