//! Encodes and decodes the header that precedes each message body.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use super::codec::{
    Blob, Malformed, Reader, Text, Wire, Writer, decode, encode, put_count, record,
};
use super::version::Version;

const WITHOUT_TOKEN: u16 = 0x40;
const WITH_ADDRESS_TOKEN: u16 = 0x80;
/// The version that slurmctld assumes for a node that never registered. Its housekeeping messages are the same.
const OLDEST_HEADER: u16 = 39 << 8;

/// Little-endian senders reverse the bytes of an IPv4 address, and of a port.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Address(pub Option<SocketAddr>);

impl Wire for Address {
    fn put(&self, out: &mut Writer) {
        match self.0.map(|address| address.ip()) {
            None => 0u16.put(out),
            Some(IpAddr::V4(ip)) => {
                2u16.put(out);
                ip.to_bits().swap_bytes().put(out);
            }
            Some(IpAddr::V6(ip)) => {
                10u16.put(out);
                Blob(ip.octets().into()).put(out);
            }
        }
        self.0.iter().for_each(|address| address.port().swap_bytes().put(out));
    }

    fn pull(input: &mut Reader) -> Result<Self, Malformed> {
        let unknown = || Malformed::new("has an address of an unknown kind");
        let ip = match u16::pull(input)? {
            0 => return Ok(Self(None)),
            2 => IpAddr::from(Ipv4Addr::from_bits(u32::pull(input)?.swap_bytes())),
            10 => IpAddr::from(<[u8; 16]>::try_from(Blob::pull(input)?.0).map_err(|_| unknown())?),
            _ => return Err(unknown()),
        };
        Ok(Self(Some(SocketAddr::new(ip, u16::pull(input)?.swap_bytes()))))
    }
}

record! {
    /// The proof of who sent a message, with the id of the authentication plugin that made it.
    Token { plugin: u32, text: Text }
}

/// The other nodes to which a request must be forwarded.
#[derive(Clone, Debug, PartialEq)]
pub struct Forwarding {
    pub nodes: Text,
    pub timeout_ms: u32,
    /// A token from slurmctld with their addresses, or empty.
    pub address_token: Text,
}

/// Another node's reply to a forwarded request.
#[derive(Clone, Debug, PartialEq)]
pub struct Relayed {
    pub error: u32,
    pub kind: u16,
    pub node: Text,
    pub body: Vec<u8>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Header {
    pub version: u16,
    pub kind: u16,
    pub body_length: u32,
    /// Decoded but never encoded: jobfence contacts each node directly, and asks no node to forward.
    pub forwarding: Option<Forwarding>,
    /// Encoded but never decoded, since no node is asked to forward.
    pub relayed: Vec<Relayed>,
    pub origin: Address,
    pub token: Option<Token>,
}

impl Header {
    pub fn new(version: Version, kind: u16, token: Option<Token>) -> Self {
        Self { version: version.number(), kind, token, ..Self::default() }
    }

    /// The frame's protocol version, if that version is unsupported.
    pub fn foreign_version(start: &[u8]) -> Option<u16> {
        let number = decode(Version::ANY, start.get(..2)?).ok()?;
        (!(OLDEST_HEADER..=Version::NEWEST.number()).contains(&number)).then_some(number)
    }

    /// Encodes the whole frame: length prefix, header and body.
    pub fn frame(&self, body: &[u8]) -> Vec<u8> {
        let mut out = Writer::new(Version::ANY);
        self.version.put(&mut out);
        (if self.token.is_some() { 0 } else { WITHOUT_TOKEN }).put(&mut out);
        self.kind.put(&mut out);
        put_count(body.len(), &mut out);
        0u16.put(&mut out);
        u16::try_from(self.relayed.len()).unwrap_or(u16::MAX).put(&mut out);
        for reply in self.relayed.iter().take(u16::MAX.into()) {
            reply.error.put(&mut out);
            reply.kind.put(&mut out);
            reply.node.put(&mut out);
            out.bytes.extend(&reply.body);
        }
        self.origin.put(&mut out);
        self.token.iter().for_each(|token| token.put(&mut out));
        out.bytes.extend(body);
        encode(Version::ANY, &Blob(out.bytes))
    }

    /// Decodes a header. `bytes` starts just after the length prefix, and is left at the body.
    pub fn pull(bytes: &mut &[u8]) -> Result<Self, Malformed> {
        let input = &mut Reader::new(Version::ANY, bytes);
        let (version, flags, kind) = (u16::pull(input)?, u16::pull(input)?, u16::pull(input)?);
        let body_length = u32::pull(input)?;
        let mut forwarding = None;
        if u16::pull(input)? > 0 {
            let (nodes, timeout_ms, _tree_width) =
                (Text::pull(input)?, u32::pull(input)?, u16::pull(input)?);
            let has_token = flags & WITH_ADDRESS_TOKEN != 0 && version >= 40 << 8;
            let address_token = if has_token { Text::pull(input)? } else { Text::default() };
            forwarding = Some(Forwarding { nodes, timeout_ms, address_token });
            if version >= 42 << 8 {
                // Skip the forwarding tree's depth.
                u16::pull(input)?;
            }
        }
        if u16::pull(input)? > 0 {
            return Err(Malformed::new("holds replies that nobody asked for"));
        }
        let origin = Address::pull(input)?;
        let token = (flags & WITHOUT_TOKEN == 0).then(|| Token::pull(input)).transpose()?;
        *bytes = input.rest;
        Ok(Self { version, kind, body_length, forwarding, relayed: Vec::new(), origin, token })
    }
}
