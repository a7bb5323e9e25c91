"""NVML through ctypes. Layouts are those of nvml.h, as formats for `struct`."""

import ctypes
import struct

SUCCESS, INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND, INSUFFICIENT_SIZE = 0, 2, 3, 6, 7
FUNCTION_NOT_FOUND = 13
NOT_AVAILABLE = 2**64 - 1
MIB = 1 << 20

MEMORY = struct.Struct("I4xQQQQ")  # version, total, reserved, free, used
PROCESS = struct.Struct("I4xQII")  # pid, bytes, GPU instance, compute instance
SAMPLE = struct.Struct("I4xQIIII")  # pid, time, multiprocessors, memory, encoder, decoder
PCI = struct.Struct("16s5I32s")  # the last is the bus id
EVENT = struct.Struct("QQQII")  # device, type, data, GPU instance, compute instance
XID_EVENT, DOUBLE_BIT_ECC_EVENT = 0x8, 0x2

LISTS = {
    "compute": "nvmlDeviceGetComputeRunningProcesses_v3",
    "mps": "nvmlDeviceGetMPSComputeRunningProcesses_v3",
    "graphics": "nvmlDeviceGetGraphicsRunningProcesses_v3",
}


class NvmlError(Exception):
    def __init__(self, function, code):
        super().__init__(f"{function} gave NVML error {code}")
        self.code = code


def versioned(size, version):
    """The first field of a struct that says its own version."""
    return struct.pack("I", version << 24 | size)


class Nvml:
    def __init__(self):
        self.library = ctypes.CDLL("libnvidia-ml.so.1")

    def raw(self, function, *arguments):
        if not hasattr(self.library, function):
            return FUNCTION_NOT_FOUND
        return getattr(self.library, function)(*arguments)

    def call(self, function, *arguments):
        if code := self.raw(function, *arguments):
            raise NvmlError(function, code)

    def get(self, kind, function, *arguments):
        value = kind()
        self.call(function, *arguments, ctypes.byref(value))
        return value

    def text(self, function, *arguments):
        buffer = ctypes.create_string_buffer(96)
        self.call(function, *arguments, buffer, len(buffer))
        return buffer.value.decode()

    def cards(self):
        count = self.get(ctypes.c_uint, "nvmlDeviceGetCount_v2").value
        return [self.card("nvmlDeviceGetHandleByIndex_v2", index) for index in range(count)]

    def card(self, function, name):
        return Card(self, self.get(ctypes.c_void_p, function, name))


class Card:
    def __init__(self, nvml, handle):
        self.nvml, self.handle = nvml, handle

    def setting(self, function, outputs=1):
        """None where the card has no such setting."""
        values = [ctypes.c_uint() for _ in range(outputs)]
        return None if self.nvml.raw(function, self.handle, *map(ctypes.byref, values)) else values[0].value

    def describe(self):
        pci = ctypes.create_string_buffer(PCI.size)
        self.nvml.call("nvmlDeviceGetPciInfo_v3", self.handle, pci)
        return {
            "uuid": self.nvml.text("nvmlDeviceGetUUID", self.handle),
            "name": self.nvml.text("nvmlDeviceGetName", self.handle),
            "bus_id": PCI.unpack(pci.raw)[-1].split(b"\0")[0].decode(),
            "total_mib": self.memory_mib()["total"],
            "mig_mode": self.setting("nvmlDeviceGetMigMode", 2),
            "compute_mode": self.setting("nvmlDeviceGetComputeMode"),
            "persistence_mode": self.setting("nvmlDeviceGetPersistenceMode"),
        }

    def memory_mib(self):
        buffer = ctypes.create_string_buffer(versioned(MEMORY.size, 2), MEMORY.size)
        self.nvml.call("nvmlDeviceGetMemoryInfo_v2", self.handle, buffer)
        figures = (round(size / MIB, 1) for size in MEMORY.unpack(buffer.raw)[1:])
        return dict(zip(("total", "reserved", "free", "used"), figures))

    def listed_mib(self, function):
        """By pid, with None for no figure. It counts first, as jobfence does."""
        count = ctypes.c_uint()
        code = self.nvml.raw(function, self.handle, ctypes.byref(count), None)
        if code == SUCCESS:
            return {}
        if code != INSUFFICIENT_SIZE:
            raise NvmlError(function, code)
        count.value += 16
        buffer = ctypes.create_string_buffer(PROCESS.size * count.value)
        self.nvml.call(function, self.handle, ctypes.byref(count), buffer)
        entries = PROCESS.iter_unpack(buffer.raw[: PROCESS.size * count.value])
        return {pid: None if size == NOT_AVAILABLE else round(size / MIB, 1) for pid, size, *_ in entries}

    def lists(self):
        """The three lists of processes, without those that this driver lacks."""
        found = {}
        for name, function in LISTS.items():
            try:
                found[name] = self.listed_mib(function)
            except NvmlError as error:
                if error.code not in (NOT_SUPPORTED, FUNCTION_NOT_FOUND):
                    raise
        return found

    def held_mib(self, pid):
        figures = [entries.get(pid) for entries in self.lists().values()]
        return max((figure for figure in figures if figure is not None), default=None)

    def busy_percent(self):
        """By pid; None if the driver keeps no samples."""
        count = ctypes.c_uint(1024)
        buffer = ctypes.create_string_buffer(SAMPLE.size * count.value)
        arguments = (self.handle, buffer, ctypes.byref(count), ctypes.c_ulonglong(0))
        if self.nvml.raw("nvmlDeviceGetProcessUtilization", *arguments):
            return None
        samples = SAMPLE.iter_unpack(buffer.raw[: SAMPLE.size * count.value])
        return {pid: percent for pid, _, percent, *_ in samples if pid}


def open_card(uuid):
    nvml = Nvml()
    nvml.call("nvmlInit_v2")
    return nvml.card("nvmlDeviceGetHandleByUUID", uuid.encode())
