//! Telling a damaged journal from one that only cannot be used just now.

use std::sync::{Mutex, PoisonError};

use rusqlite::{Error, ErrorCode};

/// A static, since any query may be the one that finds out, and a daemon has one journal.
static SUSPICION: Mutex<Option<String>> = Mutex::new(None);

/// A full disk, a lock or a lacking permission is none: a new journal would mend nothing.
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

/// Without the decoder's own words, which may quote a job's environment.
pub fn describe(error: &Error) -> String {
    match error {
        Error::SqliteFailure(..) => error.to_string(),
        _ => "a record in it cannot be read".to_owned(),
    }
}

pub fn suspect(cause: String) {
    SUSPICION.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(cause);
}

pub fn take_suspicion() -> Option<String> {
    SUSPICION.lock().unwrap_or_else(PoisonError::into_inner).take()
}
