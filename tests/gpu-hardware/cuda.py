"""The CUDA driver's API through ctypes, with the signatures of cuda.h. It allocates plain memory only."""

import ctypes
import struct
from ctypes import byref, c_int, c_size_t, c_ubyte, c_uint64, c_void_p

OUT_OF_MEMORY, NOT_FOUND = 2, 500
MPS_ENABLED = 133
MIB = 1 << 20

# One thread waits for some nanoseconds, and then adds 1 to a counter. The driver compiles it for any card.
KERNEL = b"""
.version 7.0
.target sm_75
.address_size 64
.visible .entry bump(.param .u64 counter, .param .u64 nanoseconds)
{
    .reg .pred %early;
    .reg .u32 %count;
    .reg .u64 %address, %until, %now;
    ld.param.u64 %address, [counter];
    ld.param.u64 %until, [nanoseconds];
    mov.u64 %now, %globaltimer;
    add.u64 %until, %until, %now;
WAIT:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %early, %now, %until;
    @%early bra WAIT;
    cvta.to.global.u64 %address, %address;
    ld.global.u32 %count, [%address];
    add.u32 %count, %count, 1;
    st.global.u32 [%address], %count;
    ret;
}
"""


class CudaError(Exception):
    def __init__(self, function, code):
        super().__init__(f"{function} gave CUDA error {code}")
        self.code = code


class Driver:
    def __init__(self):
        self.library = ctypes.CDLL("libcuda.so.1")

    def raw(self, function, *arguments):
        return getattr(self.library, function)(*arguments) if hasattr(self.library, function) else NOT_FOUND

    def call(self, function, *arguments):
        if code := self.raw(function, *arguments):
            raise CudaError(function, code)

    def get(self, kind, function, *arguments):
        value = kind()
        self.call(function, byref(value), *arguments)
        return value

    def checkpoint(self, step, pid):
        """`step` is Lock, Checkpoint, Restore or Unlock. Each takes 64 bytes of options."""
        timeout_ms = struct.pack("I", 5000) if step == "Lock" else b""
        return self.raw(f"cuCheckpointProcess{step}", pid, ctypes.create_string_buffer(timeout_ms, 64))


class Context(Driver):
    """The primary context of the first device, which PyTorch uses too."""

    def __init__(self):
        super().__init__()
        self.call("cuInit", 0)
        self.device = self.get(c_int, "cuDeviceGet", 0)
        self.call("cuCtxSetCurrent", self.get(c_void_p, "cuDevicePrimaryCtxRetain", self.device))
        # The driver's compiler is a library of its own, which some containers lack.
        module = c_void_p()
        self.compiler_error = self.raw("cuModuleLoadData", byref(module), KERNEL)
        self.kernel = (
            None if self.compiler_error else self.get(c_void_p, "cuModuleGetFunction", module, b"bump")
        )
        self.counter = self.allocate(4)
        self.write(self.counter, bytes(4))

    def is_mps_client(self):
        """None with a driver that cannot tell."""
        value = c_int()
        return (
            None if self.raw("cuDeviceGetAttribute", byref(value), MPS_ENABLED, self.device) else bool(value)
        )

    def free_and_total_mib(self):
        free, total = c_size_t(), c_size_t()
        self.call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value // MIB, total.value // MIB

    def allocate(self, size):
        return self.get(c_uint64, "cuMemAlloc_v2", c_size_t(size)).value

    def free(self, address):
        self.call("cuMemFree_v2", c_uint64(address))

    def fill(self, address, byte, size):
        self.call("cuMemsetD8_v2", c_uint64(address), c_ubyte(byte), c_size_t(size))

    def write(self, address, data):
        self.call("cuMemcpyHtoD_v2", c_uint64(address), data, c_size_t(len(data)))

    def read(self, address, size):
        buffer = ctypes.create_string_buffer(size)
        self.call("cuMemcpyDtoH_v2", buffer, c_uint64(address), c_size_t(size))
        return buffer.raw

    def launch(self, address, seconds=0):
        values = c_uint64(address), c_uint64(int(seconds * 1e9))
        pointers = (c_void_p * 2)(*map(ctypes.addressof, values))
        self.call("cuLaunchKernel", self.kernel, 1, 1, 1, 1, 1, 1, 0, None, pointers, None)

    def synchronize(self):
        self.call("cuCtxSynchronize")

    def run_kernel(self, seconds=0):
        if not self.kernel:
            self.fill(self.counter, 0, 4)
            self.synchronize()
            return
        before = self.read(self.counter, 4)
        self.launch(self.counter, seconds)
        self.synchronize()
        if struct.unpack("I", self.read(self.counter, 4))[0] != struct.unpack("I", before)[0] + 1:
            raise RuntimeError("a kernel ran and left no trace")
