//! The listener for schedulers on other hosts. Each is known by its very certificate, so there is
//! no authority to run or to trust.

mod clients;
mod credentials;
mod files;
mod handshakes;
mod listener;

pub use credentials::Credentials;
pub use listener::TlsListener;
