"""Records NVML's raw answers, for tests/gpu-simulator/replay.c, which describes the format.

`python3 recorder.py FILE` records the node as it is, with no other part of the run.
"""

import ctypes
import struct
import sys
import time

import nvml
from nvml import INSUFFICIENT_SIZE, INVALID_ARGUMENT, SUCCESS, versioned

# jobfence makes these calls too. They change a card, so they are never made here.
CHANGING = {
    "nvmlDeviceSetMigMode",
    "nvmlDeviceCreateGpuInstanceWithPlacement",
    "nvmlGpuInstanceCreateComputeInstance",
    "nvmlComputeInstanceDestroy",
    "nvmlGpuInstanceDestroy",
    "nvmlDeviceSetMemoryLimits_v1",
}
# Remapped rows, and the recovery action.
FIELDS = (142, 143, 144, 145, 230)
# Calls that take a device and fill one value, of this many bytes.
VALUES = {
    "nvmlDeviceGetMinorNumber": 4,
    "nvmlDeviceGetIndex": 4,
    "nvmlDeviceGetComputeMode": 4,
    "nvmlDeviceGetPersistenceMode": 4,
    "nvmlDeviceGetUtilizationRates": 8,
    "nvmlDeviceGetPowerUsage": 4,
    "nvmlDeviceGetNumaNodeId": 4,
    "nvmlDeviceGetMemoryInfo": 24,
    "nvmlDeviceGetGpuFabricInfo": 28,
    "nvmlDeviceGetGpuInstanceId": 4,
    "nvmlDeviceGetComputeInstanceId": 4,
}
AFFINITY_WORDS = 128
# One more than NVML_NVLINK_MAX_LINKS, so that the answer for a link that cannot exist is there too.
LINKS = 37
MOST = 64


class Out:
    """A buffer that the call fills. `key` is what the caller has put in it that selects the answer."""

    def __init__(self, size, start=b"", key=None):
        self.buffer, self.key = ctypes.create_string_buffer(start, size), key

    def number(self, layout="I", offset=0):
        return struct.unpack_from(layout, self.buffer, offset)[0]

    def recorded(self, number_of):
        return self.buffer.raw


class Versioned(Out):
    def __init__(self, size, version):
        super().__init__(size, versioned(size, version), hex(version << 24 | size))


class Text(Out):
    def __init__(self):
        super().__init__(96)

    def recorded(self, number_of):
        return self.buffer.value + b"\0"


class WithHandle(Out):
    """A struct that starts with a handle."""

    def __init__(self, size=8):
        super().__init__(size)

    def handle(self):
        return ctypes.c_void_p(self.number("Q"))

    def recorded(self, number_of):
        return struct.pack("Q", number_of(self.number("Q"))) + self.buffer.raw[8:]


class Entries(Out):
    def __init__(self, size, count, room, key=None):
        super().__init__(size * room, key=key)
        self.size, self.count = size, count

    def recorded(self, number_of):
        return self.buffer.raw[: self.size * self.count.number()]


class Handles(Entries):
    def __init__(self, count):
        super().__init__(8, count, MOST)

    def addresses(self):
        return [address for (address,) in struct.iter_unpack("Q", super().recorded(None))]

    def recorded(self, number_of):
        return b"".join(struct.pack("Q", number_of(address)) for address in self.addresses())


class Unkeyed:
    """An argument that does not select the answer."""

    def __init__(self, value, key=None):
        self.value, self.key = value, key


