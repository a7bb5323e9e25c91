//! Idempotency keys, which make it safe to retry a request whose response was lost.

use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Report;
use super::value::BadValue;

const MAX_LENGTH: usize = 64;
/// Keys kept per job. A client retries within a second of the daemon's restart, so few other changes intervene.
const MAX_KEPT: usize = 32;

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

impl Report {
    pub fn has_applied(&self, key: &RequestKey) -> bool {
        self.applied_requests.contains(key)
    }

    /// The key is kept in the report, so that it is stored atomically with the change itself.
    pub fn mark_applied(&mut self, key: Option<RequestKey>) {
        self.applied_requests.extend(key);
        let surplus = self.applied_requests.len().saturating_sub(MAX_KEPT);
        self.applied_requests.drain(..surplus);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_keys_are_kept_into_the_next_attempt() {
        let (key, mut job) = (|number: usize| RequestKey(number.to_string()), Report::sample());
        (0..=MAX_KEPT).for_each(|number| job.mark_applied(Some(key(number))));
        let job = job.unstarted();
        assert_eq!([0, 1, MAX_KEPT].map(|it| job.has_applied(&key(it))), [false, true, true]);
    }
}
