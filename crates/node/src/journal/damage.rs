//! Distinguishes journal corruption from other SQLite errors, and flags it for recovery.

use std::sync::{Mutex, PoisonError};

use rusqlite::{Error, ErrorCode};

/// The suspected corruption. A static, since any query may detect it and a daemon has only one journal.
static SUSPECTED_DAMAGE: Mutex<Option<String>> = Mutex::new(None);

/// Whether the error means corruption, as opposed to a full disk, a lock or a permission error.
pub fn is_damage(error: &Error) -> bool {
    match error {
        Error::SqliteFailure(failure, message) => {
            matches!(failure.code, ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase)
                || matches!(message.as_deref(), Some("malformed JSON" | "unsupported file format"))
        }
        Error::FromSqlConversionFailure(..)
        | Error::InvalidColumnType(..)
        | Error::IntegralValueOutOfRange(..)
        | Error::Utf8Error(..) => true,
        _ => false,
    }
}

/// Describes the error without the decoder's message, which may quote a job's environment.
pub fn describe(error: &Error) -> String {
    match error {
        Error::SqliteFailure(..) => error.to_string(),
        _ => "a record in it cannot be read".to_owned(),
    }
}

pub fn suspect(cause: String) {
    SUSPECTED_DAMAGE.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(cause);
}

pub fn take_suspected_damage() -> Option<String> {
    SUSPECTED_DAMAGE.lock().unwrap_or_else(PoisonError::into_inner).take()
}
