//! `auth/slurm` and `cred/slurm`: signs and verifies tokens with the cluster's `slurm.key` or `slurm.jwks`.

use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, ensure};
use async_trait::async_trait;
use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use jiff::Timestamp;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use serde::Deserialize;

use super::auth::{Authenticator, DecodedToken, Error, Hash, Purpose, Signer};
use super::jwt::{self, ANYONE, Claims, Context, Identity};
use super::wire::{Text, Version};
use jobfence_types::{Uid, config, document};

/// Slurm's id of `auth/slurm`.
pub const PLUGIN_ID: u32 = 103;
const MIN_KEY_BYTES: usize = 16;
const DEFAULT_TTL: u32 = 60;

#[derive(Clone)]
struct Key {
    id: Option<String>,
    secret: Vec<u8>,
    /// In Unix seconds.
    expires: Option<i64>,
}

/// The first key signs.
#[derive(Clone)]
pub struct Keys(Vec<Key>);

#[derive(Deserialize)]
struct KeySet {
    keys: Vec<ListedKey>,
}

#[derive(Deserialize)]
struct ListedKey {
    alg: String,
    kty: String,
    kid: String,
    k: String,
    #[serde(rename = "use")]
    usage: Option<String>,
    exp: Option<i64>,
}

impl Keys {
    /// The key file that Slurm would use, from the first of these directories that has one.
    pub fn find(directories: &[&Path]) -> Option<PathBuf> {
        let places = |name, variable| match std::env::var_os(variable) {
            Some(path) => vec![path.into()],
            None => Vec::from_iter(directories.iter().map(|directory| directory.join(name))),
        };
        let all = [places("slurm.jwks", "SLURM_SACK_JWKS"), places("slurm.key", "SLURM_SACK_KEY")];
        all.into_iter().flatten().find(|path: &PathBuf| path.exists())
    }

    /// `admin` may own the file, as root may.
    pub fn read(path: &Path, admin: Option<Uid>) -> anyhow::Result<Self> {
        let read = || {
            let (bytes, Some(file)) = config::read_bytes(path)? else {
                anyhow::bail!("it is no file")
            };
            ensure!(file.mode() & 0o007 == 0, "every user may open it; run `chmod o=` on it");
            // A configless node reads its key before it knows who SlurmUser is.
            config::ensure_was_trusted(path, &file, admin.unwrap_or(Uid(file.uid())))?;
            let is_set = path.extension().is_some_and(|it| it == "jwks")
                || std::env::var_os("SLURM_SACK_JWKS").is_some_and(|it| it == path);
            if is_set { Self::from_jwks(&bytes) } else { Self::from_secret(bytes) }
        };
        read().with_context(|| path.display().to_string())
    }

    pub fn from_secret(secret: Vec<u8>) -> anyhow::Result<Self> {
        ensure!(!secret.is_empty(), "it is empty");
        Ok(Self(vec![Key { id: None, secret, expires: None }]))
    }

    pub fn from_jwks(bytes: &[u8]) -> anyhow::Result<Self> {
        // The parser's own message could quote a key.
        let KeySet { keys: mut listed } =
            serde_json::from_str(&document::decode(bytes)?).map_err(|error| {
                anyhow::anyhow!(
                    "line {}: expected JSON with \"keys\", each with alg, kty, kid and k",
                    error.line()
                )
            })?;
        let is_default = |key: &ListedKey| key.usage.as_deref() == Some("default");
        ensure!(!listed.is_empty(), "it has no key");
        ensure!(
            listed.iter().filter(|key| is_default(key)).count() <= 1,
            "two keys are the default"
        );
        listed.sort_by_key(|key| !is_default(key));
        let mut keys: Vec<Key> = Vec::new();
        for ListedKey { alg, kty, kid, k, exp, .. } in listed {
            ensure!(
                alg == "HS256" && kty == "oct",
                "the key {kid:?} must have alg HS256 and kty oct"
            );
            ensure!(
                keys.iter().all(|key| key.id.as_ref() != Some(&kid)),
                "two keys are named {kid:?}"
            );
            let url_safe = k.trim_end_matches('=').replace('+', "-").replace('/', "_");
            let secret = BASE64_URL_SAFE_NO_PAD
                .decode(url_safe)
                .ok()
                .with_context(|| format!("the key {kid:?} is not base64"))?;
            ensure!(
                secret.len() >= MIN_KEY_BYTES,
                "the key {kid:?} is shorter than {MIN_KEY_BYTES} bytes"
            );
            keys.push(Key { id: Some(kid), secret, expires: exp.filter(|at| *at > 0) });
        }
        Ok(Self(keys))
    }

