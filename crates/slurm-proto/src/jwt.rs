//! The JSON Web Tokens of `auth/slurm` and `cred/slurm`: their claims, and HS256 for the JWT library.

use std::net::IpAddr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use jsonwebtoken::crypto::{CryptoProvider, JwtSigner, JwtVerifier, KeyUtils};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, dangerous, signature};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use jobfence_types::Uid;

/// As `Claims::ruid`.
pub const ANYONE: Uid = Uid(u32::MAX);

/// What a token was made for. Without this check, one kind could pass for another.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Context {
    /// A daemon's message.
    Auth,
    /// A command's message. Its payload is whatever the user chose.
    Sack,
    Launch,
    Net,
    Sbcast,
}

#[derive(Serialize, Deserialize)]
pub struct Claims {
    pub iat: i64,
    pub exp: i64,
    pub ver: u32,
    pub context: Context,
    pub uid: Uid,
    pub gid: u32,
    /// The only user who may verify it.
    pub ruid: Uid,
    pub host: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<String>,
    /// In standard base64.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub payload: String,
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    pub id: Option<Identity>,
    #[serde(default, skip_serializing)]
    pub netcred: Addresses,
    #[serde(default, skip_serializing)]
    pub sbcast: Option<Broadcast>,
}

#[derive(Deserialize)]
pub struct Broadcast {
    pub job_id: u32,
    pub step_id: u32,
    pub nodes: String,
}

/// Who a user is, for a controller that does not know them (`use_client_ids`).
#[derive(Serialize)]
pub struct Identity {
    pub name: String,
    pub gecos: String,
    pub dir: String,
    pub shell: String,
    pub gids: Vec<u32>,
}

#[derive(Default, Deserialize)]
pub struct Addresses {
    pub addrs: Vec<NodeAddress>,
}

#[derive(Deserialize)]
pub struct NodeAddress {
    pub name: String,
    pub ip: IpAddr,
    pub port: u16,
}

impl Claims {
    pub fn payload(&self) -> Option<Vec<u8>> {
        BASE64_STANDARD.decode(&self.payload).ok()
    }
}

/// A token's claims, with no check of who made it.
pub fn unverified_claims(token: &[u8]) -> Option<Claims> {
    dangerous::insecure_decode_claims(token).ok()
}

struct Hs256(Hmac<Sha256>);

impl Hs256 {
    fn new(algorithm: &Algorithm, key: &[u8]) -> jsonwebtoken::errors::Result<Box<Self>> {
        if *algorithm != Algorithm::HS256 {
            return Err(ErrorKind::InvalidAlgorithm.into());
        }
        Ok(Box::new(Self(Hmac::new_from_slice(key).map_err(|_| ErrorKind::InvalidKeyFormat)?)))
    }
}

impl signature::Signer<Vec<u8>> for Hs256 {
    fn try_sign(&self, message: &[u8]) -> Result<Vec<u8>, signature::Error> {
        Ok(self.0.clone().chain_update(message).finalize().into_bytes().to_vec())
    }
}

impl signature::Verifier<Vec<u8>> for Hs256 {
    fn verify(&self, message: &[u8], tag: &Vec<u8>) -> Result<(), signature::Error> {
        self.0.clone().chain_update(message).verify_slice(tag).map_err(|_| signature::Error::new())
    }
}

impl JwtSigner for Hs256 {
    fn algorithm(&self) -> Algorithm {
        Algorithm::HS256
    }
}

impl JwtVerifier for Hs256 {
    fn algorithm(&self) -> Algorithm {
        Algorithm::HS256
    }
}

/// Call before a token is signed or verified. The library's own providers would bring in RSA and elliptic curves.
pub fn install_hs256() {
    static PROVIDER: CryptoProvider = CryptoProvider {
        signer_factory: |algorithm, key| Ok(Hs256::new(algorithm, key.as_bytes())?),
        verifier_factory: |algorithm, key| Ok(Hs256::new(algorithm, key.try_get_as_bytes()?)?),
        key_utils: KeyUtils::new_unimplemented(),
    };
    // This fails only if it has been installed before.
    PROVIDER.install_default().unwrap_or_default();
}
