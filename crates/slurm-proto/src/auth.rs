//! Tokens for messages. Each binds a sender to one message's type and body.

use std::collections::HashSet;
use std::net::SocketAddr;

use async_trait::async_trait;
use jiff::Timestamp;
use k12::{CustomRefKt128, ExtendableOutput, Update};
use serde::{Deserialize, Serialize};
use sha2::Digest;

use super::wire::{Header, Text, Token, Version};
use jobfence_types::Uid;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Hash {
    K12 = 2,
    Sha3 = 4,
}

impl Hash {
    pub fn payload(self, kind: u16, body: &[u8]) -> Vec<u8> {
        let (kind, mut digest) = (kind.to_be_bytes(), [0; 32]);
        match self {
            Self::K12 => {
                CustomRefKt128::new_customized(&kind).chain(body).finalize_xof_into(&mut digest)
            }
            Self::Sha3 => {
                digest =
                    sha3::Sha3_256::new().chain_update(body).chain_update(kind).finalize().into()
            }
        }
        [&[self as u8][..], &digest].concat()
    }

    /// The hash that a token's payload uses. `None` for Slurm's other payloads, which cover no message body.
    pub fn named_in(payload: &[u8]) -> Option<Self> {
        let [first, digest @ ..] = payload else { return None };
        [Self::K12, Self::Sha3].into_iter().find(|hash| *first == *hash as u8 && digest.len() == 32)
    }

    pub fn binds(payload: &[u8], kind: u16, body: &[u8]) -> bool {
        Self::named_in(payload).is_some_and(|hash| hash.payload(kind, body) == payload)
    }
}

/// A way to make tokens, by one of Slurm's `AuthType`s.
#[async_trait]
pub trait Signer: Send + Sync {
    /// The id that marks its tokens in a header.
    fn plugin_id(&self) -> u32;

    /// The hash with which our tokens cover a message.
    fn hash(&self) -> Hash;

    /// Only `reader` can decode the token.
    async fn encode_token(&self, payload: &[u8], reader: Uid) -> Result<Text, Error>;

    /// A whole message, with a token that covers it.
    async fn frame(
        &self,
        version: Version,
        kind: u16,
        body: &[u8],
        reader: Uid,
    ) -> Result<Vec<u8>, Error> {
        let text = self.encode_token(&self.hash().payload(kind, body), reader).await?;
        Ok(Header::new(version, kind, Some(Token { plugin: self.plugin_id(), text })).frame(body))
    }
}

/// A way to prove who made a token.
#[async_trait]
pub trait Authenticator: Signer {
    async fn decode_token(&self, token: &Text, purpose: Purpose) -> Result<DecodedToken, Error>;

    /// Reads a token in which slurmctld gives nodes' addresses. Returns its signer too.
    async fn decode_addresses(
        &self,
        token: &Text,
    ) -> Result<(Uid, Vec<(String, SocketAddr)>), Error>;
}

/// What a token must have been made for. MUNGE's do not say, so callers check the payload's form too.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Message,
    Credential,
    Broadcast,
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub message: String,
    pub has_expired: bool,
}

impl Error {
    pub fn new(message: impl ToString) -> Self {
        Self { message: message.to_string(), has_expired: false }
    }
}

pub struct DecodedToken {
    /// Who vouches for the payload.
    pub uid: Uid,
    /// In Unix seconds.
    pub made_at: i64,
    pub payload: Vec<u8>,
    /// Whether the token has been decoded before, for this daemon or another on the host.
    pub was_decoded: bool,
}

/// The tokens that this daemon has accepted. munged reports a replay if any daemon on the host has decoded a
/// token, as happens to forwarded messages. This set distinguishes those from real replays.
pub struct SeenTokens {
    digests: HashSet<[u8; 16]>,
    /// The set is incomplete for tokens created up to this Unix time, so munged's replay flag decides for them.
    since: i64,
}

impl SeenTokens {
    pub fn starting_now() -> Self {
        Self { digests: HashSet::new(), since: Timestamp::now().as_second() }
    }

    pub fn is_fresh(&mut self, token: &DecodedToken, is_forwarded: bool) -> bool {
        const MAX_ENTRIES: usize = 1 << 14;
        if self.digests.len() >= MAX_ENTRIES {
            *self = Self::starting_now();
        }
        // Hash the decoded contents, since one token has several valid text encodings.
        let mut digest = [0; 16];
        k12::Kt128::default()
            .chain(&token.payload)
            .chain(token.made_at.to_be_bytes())
            .finalize_xof_into(&mut digest);
        let is_new = self.digests.insert(digest);
        !token.was_decoded || (is_forwarded && is_new && token.made_at > self.since)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_that_munged_knows_passes_once_and_only_if_forwarded() {
        let mut seen = SeenTokens { digests: HashSet::new(), since: 100 };
        let mut is_fresh = |made_at, was_decoded, is_forwarded| {
            seen.is_fresh(
                &DecodedToken { uid: Uid::ROOT, made_at, payload: Vec::new(), was_decoded },
                is_forwarded,
            )
        };
        assert!(is_fresh(101, false, false) && !is_fresh(101, true, true));
        assert!(is_fresh(102, true, true) && !is_fresh(102, true, true));
        assert!(!is_fresh(103, true, false) && !is_fresh(100, true, true));
    }
}
