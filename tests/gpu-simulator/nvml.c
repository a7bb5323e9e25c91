/* NVML's C ABI, but for MIG and memory limits. The node is read at nvmlInit, and again at each wait
 * for events, each count of compute processes and each question for fields. */
#include "nvml.h"

static int initialised;

struct handle *handle_of(struct gpu *gpu, unsigned instance, unsigned compute) {
    static struct handle handles[MOST_GPUS][16][8];
    struct handle *handle = &handles[gpu - node.gpus][instance + 1][compute];
    *handle = (struct handle){gpu, instance, compute};
    return handle;
}

int enter(const char *function, const struct handle *handle) {
    int error = injected(function);
    if (error || !initialised) return error ? error : UNINITIALIZED;
    if (handle && handle->gpu->lost) return GPU_IS_LOST;
    int is_stale = handle && handle->instance != NO_INSTANCE && !handle->gpu->instances[handle->instance].exists;
    return is_stale ? INVALID_ARGUMENT : SUCCESS;
}

static int copy(char *to, unsigned size, const char *text) {
    if (strlen(text) >= size) return INSUFFICIENT_SIZE;
    strcpy(to, text);
    return SUCCESS;
}

int nvmlInit_v2(void) {
    read_node();
    initialised = node.driver[0] != '\0';
    if (!initialised) return NO_DRIVER;
    ENTER(NULL);
    return SUCCESS;
}

int nvmlInitWithFlags(unsigned flags) { return flags ? INVALID_ARGUMENT : nvmlInit_v2(); }

int nvmlShutdown(void) {
    ENTER(NULL);
    initialised = 0;
    return SUCCESS;
}

int nvmlSystemGetDriverVersion(char *version, unsigned size) {
    ENTER(NULL);
    return copy(version, size, node.driver);
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    ENTER(NULL);
    *count = node.gpu_count;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct handle **device) {
    if (index >= node.gpu_count) return INVALID_ARGUMENT;
    *device = handle_of(&node.gpus[index], NO_INSTANCE, 0);
    ENTER(*device);
    return SUCCESS;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *address, struct handle **device) {
    unsigned bus;
    if (sscanf(address, "%*x:%x:%*x", &bus) != 1) return INVALID_ARGUMENT;
    for (unsigned index = 0; index < node.gpu_count; index++) {
        if (node.gpus[index].bus == bus) return nvmlDeviceGetHandleByIndex_v2(index, device);
    }
    return NOT_FOUND;
}

static int is_any_lost(void) {
    for (unsigned index = 0; index < node.gpu_count; index++) {
        if (node.gpus[index].lost) return 1;
    }
    return 0;
}

/* Unlike the other lookups, it fails if any card is lost. */
int nvmlDeviceGetHandleByUUID(const char *uuid, struct handle **device) {
    char name[32];
    if (is_any_lost()) return GPU_IS_LOST;
    snprintf(name, sizeof name, "subscriber.%d", getpid());
    if (strncmp(uuid, "MIG-", 4) == 0) {
        set_live(name, getpid(), "subscriber %d\n", getpid());
    }
    for (struct gpu *gpu = node.gpus; gpu < node.gpus + node.gpu_count; gpu++) {
        if (strcmp(gpu->uuid, uuid) == 0) return nvmlDeviceGetHandleByIndex_v2(gpu - node.gpus, device);
        for (unsigned id = 0; id < 15; id++) {
            char own[128];
            slice_uuid(own, gpu, id);
            if (!gpu->instances[id].computes || strcmp(own, uuid) != 0) continue;
            *device = handle_of(gpu, id, 0);
            return SUCCESS;
        }
    }
    return NOT_FOUND;
}

int nvmlDeviceGetUUID(struct handle *device, char *uuid, unsigned size) {
    char of_slice[128];
    ENTER(device);
    slice_uuid(of_slice, device->gpu, device->instance);
    return copy(uuid, size, device->instance == NO_INSTANCE ? device->gpu->uuid : of_slice);
}

int nvmlDeviceGetName(struct handle *device, char *name, unsigned size) {
    char of_slice[160];
    ENTER(device);
    const struct gpu *gpu = device->gpu;
    if (device->instance == NO_INSTANCE) return copy(name, size, gpu->name);
    snprintf(of_slice, sizeof of_slice, "%s MIG %s", gpu->name, profile_of(gpu, gpu->instances[device->instance].profile_id)->name);
    return copy(name, size, of_slice);
}

int nvmlDeviceGetMinorNumber(struct handle *device, unsigned *minor) {
    ENTER(device);
    *minor = device->gpu->minor;
    return SUCCESS;
}

int nvmlDeviceGetComputeMode(struct handle *device, unsigned *mode) {
    ENTER(device);
    *mode = device->gpu->compute_mode;
    return SUCCESS;
}

struct pci_info {
    char legacy_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
};
_Static_assert(sizeof(struct pci_info) == 68, "nvmlPciInfo_t");

