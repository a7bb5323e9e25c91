//! The job credential, in which slurmctld states the job's user and its resources on each node.

use std::collections::BTreeMap;

use super::codec::{
    Bare, Bitmap, Blob, CredType, List, Malformed, Reader, Runs, Short, Text, Wire, Writer, decode,
    encode, record,
};
use super::frame::Address;
use super::numbers::NONE;
use super::version::Version::{self, V44, V45};
use crate::hostlist;
use crate::jwt::unverified_claims;

record! {
    /// `unique` tells a job from an earlier one of the same id. It is 0 if unknown, and junk before protocol 44.
    StepName { unique: u64, job: u32, step: u32, component: u32 }

    /// The part of the credential that the signature covers.
    JobCredential {
        step: StepName, uid: u32, gid: u32,
        user: Text, full_name: Text, home: Text, shell: Text,
        groups: Vec<u32>, group_names: Vec<Text>,
        job_gres: Short<JobGres>, step_gres: Short<StepGres>,
        reserved_cores: u16, account: Text, addresses: Vec<Address>,
        aliases: Text, comment: Text, constraints: Text, end: i64, extra: Text,
        exclusive: u16 where V45.., oversubscribe: u16, partition: Text, qos: Text where V45..,
        reservation: Text, restarts: u16, start: i64,
        stderr: Text, stdin: Text, stdout: Text,
        step_nodes: Text, x11: u16, created: i64,
        core_total: u32, job_cores: Bitmap, step_cores: Bitmap,
        shape_count: u16, shapes: Bare<Shapes> [u32::from(shape_count > 0)],
        cpus: Runs<u16>, node_count: u32, task_count: u32, job_nodes: Text, licences: Text,
        /// In MiB. In a batch launch it holds only the batch host's value.
        job_memory: Runs<u64>,
        /// Indexed by position among the step's nodes.
        step_memory: Runs<u64>,
        selinux: Text, switch: Blob,
    }

    ImexChannel { id: u32, nodes: Text }

    Shapes { cores_per_socket: Vec<u16>, sockets: Vec<u16>, repeats: Vec<u32> }

    JobGres {
        marker: u32, id: u32, cpus_per_unit: u16, flags: u16,
        requests: Bare<u64> [5], tasks_per_unit: u16, total: u64, model: Text,
        node_count: u32, grant: Grant [node_count],
        unused: Bare<u8> [node_count.saturating_add(2)],
    }

    StepGres {
        marker: u32, id: u32, cpus_per_unit: u16, flags: u16,
        requests: Bare<u64> [6], model: Text,
        node_count: u32, nodes_used: Bitmap, grant: Grant [node_count],
    }

    /// A short form of a job's GRES, meant for hooks. The credential has the full form.
    GresSummary {
        marker: u32, id: u32, node_count: u32, amounts: Option<Vec<u64>>,
        has_devices: u8, devices: Bare<Bitmap> [if has_devices == 0 { 0 } else { node_count }],
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Credential {
    pub job_credential: JobCredential,
    /// `job_credential` as it was received. The signature must be checked against these bytes.
    pub signed_bytes: Vec<u8>,
    /// Under `cred/slurm` this is all that is sent: a token with `signed_bytes` inside it.
    pub signature: Text,
    kind: CredType,
}

impl Wire for Credential {
    fn put(&self, out: &mut Writer) {
        if self.kind == CredType::Munge {
            self.job_credential.put(out);
        }
        self.signature.put(out);
    }

    fn pull(input: &mut Reader) -> Result<Self, Malformed> {
        let (start, kind) = (input.rest, input.credentials);
        let pull_signature =
            |input| Text::pull(input).map_err(|error| error.at("Credential.signature"));
        if kind == CredType::Slurm {
            let version = input.version;
            let signature = pull_signature(input)?;
            let signed_bytes = unverified_claims(signature.bytes())
                .and_then(|claims| claims.payload())
                .ok_or(Malformed::new("has a credential that is no JWT"))?;
            return Ok(Self {
                job_credential: decode(version, &signed_bytes)?,
                signed_bytes,
                signature,
                kind,
            });
        }
        let job_credential = JobCredential::pull(input)?;
        let signed_bytes = start[..start.len() - input.rest.len()].to_vec();
        Ok(Self { job_credential, signed_bytes, signature: pull_signature(input)?, kind })
    }
}

/// A credential after a version of its own, which may differ from the message's.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct VersionedCredential {
    label: Version,
    /// The version whose layout it has. In `salloc`, srun labels a credential of an older job with its own version.
    pub version: Version,
    pub credential: Credential,
}

impl Wire for VersionedCredential {
    fn put(&self, out: &mut Writer) {
        self.label.number().put(out);
        out.bytes.extend(encode(self.version, &self.credential));
    }

