//! Just enough of the CUDA driver's API to hold memory. The library is loaded at run time.

use std::ffi::{c_int, c_uint, c_void};

use libloading::Library;

use jobfence_types::Bytes;

#[derive(Debug, thiserror::Error)]
pub enum CudaError {
    #[error("{0}")]
    Missing(#[from] libloading::Error),
    #[error("{function} gave CUDA error {code}")]
    Call { function: &'static str, code: c_int },
}

impl CudaError {
    pub fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::Call { code: 2, .. })
    }

    /// Any `cuInit` error counts, since the code depends on which device node is denied first.
    pub fn is_no_device(&self) -> bool {
        matches!(self, Self::Call { function: "cuInit", .. })
    }
}

type Result<T> = std::result::Result<T, CudaError>;

/// Calls a function that returns a `CUresult`, with each argument's C type spelt out.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr => $type:ty),*)) => {{
        let function = stringify!($name);
        match $library.get::<unsafe extern "C" fn($($type),*) -> c_int>(function.as_bytes())?($($argument),*) {
            0 => Ok(()),
            code => Err(CudaError::Call { function, code }),
        }
    }};
}

/// Never unloaded, since CUDA leaves threads running.
pub struct Cuda(&'static Library);

/// Plain device memory, held until the process ends.
pub struct DeviceMemory(u64);

impl Cuda {
    pub fn load() -> Result<Self> {
        // SAFETY: the library's initialisers are NVIDIA's, and ask nothing of the caller.
        let library = Box::leak(Box::new(unsafe { Library::new("libcuda.so.1") }?));
        // SAFETY: the signature is `cuda.h`'s, and the call takes an integer only.
        unsafe { call!(library, cuInit(0 => c_uint)) }?;
        Ok(Self(library))
    }

    pub fn device_count(&self) -> Result<c_int> {
        let mut count = 0;
        // SAFETY: the signature is `cuda.h`'s, and the pointer is to a live integer.
        unsafe { call!(self.0, cuDeviceGetCount(&raw mut count => *mut c_int)) }?;
        Ok(count)
    }

    pub fn enter_first_device(&self) -> Result<()> {
        let (mut device, mut context) = (0, std::ptr::null_mut());
        // SAFETY: the signatures are `cuda.h`'s, each pointer is to a live value of the type that
        // the call fills, and the context is the one that CUDA has just given.
        unsafe {
            call!(self.0, cuDeviceGet(&raw mut device => *mut c_int, 0 => c_int))?;
            call!(self.0, cuDevicePrimaryCtxRetain(&raw mut context => *mut *mut c_void, device => c_int))?;
            call!(self.0, cuCtxSetCurrent(context => *mut c_void))
        }
    }

    pub fn allocate_filled(&self, size: Bytes, fill: u8) -> Result<DeviceMemory> {
        let (mut address, size) = (0, usize::try_from(size.0).unwrap_or(usize::MAX));
        // SAFETY: the signatures are `cuda.h`'s. The one host pointer is to a live integer.
        unsafe {
            call!(self.0, cuMemAlloc_v2(&raw mut address => *mut u64, size => usize))?;
            call!(self.0, cuMemsetD8_v2(address => u64, fill => u8, size => usize))?;
            call!(self.0, cuCtxSynchronize())?;
        }
        Ok(DeviceMemory(address))
    }

    pub fn first_byte(&self, memory: &DeviceMemory) -> Result<u8> {
        let mut byte = 0;
        // SAFETY: the signature is `cuda.h`'s, and one byte is copied to a live one.
        unsafe {
            call!(self.0, cuMemcpyDtoH_v2(&raw mut byte => *mut u8, memory.0 => u64, 1 => usize))
        }?;
        Ok(byte)
    }
}