static int describe_bus(unsigned bus, struct pci_info *pci) {
    *pci = (struct pci_info){.bus = bus & 0xff};
    snprintf(pci->legacy_bus_id, sizeof pci->legacy_bus_id, "0000:%02X:00.0", pci->bus);
    snprintf(pci->bus_id, sizeof pci->bus_id, "00000000:%02X:00.0", pci->bus);
    return SUCCESS;
}

int nvmlDeviceGetPciInfo_v3(struct handle *device, struct pci_info *pci) {
    ENTER(device);
    return describe_bus(device->gpu->bus, pci);
}

int nvmlDeviceGetNvLinkState(struct handle *device, unsigned link, unsigned *is_active) {
    ENTER(device);
    *is_active = link < device->gpu->link_count;
    return device->gpu->link_count ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(struct handle *device, unsigned link, struct pci_info *pci) {
    ENTER(device);
    return link < device->gpu->link_count ? describe_bus(device->gpu->links[link], pci) : NOT_SUPPORTED;
}

int nvmlDeviceGetNumaNodeId(struct handle *device, unsigned *id) {
    ENTER(device);
    *id = device->gpu->numa_node;
    return device->gpu->is_numa_node ? SUCCESS : NOT_SUPPORTED;
}

struct fabric_info {
    unsigned char cluster[16];
    unsigned status, clique;
    unsigned char state;
};

int nvmlDeviceGetGpuFabricInfo(struct handle *device, struct fabric_info *info) {
    ENTER(device);
    *info = (struct fabric_info){.status = device->gpu->fabric_status, .state = device->gpu->fabric_state};
    return info->state ? SUCCESS : NOT_SUPPORTED;
}

struct fabric_info_v2 {
    unsigned version;
    struct fabric_info info;
    unsigned health;
};
_Static_assert(sizeof(struct fabric_info_v2) == 36, "nvmlGpuFabricInfo_v2_t");

int nvmlDeviceGetGpuFabricInfoV(struct handle *device, struct fabric_info_v2 *info) {
    if (atoi(node.driver) < 550) return FUNCTION_NOT_FOUND;
    return info->version == (2 << 24 | sizeof *info) ? nvmlDeviceGetGpuFabricInfo(device, &info->info) : VERSION_MISMATCH;
}

struct memory {
    unsigned version;
    unsigned long long total, reserved, free, used;
};

int nvmlDeviceGetMemoryInfo_v2(struct handle *device, struct memory *memory) {
    ENTER(device);
    const struct gpu *gpu = device->gpu;
    int is_card = device->instance == NO_INSTANCE;
    if (memory->version != (2 << 24 | sizeof *memory)) return VERSION_MISMATCH;
    if (gpu->is_integrated) return NOT_SUPPORTED;
    memory->total = (is_card ? gpu->mib : profile_of(gpu, gpu->instances[device->instance].profile_id)->mib) * MIB;
    memory->reserved = is_card ? RESERVED_MIB * MIB : 0;
    memory->used = used_mib(gpu, device->instance) * MIB;
    memory->free = memory->total - memory->reserved - memory->used;
    return SUCCESS;
}

int nvmlDeviceGetCpuAffinity(struct handle *device, unsigned words, unsigned long *mask) {
    ENTER(device);
    if (words == 0) return INVALID_ARGUMENT;
    memset(mask, 0, words * sizeof *mask);
    mask[0] = device->gpu->near;
    return SUCCESS;
}

struct process_info {
    unsigned pid;
    unsigned long long used;
    unsigned gpu_instance, compute_instance;
};
_Static_assert(sizeof(struct process_info) == 24, "nvmlProcessInfo_t");

/* Too small a buffer gets an error and the count; success with no buffer means an empty list. */
static int list_processes(struct handle *device, const char *list, unsigned *count, struct process_info *infos) {
    unsigned room = *count;
    if (device->gpu->mig && device->instance == NO_INSTANCE && geteuid() != 0) return NO_PERMISSION;
    *count = 0;
    for (const struct process *process = node.processes; process < node.processes + node.process_count; process++) {
        if (process->gpu != device->gpu || strcmp(process->list, list) != 0) continue;
        if (device->instance != NO_INSTANCE && device->instance != process->instance) continue;
        unsigned compute = process->instance == NO_INSTANCE ? NO_INSTANCE : 0;
        unsigned long long used = (process->mib + (strcmp(list, "mps") == 0 ? device->gpu->surcharge_mib : 0)) * MIB;
        if (process->pid == node.unmeasured_pid) used = VALUE_NOT_AVAILABLE;
        if (*count < room) infos[*count] = (struct process_info){process->pid, used, process->instance, compute};
        ++*count;
    }
    return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(struct handle *device, unsigned *count, struct process_info *infos) {
    if (!infos) read_node();
    ENTER(device);
    return list_processes(device, "compute", count, infos);
}

int nvmlDeviceGetMPSComputeRunningProcesses_v3(struct handle *device, unsigned *count, struct process_info *infos) {
    ENTER(device);
    return list_processes(device, "mps", count, infos);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(struct handle *device, unsigned *count, struct process_info *infos) {
    ENTER(device);
    return list_processes(device, "graphics", count, infos);
}

int nvmlDeviceGetUtilizationRates(struct handle *device, unsigned rates[2]) {
    ENTER(device);
    rates[0] = device->gpu->busy;
    rates[1] = 0;
    return device->gpu->mig ? NOT_SUPPORTED : SUCCESS;
}

struct sample {
    unsigned pid;
    unsigned long long microseconds;
    unsigned multiprocessors, memory, encoder, decoder;
};

/* The work of MPS clients shows as their server's. */
int nvmlDeviceGetProcessUtilization(struct handle *device, struct sample *samples, unsigned *count,
                                    unsigned long long since) {
    ENTER(device);
    unsigned room = *count;
    *count = 0;
    for (const struct process *process = node.processes; process < node.processes + node.process_count; process++) {
        if (process->gpu != device->gpu || strcmp(process->list, "compute") != 0) continue;
        if (*count < room) samples[*count] = (struct sample){process->pid, since + 1, device->gpu->busy, 0, 0, 0};
        ++*count;
    }
    return device->gpu->mig ? NOT_SUPPORTED : *count == 0 ? NOT_FOUND : *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

int nvmlDeviceGetTotalEccErrors(struct handle *device, int uncorrected, int aggregate, unsigned long long *count) {
    ENTER(device);
    /* Every card has an error in its past, which a reset has long since dealt with. */
    *count = uncorrected ? device->gpu->ecc_errors + aggregate : 0;
    return SUCCESS;
}

/* A card warms up and draws more as it gets busier. */
int nvmlDeviceGetTemperature(struct handle *device, int sensor, unsigned *celsius) {
    ENTER(device);
    *celsius = 30 + device->gpu->busy / 2 + sensor;
    return SUCCESS;
}

int nvmlDeviceGetPowerUsage(struct handle *device, unsigned *milliwatts) {
    ENTER(device);
    *milliwatts = 50000 + 2500 * device->gpu->busy;
    return SUCCESS;
}

struct field_value {
    unsigned id, scope;
    long long timestamp, latency;
    unsigned type, result;
    unsigned long long value;
};

int nvmlDeviceGetFieldValues(struct handle *device, int count, struct field_value *fields) {
    enum { UNSIGNED_INT = 1, NODE_REBOOT = 2, RECOVERY_ACTION = 230 };
    read_node();
    ENTER(device);
    for (struct field_value *field = fields; field < fields + count; field++) {
        field->type = UNSIGNED_INT;
        field->value = field->id == device->gpu->field ? device->gpu->field_value : 0;
        /* The driver's wish for a reboot is the whole node's. */
        if (field->id == RECOVERY_ACTION && !field->value && is_any_lost()) field->value = NODE_REBOOT;
        field->result = field->id == RECOVERY_ACTION && atoi(node.driver) < 570 ? INVALID_ARGUMENT : SUCCESS;
    }
    return SUCCESS;
}

struct event_set {
    unsigned long long types[MOST_GPUS];
    unsigned seen;
};

int nvmlEventSetCreate(struct event_set **set) {
    ENTER(NULL);
    *set = calloc(1, sizeof **set);
    (*set)->seen = node.event_count;
    return SUCCESS;
}

int nvmlEventSetFree(struct event_set *set) {
    free(set);
    return SUCCESS;
}

int nvmlDeviceGetSupportedEventTypes(struct handle *device, unsigned long long *types) {
    ENTER(device);
    *types = DOUBLE_BIT_ECC | XID;
    return SUCCESS;
}

int nvmlDeviceRegisterEvents(struct handle *device, unsigned long long types, struct event_set *set) {
    ENTER(device);
    if (types & ~(unsigned long long)(DOUBLE_BIT_ECC | XID)) return NOT_SUPPORTED;
    set->types[device->gpu - node.gpus] |= types;
    return SUCCESS;
}

struct event_data {
    struct handle *device;
    unsigned long long type, data;
    unsigned gpu_instance, compute_instance;
};
_Static_assert(sizeof(struct event_data) == 32, "nvmlEventData_t");

int nvmlEventSetWait_v2(struct event_set *set, struct event_data *data, unsigned timeout_ms) {
    for (unsigned waited = 0;; waited += 10) {
        read_node();
        ENTER(NULL);
        if (is_any_lost()) return GPU_IS_LOST;
        while (set->seen < node.event_count) {
            struct event event = node.events[set->seen++];
            *data = (struct event_data){handle_of(event.gpu, NO_INSTANCE, 0), event.type, event.data, event.instance, NO_INSTANCE};
            if (set->types[event.gpu - node.gpus] & event.type) return SUCCESS;
        }
        if (waited >= timeout_ms) return TIMEOUT;
        usleep(10000);
    }
}