    fn pull(input: &mut Reader) -> Result<Self, Malformed> {
        let label = Version::from_number(u16::pull(input)?);
        let label = label.ok_or(Malformed::new("has a credential of an unknown version"))?;
        let pull = |version| {
            let mut inner = Reader { version, ..*input };
            Credential::pull(&mut inner)
                .map(|credential| (Self { label, version, credential }, inner.rest))
        };
        let (found, rest) = pull(label).or_else(|error| pull(Version::OLDEST).or(Err(error)))?;
        input.rest = rest;
        Ok(found)
    }
}

/// Names a whole job: by its id alone before protocol 44.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobName(pub StepName);

impl Wire for JobName {
    fn put(&self, out: &mut Writer) {
        if out.version >= V44 { self.0.put(out) } else { self.0.job.put(out) }
    }

    fn pull(input: &mut Reader) -> Result<Self, Malformed> {
        Ok(Self(if input.version >= V44 {
            StepName::pull(input)?
        } else {
            StepName::new(u32::pull(input)?, NONE)
        }))
    }
}

/// One GRES's allocation. Each field is indexed by the node's position in the job.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Grant {
    amounts: Option<Vec<u64>>,
    has_devices: u8,
    devices: Bare<Bitmap>,
    nodes: u32,
    /// Sparse, since an absent entry takes only one byte on the wire.
    device_amounts: BTreeMap<u32, Vec<u64>>,
}

impl Grant {
    fn put(&self, out: &mut Writer) {
        self.amounts.put(out);
        self.has_devices.put(out);
        self.devices.put(out);
        (0..self.nodes).for_each(|node| self.device_amounts.get(&node).cloned().put(out));
    }

    fn pull(input: &mut Reader, nodes: u32) -> Result<Self, Malformed> {
        let (amounts, has_devices) = (Option::pull(input)?, u8::pull(input)?);
        let devices = Bare::pull(input, if has_devices == 0 { 0 } else { nodes })?;
        let amounts_on =
            |node| Option::pull(input).map(|amounts| Some(node).zip(amounts)).transpose();
        let device_amounts = (0..nodes).filter_map(amounts_on).collect::<Result<_, _>>()?;
        Ok(Self { amounts, has_devices, devices, nodes, device_amounts })
    }

    /// The index of each device on the node at `position`, with the number of units if the device is shared.
    pub fn on(&self, position: usize) -> impl Iterator<Item = (usize, u64)> {
        let of_device =
            move |index: usize| self.device_amounts.get(&position.try_into().ok()?)?.get(index);
        let of_node = self.amounts.as_ref().and_then(|amounts| amounts.get(position));
        let indices = self.devices.0.get(position).into_iter().flat_map(Bitmap::ones);
        indices.map(move |index| (index, of_device(index).or(of_node).copied().unwrap_or(0)))
    }
}

impl StepName {
    pub fn new(job: u32, step: u32) -> Self {
        Self { unique: 0, job, step, component: NONE }
    }
}

impl JobCredential {
    /// How many cores the node at this position has, and which of them are in the bitmap.
    pub fn cores_at(&self, position: usize, bitmap: &Bitmap) -> Option<(usize, Vec<usize>)> {
        let Shapes { cores_per_socket, sockets, repeats } = self.shapes.0.first()?;
        let widths = cores_per_socket
            .iter()
            .zip(sockets)
            .map(|(cores, sockets)| usize::from(*cores) * usize::from(*sockets));
        let runs = Runs::of(widths.collect(), repeats.clone());
        let (first, width) =
            (runs.each().take(position).sum::<usize>(), runs.each().nth(position)?);
        let own =
            bitmap.ones().filter_map(|bit| bit.checked_sub(first)).take_while(|core| *core < width);
        Some((width, own.collect()))
    }

    /// The node's channel, which `switch/nvidia_imex` encodes after its plugin id. Before protocol 44 a job has one
    /// channel, and a batch script's credential has none.
    pub fn imex_channel(&self, version: Version, node: &str) -> Option<u32> {
        let mut input = Reader::new(version, &self.switch.0);
        let _plugin = u32::pull(&mut input).ok()?;
        let is_ours = |ImexChannel { nodes, .. }: &ImexChannel| {
            nodes.is_empty()
                || hostlist::position(&nodes.lossy(), node).is_ok_and(|place| place.is_some())
        };
        let channel = if version >= V44 {
            input.finish::<List<ImexChannel>>().ok()?.0?.into_iter().find(is_ours)?.id
        } else {
            input.finish().ok()?
        };
        Some(channel).filter(|channel| *channel != NONE)
    }

    pub fn job_grants(&self, id: u32) -> impl Iterator<Item = &Grant> {
        self.job_gres.0.iter().filter(move |gres| gres.id == id).map(|gres| &gres.grant)
    }

    pub fn step_grants(&self, id: u32) -> impl Iterator<Item = &Grant> {
        self.step_gres.0.iter().filter(move |gres| gres.id == id).map(|gres| &gres.grant)
    }
}
