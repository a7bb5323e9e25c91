//! The HTTP/JSON API, on a Unix socket and, for other hosts, over TLS.

mod allowed_users;
mod attach;
mod audit;

mod bulk;
mod connection;
mod error;
mod extract;
mod history;
mod jobs;
mod limits;
mod lists;
mod node;
mod peer;
mod routes;
mod server;
mod state;
mod tls;
mod unsigned;

pub use attach::UPGRADE_PROTOCOL;
pub use bulk::{Action, BulkAnswer, BulkRequest, MAX_BULK_JOBS, RequeueRequest};
pub use error::{ApiError, ErrorBody, ErrorCode};
pub use extract::check_size;
pub use history::{AttemptList, AttemptQuery, ResultList, ResultQuery};
pub use jobs::{AdoptRequest, CancelRequest, SignalRequest};
pub use lists::{JobList, ListQuery, ReportList};
pub use node::{DrainRequest, MigRequest, Overview, RestoreRequest};
pub use server::{Socket, serve};
pub use state::Api;
pub use tls::{Credentials, TlsListener};
