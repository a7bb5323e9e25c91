//! Reads the profiles and instances of a card in MIG mode.

use nvml_wrapper::Device;
use nvml_wrapper::error::NvmlError;

use super::raw::{self, GpuInstance};
use super::usage::read_use;
use crate::Use;
use crate::mig::{Instance, Mig, Profile};
use jobfence_types::{Bytes, Slice, Spot};

/// The handle of one compute instance.
struct MigDevice<'nvml> {
    gpu_instance: u32,
    compute_instance: u32,
    handle: Device<'nvml>,
}

/// A GPU instance's id, its profile's id, and its place on the card.
type Placed = (u32, u32, u32);

pub fn read_mig(
    card: &Device,
    uuid: &str,
    tolerated_programs: &[String],
) -> Result<Mig, NvmlError> {
    let devices = mig_devices(card)?;
    let (profiles, placed) = match layout(card) {
        Err(NvmlError::NoPermission) => layout_from(&devices)?,
        found => found?,
    };
    let mut mig = Mig { profiles, instances: Vec::new() };
    for (gpu_instance, profile_id, start) in placed {
        let spot = Spot { gpu: uuid.to_owned(), profile_id, start };
        let own: Vec<_> = devices.iter().filter(|it| it.gpu_instance == gpu_instance).collect();
        let ([device], Some(profile)) = (&own[..], mig.profile(profile_id)) else {
            mig.instances.push(Instance { spot, slice: None, in_use: Use::default() });
            continue;
        };
        let slice = Slice {
            uuid: device.handle.uuid()?,
            profile: profile.name.clone(),
            memory_bytes: profile.memory,
            spot: spot.clone(),
            gpu_instance,
            compute_instance: device.compute_instance,
        };
        // An idle A100 shows about 36 MiB for each seventh of the card.
        let overhead = Bytes::mib(48 * u64::from(profile.size));
        let in_use = Use { overhead, ..read_use(&device.handle, tolerated_programs)? };
        mig.instances.push(Instance { spot, slice: Some(slice), in_use });
    }
    mig.instances.sort_by_key(|instance| instance.spot.start);
    Ok(mig)
}

fn mig_devices<'nvml>(card: &Device<'nvml>) -> Result<Vec<MigDevice<'nvml>>, NvmlError> {
    let mut devices = Vec::new();
    for index in 0..card.mig_device_count()? {
        let handle = match card.mig_device_by_index(index) {
            Err(NvmlError::NotFound) => continue,
            found => found?,
        };
        let (gpu_instance, compute_instance) = raw::instance_ids(&handle)?;
        devices.push(MigDevice { gpu_instance, compute_instance, handle });
    }
    Ok(devices)
}

/// Lists the card's profiles and GPU instances, which NVML allows only for root.
fn layout(card: &Device) -> Result<(Vec<Profile>, Vec<Placed>), NvmlError> {
    let (profiles, mut placed) = (raw::profiles(card)?, Vec::new());
    for profile in &profiles {
        for instance in GpuInstance::all(card, profile.id)? {
            let (id, start) = instance.id_and_start()?;
            placed.push((id, profile.id, start));
        }
    }
    Ok((profiles, placed))
}

/// The fallback for non-root users, which is enough to use existing slices. Instance ids replace the profile ids
/// and placements, which are needed only to create and destroy slices.
fn layout_from(devices: &[MigDevice]) -> Result<(Vec<Profile>, Vec<Placed>), NvmlError> {
    let (mut profiles, mut placed) = (Vec::<Profile>::new(), Vec::new());
    for MigDevice { gpu_instance: id, handle, .. } in devices {
        // As in `NVIDIA A100-SXM4-80GB MIG 1g.10gb`.
        let full_name = handle.name()?.to_ascii_lowercase();
        let name = full_name.rsplit(' ').next().unwrap_or_default().to_owned();
        let known = profiles.iter().find(|profile| profile.name == name).map(|profile| profile.id);
        placed.push((*id, known.unwrap_or(*id), *id));
        if known.is_none() {
            let compute_slices = name.split('g').next().and_then(|n| n.parse().ok()).unwrap_or(1);
            profiles.push(Profile {
                id: *id,
                name,
                memory: Bytes(handle.memory_info()?.total),
                compute_slices,
                most: 0,
                size: compute_slices + 1,
                starts: Vec::new(),
            });
        }
    }
    Ok((profiles, placed))
}
