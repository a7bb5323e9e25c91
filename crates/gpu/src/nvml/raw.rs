//! The NVML calls that `nvml-wrapper` lacks or gets wrong, behind safe functions.
#![allow(unsafe_code)]

use std::cmp::Reverse;
use std::ffi::{CStr, c_char};
use std::ptr::null_mut;

use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, EventSet, Nvml};
use nvml_wrapper_sys::bindings::{
    nvmlComputeInstanceProfileInfo_t, nvmlDevice_t, nvmlEventData_t, nvmlGpuFabricInfo_t,
    nvmlGpuFabricInfoV_t, nvmlGpuInstance_t, nvmlGpuInstanceInfo_t, nvmlGpuInstancePlacement_t,
    nvmlGpuInstanceProfileInfo_v2_t, nvmlReturn_t,
};

use crate::mig::Profile;
use jobfence_types::Bytes;

type Result<T> = std::result::Result<T, NvmlError>;

/// Room for any list of instances or placements; today's cards have at most 8.
const MAX_ENTRIES: u32 = 64;

/// Calls an NVML function, which an old driver may lack.
macro_rules! call {
    ($nvml:expr, $function:ident($($argument:expr),*)) => {
        nvml_sym($nvml.lib().$function.as_ref()).and_then(|function| nvml_try(function($($argument),*)))
    };
}

/// Calls `ask` with index 0, 1 and so on, until NVML rejects the index. An index is not a profile's id.
fn by_index<T>(mut ask: impl FnMut(u32) -> Result<T>) -> Result<Vec<T>> {
    let mut found = Vec::new();
    for index in 0..MAX_ENTRIES {
        match ask(index) {
            Err(NvmlError::NotSupported) => {}
            Err(NvmlError::InvalidArg) => break,
            result => found.push(result?),
        }
    }
    Ok(found)
}

pub fn profiles(device: &Device) -> Result<Vec<Profile>> {
    by_index(|index| {
        // SAFETY: the struct holds integers only, so all zeros is valid.
        let mut info: nvmlGpuInstanceProfileInfo_v2_t = unsafe { std::mem::zeroed() };
        info.version = 2 << 24 | u32::try_from(size_of_val(&info)).unwrap_or(0);
        let mut places = [nvmlGpuInstancePlacement_t { start: 0, size: 0 }; MAX_ENTRIES as usize];
        let mut count = MAX_ENTRIES;
        // SAFETY: the handle is live, `info` says its own size, and `places` has `count` entries.
        unsafe {
            call!(
                device.nvml(),
                nvmlDeviceGetGpuInstanceProfileInfoV(device.handle(), index, &raw mut info)
            )?;
            call!(
                device.nvml(),
                nvmlDeviceGetGpuInstancePossiblePlacements_v2(
                    device.handle(),
                    info.id,
                    places.as_mut_ptr(),
                    &raw mut count
                )
            )?;
        }
        let name = info
            .name
            .iter()
            .map(|byte| char::from(byte.to_ne_bytes()[0]))
            .take_while(|c| *c != '\0');
        Ok(Profile {
            id: info.id,
            name: name.collect::<String>().trim_start_matches("MIG ").to_ascii_lowercase(),
            memory: Bytes(info.memorySizeMB.saturating_mul(1 << 20)),
            compute_slices: info.sliceCount,
            most: info.instanceCount,
            size: places[0].size,
            starts: places.iter().take(count as usize).map(|place| place.start).collect(),
        })
    })
}

/// A GPU instance that exists. Only `destroy`, which consumes it, makes its handle stale.
pub struct GpuInstance<'nvml> {
    nvml: &'nvml Nvml,
    handle: nvmlGpuInstance_t,
}

