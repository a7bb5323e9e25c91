//! Running statements, and passing JSON and numbers to and from them.

use rusqlite::types::{Assign, FromSql, FromSqlError, FromSqlResult, ValueRef};
use rusqlite::{Result, ToSql, Transaction};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub struct Json<T>(pub T);

impl<T: Serialize> Json<T> {
    pub fn to_text(&self) -> Result<String> {
        serde_json::to_string(&self.0)
            .map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))
    }
}

impl<T: Serialize> ToSql for Json<T> {
    fn to_sql(&self, slot: Assign) -> Result<()> {
        self.to_text()?.into_sql(slot)
    }
}

impl<T: DeserializeOwned> FromSql for Json<T> {
    fn column_result(value: ValueRef) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str()?).map(Json).map_err(FromSqlError::other)
    }
}

/// SQLite's integers are signed, and a caller may ask for any number.
pub fn clamp(number: u64) -> i64 {
    i64::try_from(number).unwrap_or(i64::MAX)
}

pub fn run(change: &Transaction, statement: &str, values: impl rusqlite::Params) -> Result<()> {
    change.prepare_cached(statement)?.execute(values).map(drop)
}