    pub fn sign(&self, claims: &Claims) -> Result<Text, Error> {
        jwt::install_hs256();
        let key = self.0.first().ok_or(Error::new("there is no key"))?;
        let header = Header { kid: key.id.clone(), ..Header::new(Algorithm::HS256) };
        let token = EncodingKey::from_secret(&key.secret)
            .and_then(|key| jsonwebtoken::encode(&header, claims, &key));
        token.map(Text::from).map_err(Error::new)
    }

    /// Checks the algorithm, the signature, the expiry, the context, and that `reader` may verify it.
    pub fn verify(&self, token: &[u8], contexts: &[Context], reader: Uid) -> Result<Claims, Error> {
        jwt::install_hs256();
        let refuse = |error: jsonwebtoken::errors::Error| match error.kind() {
            ErrorKind::ExpiredSignature => {
                Error { has_expired: true, ..Error::new("the token has expired; compare clocks") }
            }
            ErrorKind::InvalidSignature => Error::new("the token is not signed with our key"),
            ErrorKind::InvalidAlgorithm => Error::new("the token's algorithm is not HS256"),
            _ => Error::new("the token is malformed"),
        };
        let id = jsonwebtoken::decode_header(token).map_err(refuse)?.kid;
        // `slurm.key` has no id, and verifies every token.
        let is_meant = |key: &&Key| id.is_none() || key.id.is_none() || key.id == id;
        let key =
            self.0.iter().find(is_meant).ok_or(Error::new("the token names an unknown key"))?;
        if key.expires.is_some_and(|at| at < Timestamp::now().as_second()) {
            return Err(Error::new("the token's key has expired"));
        }
        let mut validation = Validation::new(Algorithm::HS256);
        validation.leeway = 0;
        let key = DecodingKey::from_secret(&key.secret).map_err(refuse)?;
        let claims: Claims = jsonwebtoken::decode(token, &key, &validation).map_err(refuse)?.claims;
        if !contexts.contains(&claims.context) {
            return Err(Error::new(format!("the token is for another use ({:?})", claims.context)));
        }
        if ![ANYONE, reader].contains(&claims.ruid) {
            return Err(Error::new(format!("the token is for uid {} to read", claims.ruid)));
        }
        Ok(claims)
    }
}

/// The site's settings for creating tokens.
#[derive(Clone)]
pub struct KeyConfig {
    pub keys: Keys,
    /// In seconds. 0 is Slurm's default.
    pub ttl: u32,
    pub hash: Hash,
    pub cluster: String,
    pub host: String,
}

impl KeyConfig {
    /// The claims of a token from root.
    fn claims(&self, context: Context, payload: &[u8], reader: Uid) -> Claims {
        let now = Timestamp::now().as_second();
        Claims {
            iat: now,
            exp: now + i64::from(if self.ttl == 0 { DEFAULT_TTL } else { self.ttl }),
            ver: Version::NEWEST.number().into(),
            context,
            uid: Uid::ROOT,
            gid: 0,
            ruid: reader,
            host: self.host.clone(),
            cluster: Some(self.cluster.clone()).filter(|name| !name.is_empty()),
            payload: BASE64_STANDARD.encode(payload),
            id: None,
            netcred: jwt::Addresses::default(),
            sbcast: None,
        }
    }

    /// A token for a command that holds no key. The kernel must have given us `uid` and `gid`.
    pub fn sign_for(
        &self,
        (uid, gid): (Uid, u32),
        id: Option<Identity>,
        payload: &[u8],
        reader: Uid,
    ) -> Result<Text, Error> {
        self.keys.sign(&Claims { uid, gid, id, ..self.claims(Context::Sack, payload, reader) })
    }
}

#[async_trait]
impl Signer for KeyConfig {
    fn plugin_id(&self) -> u32 {
        PLUGIN_ID
    }

    fn hash(&self) -> Hash {
        self.hash
    }

    async fn encode_token(&self, payload: &[u8], reader: Uid) -> Result<Text, Error> {
        self.keys.sign(&self.claims(Context::Auth, payload, reader))
    }
}

#[async_trait]
impl Authenticator for KeyConfig {
    async fn decode_token(&self, token: &Text, purpose: Purpose) -> Result<DecodedToken, Error> {
        let contexts: &[_] = match purpose {
            Purpose::Message => &[Context::Auth, Context::Sack],
            Purpose::Credential => &[Context::Launch],
            Purpose::Broadcast => &[Context::Sbcast],
        };
        let claims = self.keys.verify(token.bytes(), contexts, Uid::ROOT)?;
        Ok(DecodedToken {
            // A credential's `uid` is the job's owner. Only a daemon with the key can have signed it.
            uid: if purpose == Purpose::Message { claims.uid } else { Uid::ROOT },
            made_at: claims.iat,
            payload: claims.payload().ok_or(Error::new("the token's payload is not base64"))?,
            // Equal messages within one second have equal tokens, so a repeat is no sign of a replay.
            was_decoded: false,
        })
    }

