//! What nodes and srun send each other for `--mpi=pmi2`. The layouts are the same in every version.

use super::codec::{Blob, Malformed, Reader, Text, Wire, Writer, record};

record! {
    /// Bytes for a step's socket on the receiving node.
    ForStep { path: Text, length: u32, data: Blob }

    /// The pairs of one node and of those below it. `nodes` is how many those are.
    FenceEntry { index: u32, node: Text, nodes: u32, sequence: u32, pairs: Pairs }

    FenceRelease { sequence: u32, pairs: Pairs }
}

impl ForStep {
    pub fn new(path: &str, data: Vec<u8>) -> Self {
        Self {
            path: path.into(),
            length: u32::try_from(data.len()).unwrap_or(u32::MAX),
            data: Blob(data),
        }
    }
}

/// Keys and values, up to the end of the message.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pairs(pub Vec<(Text, Text)>);

impl Wire for Pairs {
    fn put(&self, out: &mut Writer) {
        self.0.iter().flat_map(|(key, value)| [key, value]).for_each(|text| text.put(out));
    }

    fn pull(input: &mut Reader) -> Result<Self, Malformed> {
        let mut pairs = Vec::new();
        while !input.rest.is_empty() {
            pairs.push((Text::pull(input)?, Text::pull(input)?));
        }
        Ok(Self(pairs))
    }
}

#[derive(Debug, PartialEq)]
pub enum PmiMessage {
    /// Towards srun.
    Entry(FenceEntry),
    /// From srun, with every node's pairs.
    Release(FenceRelease),
    /// srun answers with a code.
    Publish {
        name: Text,
        port: Text,
    },
    Unpublish {
        name: Text,
    },
    /// srun answers with the port, which is empty if there is none.
    LookUp {
        name: Text,
    },
}

impl Wire for PmiMessage {
    fn put(&self, out: &mut Writer) {
        let kind: u16 = match self {
            Self::Entry(_) => 0,
            Self::Release(_) => 1,
            Self::Publish { .. } => 4,
            Self::Unpublish { .. } => 5,
            Self::LookUp { .. } => 6,
        };
        kind.put(out);
        match self {
            Self::Entry(entry) => entry.put(out),
            Self::Release(release) => release.put(out),
            Self::Publish { name, port } => [name, port].iter().for_each(|text| text.put(out)),
            Self::Unpublish { name } | Self::LookUp { name } => name.put(out),
        }
    }

    fn pull(input: &mut Reader) -> Result<Self, Malformed> {
        Ok(match u16::pull(input)? {
            0 => Self::Entry(Wire::pull(input)?),
            1 => Self::Release(Wire::pull(input)?),
            4 => Self::Publish { name: Text::pull(input)?, port: Text::pull(input)? },
            5 => Self::Unpublish { name: Text::pull(input)? },
            6 => Self::LookUp { name: Text::pull(input)? },
            _ => return Err(Malformed::new("is for PMI's spawn or ring, which are not supported")),
        })
    }
}
