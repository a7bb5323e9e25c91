//! The blocks of a file that `sbcast` or `srun --bcast` sends.

use super::codec::{CredType, Malformed, Reader, Text, Wire, Writer, bytes, record};
use super::credential::StepName;
use super::version::Version::V44;
use crate::jwt::unverified_claims;

record! {
    /// Untrusted. `number` counts from 1. `program` is set for a library.
    BlockHead {
        number: u32, compression: u16, flags: u16, mode: u16, uid: u32, user: Text, gid: u32,
        accessed: i64, modified: i64, file: Text, program: Text,
        length: u32, unpacked_length: u32, offset: u64, file_size: u64,
    }

    /// The part of the credential that the signature covers.
    BroadcastGrant {
        name: StepName where V44..,
        uid: u32, gid: u32, user: Text, full_name: Text, home: Text, shell: Text, groups: Vec<u32>, group_names: Vec<Text>,
        created: i64, expires: i64, old_job: u32 where ..V44, leader: u32, old_step: u32 where ..V44, nodes: Text,
    }
}

/// It borrows its data, which is megabytes long.
pub struct FileBlock<'a> {
    pub head: BlockHead,
    pub data: &'a [u8],
    pub credential: BroadcastCredential,
}

impl<'a> FileBlock<'a> {
    pub fn read(mut input: Reader<'a>) -> Result<Self, Malformed> {
        let (head, length) = (BlockHead::pull(&mut input)?, u32::pull(&mut input)?);
        Ok(Self { head, data: bytes(&mut input, length as usize)?, credential: input.finish()? })
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct BroadcastCredential {
    pub grant: BroadcastGrant,
    /// `grant` as it was received. Empty under `cred/slurm`, whose token has the fields as claims.
    pub signed_bytes: Vec<u8>,
    pub signature: Text,
}

impl Wire for BroadcastCredential {
    fn put(&self, out: &mut Writer) {
        out.bytes.extend(&self.signed_bytes);
        self.signature.put(out);
    }

    fn pull(input: &mut Reader) -> Result<Self, Malformed> {
        if input.credentials == CredType::Slurm {
            let signature = Text::pull(input)?;
            let claims = unverified_claims(signature.bytes())
                .and_then(|it| Some((it.uid, it.gid, it.exp, it.sbcast?)));
            let (uid, gid, expires, own) =
                claims.ok_or(Malformed::new("has a credential that is not for sbcast"))?;
            let (name, nodes) = (StepName::new(own.job_id, own.step_id), own.nodes.into());
            let grant = BroadcastGrant {
                name,
                uid: uid.0,
                gid,
                expires,
                nodes,
                ..BroadcastGrant::default()
            };
            return Ok(Self { grant, signed_bytes: Vec::new(), signature });
        }
        let start = input.rest;
        let mut grant = BroadcastGrant::pull(input)?;
        if input.version < V44 {
            grant.name = StepName::new(grant.old_job, grant.old_step);
        }
        let signed_bytes = start[..start.len() - input.rest.len()].to_vec();
        Ok(Self { grant, signed_bytes, signature: Text::pull(input)? })
    }
}
