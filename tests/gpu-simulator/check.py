"""Drives the simulator with NVIDIA's own bindings, which know NVML's ABI as jobfence does not."""

import ctypes
import os
import re
import subprocess
from pathlib import Path

import pynvml as nv

MIB = 1 << 20


def code_of(call, *arguments):
    try:
        call(*arguments)
    except nv.NVMLError as error:
        return error.value
    return nv.NVML_SUCCESS


def check_cards():
    cards = [nv.nvmlDeviceGetHandleByIndex(index) for index in range(nv.nvmlDeviceGetCount())]
    assert [nv.nvmlDeviceGetMinorNumber(card) for card in cards] == [202, 200, 201, 203, 204]
    t4 = nv.nvmlDeviceGetHandleByUUID("GPU-c")
    assert nv.nvmlDeviceGetName(t4) == "Tesla T4"
    assert nv.nvmlDeviceGetPciInfo(t4).busId == "00000000:AF:00.0"
    assert code_of(nv.nvmlDeviceGetMigMode, t4) == nv.NVML_ERROR_NOT_SUPPORTED
    [field] = nv.nvmlDeviceGetFieldValues(t4, [nv.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
    assert (field.nvmlReturn, field.value.uiVal) == (0, nv.NVML_GPU_RECOVERY_ACTION_GPU_RESET)

    fabric = nv.c_nvmlGpuFabricInfoV_t()
    fabric.version = 2 << 24 | 36
    nv.nvmlDeviceGetGpuFabricInfoV(t4, ctypes.byref(fabric))
    assert (fabric.state, fabric.status) == (nv.NVML_GPU_FABRIC_STATE_COMPLETED, nv.NVML_ERROR_TIMEOUT)
    assert nv.nvmlDeviceGetUUID(nv.nvmlDeviceGetHandleByPciBusId("0000:af:00.0")) == "GPU-c"
    assert nv.nvmlDeviceGetNumaNodeId(t4) == 2
    assert [nv.nvmlDeviceGetNvLinkState(t4, link) for link in (0, 1)] == [1, 0]
    assert nv.nvmlDeviceGetNvLinkRemotePciInfo(t4, 0).busId == "00000000:5E:00.0"

    command = ["workload", "900", "sh", "-c", "echo; read x"]
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "GPU-c"}
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        [process] = nv.nvmlDeviceGetComputeRunningProcesses(t4)
        assert (process.pid, process.usedGpuMemory) == (job.pid, 1000 * MIB)
        memory = nv.nvmlDeviceGetMemoryInfo(t4, nv.nvmlMemory_v2)
        assert (memory.total, memory.used) == (15360 * MIB, 1004 * MIB)
        [sample] = nv.nvmlDeviceGetProcessUtilization(t4, 0)
        assert (sample.pid, sample.smUtil) == (job.pid, 40)
        listed = Path(f"live/process.{job.pid}").read_text()

    # As if it had been killed, and another process had got its pid.
    Path("live/process.reused").write_text(
        re.sub(rf"(owner|GPU-c) {job.pid} ", rf"\1 {os.getpid()} ", listed)
    )
    assert nv.nvmlDeviceGetComputeRunningProcesses(t4) == []

    events = nv.nvmlEventSetCreate()
    nv.nvmlDeviceRegisterEvents(t4, nv.nvmlEventTypeXidCriticalError, events)
    with open("node", "a") as node:
        node.write("xid GPU-c 79 3\n")
    event = nv.nvmlEventSetWait_v2(events, 0)
    assert (event.eventData, event.gpuInstanceId) == (79, 3)


def check_slices(uuid, index, name, mib, starts):
    card = nv.nvmlDeviceGetHandleByUUID(uuid)
    profile = nv.nvmlDeviceGetGpuInstanceProfileInfo(card, index)
    assert (profile.name, profile.memorySizeMB) == (f"MIG {name}", mib)
    places, count = (nv.c_nvmlGpuInstancePlacement_t * 8)(), ctypes.c_uint(8)
    nv.nvmlDeviceGetGpuInstancePossiblePlacements(card, profile.id, places, ctypes.byref(count))
    assert [place.start for place in places[: count.value]] == starts

    create = (nv.nvmlDeviceCreateGpuInstanceWithPlacement, card, profile.id, ctypes.byref(places[1]))
    instance = create[0](*create[1:])
    assert code_of(*create) == nv.NVML_ERROR_INSUFFICIENT_RESOURCES
    info = nv.nvmlGpuInstanceGetInfo(instance)
    assert (info.profileId, info.placement.start) == (profile.id, starts[1])
    assert code_of(nv.nvmlDeviceGetMigDeviceHandleByIndex, card, 0) == nv.NVML_ERROR_NOT_FOUND

    full = nv.nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, 7, 0)
    assert full.sliceCount == profile.sliceCount
    compute = nv.nvmlGpuInstanceCreateComputeInstance(instance, full.id)
    device = nv.nvmlDeviceGetMigDeviceHandleByIndex(card, 0)
    assert nv.nvmlDeviceGetGpuInstanceId(device) == info.id
    assert nv.nvmlDeviceGetMemoryInfo(device, nv.nvmlMemory_v2).total == mib * MIB
    assert code_of(nv.nvmlGpuInstanceDestroy, instance) == nv.NVML_ERROR_IN_USE
    nv.nvmlComputeInstanceDestroy(compute)
    nv.nvmlGpuInstanceDestroy(instance)


def check_modes():
    ampere, hopper = (nv.nvmlDeviceGetHandleByUUID(uuid) for uuid in ("GPU-a", "GPU-d"))
    assert nv.nvmlDeviceSetMigMode(ampere, 0) == nv.NVML_ERROR_RESET_REQUIRED
    assert nv.nvmlDeviceSetMigMode(hopper, 0) == nv.NVML_SUCCESS
    assert [nv.nvmlDeviceGetMigMode(card) for card in (ampere, hopper)] == [[1, 0], [0, 0]]


def check_limits():
    card = nv.nvmlDeviceGetHandleByUUID("GPU-b")
    found = nv.c_nvmlGetMemoryLimits_v1_t(b"/sys/fs/cgroup")
    assert code_of(nv.nvmlDeviceGetMemoryLimits_v1, card, found) == nv.NVML_ERROR_NOT_SUPPORTED
    nv.nvmlDeviceSetMemoryLimits_v1(card, nv.c_nvmlSetMemoryLimits_v1_t(b"/sys/fs/cgroup", MIB, MIB))
    nv.nvmlDeviceGetMemoryLimits_v1(card, found)
    assert (found.softLimit, found.hardLimit, found.currentUsed) == (MIB, MIB, 0)


nv.nvmlInit()
check_cards()
check_slices("GPU-a", nv.NVML_GPU_INSTANCE_PROFILE_3_SLICE, "3g.40gb", 40192, [0, 4])
check_slices("GPU-d", nv.NVML_GPU_INSTANCE_PROFILE_1_SLICE_REV2, "1g.20gb", 20096, [0, 2, 4, 6])
check_slices("GPU-e", nv.NVML_GPU_INSTANCE_PROFILE_2_SLICE, "2g.12gb", 11968, [0, 2])
check_modes()
check_limits()
nv.nvmlShutdown()
print("checked")