    async fn decode_addresses(
        &self,
        token: &Text,
    ) -> Result<(Uid, Vec<(String, SocketAddr)>), Error> {
        let nodes = self.keys.verify(token.bytes(), &[Context::Net], Uid::ROOT)?.netcred.addrs;
        Ok((
            Uid::ROOT,
            nodes.into_iter().map(|node| (node.name, (node.ip, node.port).into())).collect(),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECRET: &str = "MDEyMzQ1Njc4OWFiY2RlZv__-w";

    fn config(keys: Keys) -> KeyConfig {
        KeyConfig { keys, ttl: 0, hash: Hash::K12, cluster: "lab".into(), host: "n1".into() }
    }

    fn set(keys: &[&str]) -> anyhow::Result<Keys> {
        let keys = keys.iter().map(|more| format!(r#"{{"alg": "HS256", "kty": "oct", {more}}}"#));
        Keys::from_jwks(
            format!("\u{feff}{{\"keys\": [\r\n{}]}}", Vec::from_iter(keys).join(",")).as_bytes(),
        )
    }

    #[test]
    fn each_check_refuses_its_token() {
        let ours = config(Keys::from_secret(vec![1; 32]).unwrap());
        let good = || ours.claims(Context::Auth, b"x", Uid::ROOT);
        let refusal = |token: &[u8]| {
            ours.keys
                .verify(token, &[Context::Auth], Uid::ROOT)
                .err()
                .map(|it| it.message)
                .unwrap_or_default()
        };
        let signed = |claims| refusal(ours.keys.sign(&claims).unwrap().bytes());
        assert_eq!([signed(good()), signed(Claims { ruid: ANYONE, ..good() })], ["", ""]);
        assert!(signed(Claims { exp: good().iat - 2, ..good() }).contains("expired"));
        assert!(signed(Claims { ruid: Uid(7), ..good() }).contains("for uid 7"));
        assert!(signed(Claims { context: Context::Launch, ..good() }).contains("another use"));
        let foreign = Keys::from_secret(vec![2; 32]).unwrap().sign(&good()).unwrap();
        assert!(refusal(foreign.bytes()).contains("not signed with our key"));
        let token = ours.keys.sign(&good()).unwrap().lossy();
        let [_, claims, tag] = Vec::from_iter(token.split('.'))[..] else { panic!() };
        for (algorithm, tag, why) in
            [("none", "", "malformed"), ("HS512", tag, "not HS256"), ("RS256", tag, "not HS256")]
        {
            let header = BASE64_URL_SAFE_NO_PAD.encode(format!(r#"{{"alg":"{algorithm}"}}"#));
            let said = refusal(format!("{header}.{claims}.{tag}").as_bytes());
            assert!(said.contains(why), "{algorithm}: {said}");
        }
    }

    #[test]
    fn a_key_set_signs_with_its_default_and_refuses_expired_keys() {
        let key = |id: &str, more: &str| format!(r#""kid": "{id}", "k": "{SECRET}"{more}"#);
        let keys =
            set(&[&key("old", r#", "exp": 5"#), &key("new", r#", "use": "default""#)]).unwrap();
        let check = |signer: Keys| {
            let token =
                signer.sign(&config(keys.clone()).claims(Context::Auth, &[], ANYONE)).unwrap();
            keys.verify(token.bytes(), &[Context::Auth], Uid(9)).err().map(|it| it.message)
        };
        assert_eq!(check(keys.clone()), None);
        assert_eq!(
            check(set(&[r#""kid": "new", "k": "MDEyMzQ1Njc4OWFiY2RlZv//+w==""#]).unwrap()),
            None
        );
        assert_eq!(check(set(&[&key("old", "")]).unwrap()).unwrap(), "the token's key has expired");
        assert_eq!(
            check(set(&[&key("other", "")]).unwrap()).unwrap(),
            "the token names an unknown key"
        );
        for (keys, why) in [
            (&[][..], "no key"),
            (&[&*key("a", ""), &key("a", "")], "two keys are named"),
            (&[r#""kid": "a", "k": "YWJj""#], "shorter"),
            (&[r#""kid": "a""#], "line 2: expected JSON"),
        ] {
            let said = set(keys).err().unwrap().to_string();
            assert!(said.contains(why), "{said}");
        }
    }
}