class Recorder:
    def __init__(self, file):
        self.nvml, self.file = nvml.Nvml(), file
        self.numbers, self.devices = {0: 0}, set()
        self.codes, self.xids, self.compute_profiles = [], [], []

    def number_of(self, address):
        return self.numbers.setdefault(address or 0, len(self.numbers))

    def key_of(self, argument):
        if isinstance(argument, ctypes.c_void_p):
            return str(self.number_of(argument.value))
        if isinstance(argument, bytes):
            return argument.decode()
        return str(argument) if isinstance(argument, int) else argument.key

    def ask(self, function, *arguments):
        key = ",".join(filter(None, map(self.key_of, arguments))) or "-"
        values = [one.value if isinstance(one, Unkeyed) else getattr(one, "buffer", one) for one in arguments]
        # Written first, so that the file names a call that never returns.
        print(function, key, end=" ", file=self.file, flush=True)
        began = time.perf_counter_ns()
        code = self.nvml.raw(function, *values)
        microseconds = (time.perf_counter_ns() - began) // 1000
        outputs = [one.recorded(self.number_of).hex() or "-" for one in arguments if isinstance(one, Out)]
        outputs = outputs if code in (SUCCESS, INSUFFICIENT_SIZE) else []
        print(code, microseconds, *outputs, file=self.file, flush=True)
        self.codes.append((function, code))
        return code

    def ask_text(self, function, *arguments):
        text = Text()
        code = self.ask(function, *arguments, text, Unkeyed(len(text.buffer)))
        return None if code else text.buffer.value

    def ask_handle(self, function, *arguments):
        out = WithHandle()
        return None if self.ask(function, *arguments, out) else out.handle()

    def ask_list(self, function, size, arrange):
        """Counts with no buffer, then reads. `arrange` puts a count and a buffer among the arguments."""
        count = Out(4)
        self.ask(function, *arrange(count, Unkeyed(None, "count")))
        room = count.number() + MOST
        count = Out(4, struct.pack("I", room))
        entries = Entries(size, count, room, "list")
        self.ask(function, *arrange(count, entries))

    def ask_instances(self, function, parent, profile_id):
        count = Out(4)
        handles = Handles(count)
        code = self.ask(function, parent, profile_id, handles, count)
        return [] if code else [ctypes.c_void_p(address) for address in handles.addresses()]

    def scene(self, name, provoke=None):
        """`provoke` runs once events are subscribed to."""
        print("scene", name, file=self.file)
        if code := self.ask("nvmlInit_v2"):
            raise nvml.NvmlError("nvmlInit_v2", code)
        starts = 2 if self.ask("nvmlInitWithFlags", 0) == SUCCESS else 1
        self.ask_text("nvmlSystemGetDriverVersion")
        self.ask_text("nvmlSystemGetNVMLVersion")
        count = Out(4)
        self.ask("nvmlDeviceGetCount_v2", count)
        cards = [self.ask_handle("nvmlDeviceGetHandleByIndex_v2", index) for index in range(count.number())]
        cards = [card for card in cards if card]
        for card in cards:
            self.device(card)
            self.links(card)
        self.events(cards, provoke)
        for _ in range(starts):
            self.ask("nvmlShutdown")
        return self

    def device(self, device, looks_up=True):
        """Of a card or a slice. A lookup may give another handle for it, which then needs answers too."""
        if device is None or device.value in self.devices:
            return
        self.devices.add(device.value)
        uuid = self.ask_text("nvmlDeviceGetUUID", device)
        pci = Out(nvml.PCI.size)
        has_pci = self.ask("nvmlDeviceGetPciInfo_v3", device, pci) == SUCCESS
        self.readings(device)
        if looks_up and uuid:
            self.device(self.ask_handle("nvmlDeviceGetHandleByUUID", uuid), False)
        if uuid and uuid.startswith(b"MIG-"):
            return
        if looks_up and has_pci:
            bus_id = nvml.PCI.unpack(pci.buffer.raw)[-1].split(b"\0")[0]
            self.device(self.ask_handle("nvmlDeviceGetHandleByPciBusId_v2", bus_id), False)
        self.mig(device, looks_up)

    def readings(self, device):
        self.ask_text("nvmlDeviceGetName", device)
        for function, size in VALUES.items():
            self.ask(function, device, Out(size))
        self.ask("nvmlDeviceGetMemoryInfo_v2", device, Versioned(nvml.MEMORY.size, 2))
        self.ask("nvmlDeviceGetGpuFabricInfoV", device, Versioned(36, 2))
        self.ask("nvmlDeviceGetGpuFabricInfoV", device, Versioned(40, 3))
        self.ask("nvmlDeviceGetCpuAffinity", device, AFFINITY_WORDS, Out(8 * AFFINITY_WORDS))
        self.ask("nvmlDeviceGetTemperature", device, 0, Out(4))
        for is_uncorrected in (0, 1):
            for is_aggregate in (0, 1):
                self.ask("nvmlDeviceGetTotalEccErrors", device, is_uncorrected, is_aggregate, Out(8))
        for field in FIELDS:
            self.ask(
                "nvmlDeviceGetFieldValues", device, Unkeyed(1), Out(40, struct.pack("I", field), str(field))
            )
        for function in nvml.LISTS.values():
            self.ask_list(function, nvml.PROCESS.size, lambda count, entries: (device, count, entries))
        since = Unkeyed(ctypes.c_ulonglong(0))
        self.ask_list(
            "nvmlDeviceGetProcessUtilization",
            nvml.SAMPLE.size,
            lambda count, entries: (device, entries, count, since),
        )
        cgroup = ctypes.create_string_buffer(b"/sys/fs/cgroup")
        self.ask("nvmlDeviceGetMemoryLimits_v1", device, Out(32, struct.pack("Q", ctypes.addressof(cgroup))))

    def links(self, card):
        for link in range(LINKS):
            self.ask("nvmlDeviceGetNvLinkState", card, link, Out(4))
            self.ask("nvmlDeviceGetNvLinkRemotePciInfo_v2", card, link, Out(nvml.PCI.size))

    def mig(self, card, looks_up):
        self.ask("nvmlDeviceGetMigMode", card, Out(4), Out(4))
        count = Out(4)
        self.ask("nvmlDeviceGetMaxMigDeviceCount", card, count)
        for index in range(min(count.number(), MOST)):
            self.device(self.ask_handle("nvmlDeviceGetMigDeviceHandleByIndex", card, index), looks_up)
        for index in range(MOST):
            info = Versioned(152, 2)
            code = self.ask("nvmlDeviceGetGpuInstanceProfileInfoV", card, index, info)
            if code == INVALID_ARGUMENT:
                break
            if code == SUCCESS:
                self.profile(card, info.number(offset=4))

    def profile(self, card, profile_id):
        self.ask_list(
            "nvmlDeviceGetGpuInstancePossiblePlacements_v2",
            8,
            lambda count, entries: (card, profile_id, entries, count),
        )
        for instance in self.ask_instances("nvmlDeviceGetGpuInstances", card, profile_id):
            self.ask("nvmlGpuInstanceGetInfo", instance, WithHandle(24))
            profiles = []
            for index in range(MOST):
                info = Out(36)
                code = self.ask("nvmlGpuInstanceGetComputeInstanceProfileInfo", instance, index, 0, info)
                if code == INVALID_ARGUMENT:
                    break
                if code == SUCCESS:
                    self.ask_instances("nvmlGpuInstanceGetComputeInstances", instance, info.number())
                    slices, multiprocessors = info.number(offset=4), info.number(offset=12)
                    profiles.append({"index": index, "slices": slices, "multiprocessors": multiprocessors})
            self.compute_profiles.append(profiles)

    def events(self, cards, provoke):
        events = self.ask_handle("nvmlEventSetCreate")
        for card in cards if events else []:
            offered = Out(8)
            self.ask("nvmlDeviceGetSupportedEventTypes", card, offered)
            wanted = ctypes.c_ulonglong(offered.number("Q") & (nvml.XID_EVENT | nvml.DOUBLE_BIT_ECC_EVENT))
            self.ask("nvmlDeviceRegisterEvents", card, Unkeyed(wanted), Unkeyed(events))
        if provoke:
            provoke()
        if not events:
            return
        for _ in range(MOST):
            event = WithHandle(nvml.EVENT.size)
            if self.ask("nvmlEventSetWait_v2", Unkeyed(events), event, Unkeyed(1000 if provoke else 0)):
                break
            self.xids.append(nvml.EVENT.unpack(event.buffer.raw)[2])
        self.ask("nvmlEventSetFree", Unkeyed(events))


def record(path, scene, provoke=None):
    with open(path, "a") as file:
        # Ends the line of a call that hung in an earlier scene.
        print(file=file)
        return Recorder(file).scene(scene, provoke)


if __name__ == "__main__":
    record(sys.argv[1], "idle")