impl<'nvml> GpuInstance<'nvml> {
    /// Lists a profile's GPU instances. Unlike MIG device handles, this includes those with no compute instance.
    pub fn all(device: &Device<'nvml>, profile_id: u32) -> Result<Vec<Self>> {
        let (nvml, mut handles, mut count) = (device.nvml(), [null_mut(); MAX_ENTRIES as usize], 0);
        // SAFETY: the handle is live, and the array is longer than any profile's instance count.
        unsafe {
            call!(
                nvml,
                nvmlDeviceGetGpuInstances(
                    device.handle(),
                    profile_id,
                    handles.as_mut_ptr(),
                    &raw mut count
                )
            )
        }?;
        Ok(handles.into_iter().take(count as usize).map(|handle| Self { nvml, handle }).collect())
    }

    pub fn create(device: &Device<'nvml>, profile: &Profile, start: u32) -> Result<Self> {
        let (nvml, mut handle) = (device.nvml(), null_mut());
        let place = nvmlGpuInstancePlacement_t { start, size: profile.size };
        // SAFETY: the device's handle is live, and both pointers are to live values of the right type.
        unsafe {
            call!(
                nvml,
                nvmlDeviceCreateGpuInstanceWithPlacement(
                    device.handle(),
                    profile.id,
                    &raw const place,
                    &raw mut handle
                )
            )
        }?;
        Ok(Self { nvml, handle })
    }

    pub fn id_and_start(&self) -> Result<(u32, u32)> {
        // SAFETY: the struct holds integers and a pointer, so all zeros is valid.
        let mut info: nvmlGpuInstanceInfo_t = unsafe { std::mem::zeroed() };
        // SAFETY: the handle is live, and `info` is of the type that the call fills.
        unsafe { call!(self.nvml, nvmlGpuInstanceGetInfo(self.handle, &raw mut info)) }?;
        Ok((info.id, info.placement.start))
    }

    fn compute_profiles(&self) -> Result<Vec<nvmlComputeInstanceProfileInfo_t>> {
        const SHARED_ENGINES: u32 = 0;
        by_index(|index| {
            // SAFETY: the struct holds integers only, so all zeros is valid.
            let mut info: nvmlComputeInstanceProfileInfo_t = unsafe { std::mem::zeroed() };
            // SAFETY: the handle is live, and `info` is of the type that the call fills.
            unsafe {
                call!(
                    self.nvml,
                    nvmlGpuInstanceGetComputeInstanceProfileInfo(
                        self.handle,
                        index,
                        SHARED_ENGINES,
                        &raw mut info
                    )
                )
            }?;
            Ok(info)
        })
    }

    /// Creates the compute instance. Some cards have two full-size profiles, with different SM counts.
    pub fn fill(&self) -> Result<()> {
        let profiles = self.compute_profiles()?;
        // On a tie this takes the first profile, which is the plain one.
        let best =
            profiles.iter().min_by_key(|info| Reverse((info.sliceCount, info.multiprocessorCount)));
        let (id, mut made) = (best.ok_or(NvmlError::NotSupported)?.id, null_mut());
        // SAFETY: the handle is live, and `made` is of the type that the call fills.
        unsafe {
            call!(self.nvml, nvmlGpuInstanceCreateComputeInstance(self.handle, id, &raw mut made))
        }
    }

    /// Destroys its compute instances first, as NVML demands.
    pub fn destroy(self) -> Result<()> {
        for profile in self.compute_profiles()? {
            let (mut handles, mut count) = ([null_mut(); MAX_ENTRIES as usize], 0);
            // SAFETY: the handle is live, and the array is longer than any profile's instance count.
            unsafe {
                call!(
                    self.nvml,
                    nvmlGpuInstanceGetComputeInstances(
                        self.handle,
                        profile.id,
                        handles.as_mut_ptr(),
                        &raw mut count
                    )
                )
            }?;
            for handle in handles.into_iter().take(count as usize) {
                // SAFETY: NVML has just given this handle, and it is not used again.
                unsafe { call!(self.nvml, nvmlComputeInstanceDestroy(handle)) }?;
            }
        }
        // SAFETY: the handle is live, and goes with `self`.
        unsafe { call!(self.nvml, nvmlGpuInstanceDestroy(self.handle)) }
    }
}

