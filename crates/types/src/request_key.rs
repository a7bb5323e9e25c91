//! Idempotency keys, which make it safe to retry a request whose response was lost.

use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::value::BadValue;

const MAX_LENGTH: usize = 64;

/// The value of an `Idempotency-Key` header.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(transparent)]
pub struct RequestKey(String);

impl FromStr for RequestKey {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let fits = (1..=MAX_LENGTH).contains(&text.len())
            && text.bytes().all(|byte| byte.is_ascii_graphic());
        fits.then(|| Self(text.to_owned())).ok_or_else(|| {
            BadValue::new(text, "a request's key", "send 1 to 64 ASCII characters, with no space")
        })
    }
}