/// The GPU instance and the compute instance behind a MIG device.
pub fn instance_ids(device: &Device) -> Result<(u32, u32)> {
    let (mut gpu, mut compute) = (0, 0);
    // SAFETY: the handle is live, and each pointer is to a live integer.
    unsafe {
        call!(device.nvml(), nvmlDeviceGetGpuInstanceId(device.handle(), &raw mut gpu))?;
        call!(device.nvml(), nvmlDeviceGetComputeInstanceId(device.handle(), &raw mut compute))?;
    }
    Ok((gpu, compute))
}

/// The next event, without waiting. `nvml-wrapper`'s version omits the event's GPU instance id.
pub fn wait_for_event(nvml: &Nvml, events: &EventSet) -> Result<nvmlEventData_t> {
    // SAFETY: the struct holds integers and a pointer, so all zeros is valid.
    let mut event: nvmlEventData_t = unsafe { std::mem::zeroed() };
    // SAFETY: the set is live, and `event` is of the type that the call fills.
    unsafe { call!(nvml, nvmlEventSetWait_v2(events.handle(), &raw mut event, 0)) }?;
    Ok(event)
}

/// How far the card has got in joining its NVLink fabric, and the result.
pub fn fabric_state(device: &Device) -> Result<(u32, nvmlReturn_t)> {
    /// `nvmlGpuFabricInfo_v2_t`, which every driver since 550 takes.
    #[repr(C)]
    #[derive(Default)]
    struct Info {
        version: u32,
        cluster: [u8; 16],
        status: nvmlReturn_t,
        clique: u32,
        state: u8,
        health: u32,
    }
    let version = 2 << 24 | u32::try_from(size_of::<Info>()).unwrap_or(0);
    let mut info = Info { version, ..Info::default() };
    let pointer = (&raw mut info).cast::<nvmlGpuFabricInfoV_t>();
    // SAFETY: the handle is live, and NVML writes only the struct that `version` names.
    match unsafe { call!(device.nvml(), nvmlDeviceGetGpuFabricInfoV(device.handle(), pointer)) } {
        Err(NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound) => {}
        asked => return asked.map(|()| (info.state.into(), info.status)),
    }
    // SAFETY: the struct holds integers only, so all zeros is valid.
    let mut info: nvmlGpuFabricInfo_t = unsafe { std::mem::zeroed() };
    // SAFETY: the handle is live, and `info` is of the type that the call fills.
    unsafe { call!(device.nvml(), nvmlDeviceGetGpuFabricInfo(device.handle(), &raw mut info)) }?;
    Ok((info.state.into(), info.status))
}

/// `nvmlGetMemoryLimits_v1_t`. The struct for setting is its first three fields.
#[repr(C)]
struct MemoryLimits {
    cgroup: *const c_char,
    soft: u64,
    hard: u64,
    used: u64,
}

fn call_with_limits(
    device: &Device,
    name: &CStr,
    cgroup: &CStr,
    (soft, hard): (u64, u64),
) -> Result<(u64, u64)> {
    type Function = unsafe extern "C" fn(nvmlDevice_t, *mut MemoryLimits) -> nvmlReturn_t;
    let mut limits = MemoryLimits { cgroup: cgroup.as_ptr(), soft, hard, used: 0 };
    // SAFETY: `nvml.h` gives both callers' functions this type. The handle, `limits` and the
    // string that it points to outlive the call.
    nvml_try(unsafe {
        let function = device.nvml().lib().__library.get::<Function>(name.to_bytes_with_nul());
        function.map_err(|_| NvmlError::NotSupported)?(device.handle(), &raw mut limits)
    })?;
    Ok((limits.soft, limits.hard))
}

pub fn set_memory_limits(device: &Device, cgroup: &CStr, soft_and_hard: (u64, u64)) -> Result<()> {
    call_with_limits(device, c"nvmlDeviceSetMemoryLimits_v1", cgroup, soft_and_hard).map(drop)
}

pub fn memory_limits(device: &Device, cgroup: &CStr) -> Result<(u64, u64)> {
    call_with_limits(device, c"nvmlDeviceGetMemoryLimits_v1", cgroup, (0, 0))
}
