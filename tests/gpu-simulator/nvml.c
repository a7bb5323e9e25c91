/* A stand-in for libnvidia-ml.so.1, with NVML's C ABI. It shares no code with jobfence.
 *
 * At nvmlInit, and at each wait for events or count of compute processes, it reads the file `node`
 * beside itself, one fact a line:
 *
 *   driver VERSION
 *   gpu UUID MINOR PCI_BUS MIB NEAR_CPU_MASK NAME...   listed in NVML's order, which is not the minors'
 *   mig UUID                                           MIG mode is on
 *   lost UUID                                          it has fallen off the bus
 *   leak UUID MIB                                      memory in use by no process
 *   process UUID PID MIB compute|mps|graphics          counts only while that pid lives
 *   busy UUID PERCENT
 *   xid UUID NUMBER                                    an event, for sets made before the line was added
 *   ecc UUID                                           the same, and a count of uncorrectable errors
 *   fail FUNCTION hang|crash|ERROR_NUMBER
 *
 * Without a `driver` line, the driver is not loaded.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <libgen.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, INSUFFICIENT_SIZE = 7, NO_DRIVER = 9,
       NOT_FOUND = 6, TIMEOUT = 10, GPU_IS_LOST = 15, VERSION_MISMATCH = 25 };

#define MIB (1ULL << 20)
#define RESERVED (512 * MIB)
#define IDLE_USE (4 * MIB)
#define MOST 64

struct gpu {
    char uuid[96], name[96];
    unsigned minor, bus, busy;
    unsigned long long mib, leaked_mib, ecc_errors;
    unsigned long near;
    int mig, lost;
};

struct process {
    struct gpu *gpu;
    int pid;
    unsigned long long mib;
    char list[16];
};

enum { DOUBLE_BIT_ECC = 0x2, XID = 0x8 };

struct event {
    struct gpu *gpu;
    unsigned long long type, data;
    unsigned gpu_instance, compute_instance;
};
_Static_assert(sizeof(struct event) == 32, "nvmlEventData_t");

static struct {
    char driver[80];
    struct gpu gpus[MOST];
    struct process processes[MOST];
    struct { char function[96], how[16]; } faults[MOST];
    struct event events[MOST];
    unsigned gpu_count, process_count, fault_count, event_count;
} node;
static int initialised;

static struct gpu *find(const char *uuid) {
    for (unsigned i = 0; i < node.gpu_count; i++) {
        if (strcmp(node.gpus[i].uuid, uuid) == 0) return &node.gpus[i];
    }
    fprintf(stderr, "simulator: there is no GPU %s\n", uuid);
    abort();
}

static void read_fact(const char *line) {
    if (node.gpu_count == MOST || node.process_count == MOST || node.fault_count == MOST ||
        node.event_count == MOST) {
        abort();
    }
    struct gpu *gpu = &node.gpus[node.gpu_count];
    struct process *process = &node.processes[node.process_count];
    char uuid[96];
    unsigned long long number;
    if (sscanf(line, " gpu %95s %u %x %llu %lx %95[^\n]", gpu->uuid, &gpu->minor, &gpu->bus, &gpu->mib,
               &gpu->near, gpu->name) == 6) {
        node.gpu_count++;
    } else if (sscanf(line, " process %95s %d %llu %15s", uuid, &process->pid, &process->mib,
                      process->list) == 4) {
        process->gpu = find(uuid);
        node.process_count += kill(process->pid, 0) == 0;
    } else if (sscanf(line, " fail %95s %15s", node.faults[node.fault_count].function,
                      node.faults[node.fault_count].how) == 2) {
        node.fault_count++;
    } else if (sscanf(line, " leak %95s %llu", uuid, &number) == 2) {
        find(uuid)->leaked_mib = number;
    } else if (sscanf(line, " busy %95s %llu", uuid, &number) == 2) {
        find(uuid)->busy = number;
    } else if (sscanf(line, " xid %95s %llu", uuid, &number) == 2) {
        node.events[node.event_count++] = (struct event){find(uuid), XID, number, ~0u, ~0u};
    } else if (sscanf(line, " ecc %95s", uuid) == 1) {
        node.events[node.event_count++] = (struct event){find(uuid), DOUBLE_BIT_ECC, 0, ~0u, ~0u};
        find(uuid)->ecc_errors++;
    } else if (sscanf(line, " mig %95s", uuid) == 1) {
        find(uuid)->mig = 1;
    } else if (sscanf(line, " lost %95s", uuid) == 1) {
        find(uuid)->lost = 1;
    } else if (sscanf(line, " driver %79s", node.driver) != 1 && line[strspn(line, " \n")] != '\0') {
        fprintf(stderr, "simulator: cannot read the line: %s", line);
        abort();
    }
}

static void read_node(void) {
    Dl_info self;
    char path[4096], line[512];
    memset(&node, 0, sizeof node);
    if (!dladdr(&node, &self)) abort();
    snprintf(path, sizeof path, "%s", self.dli_fname);
    FILE *file = fopen(strcat(dirname(path), "/node"), "r");
    while (file && fgets(line, sizeof line, file)) read_fact(line);
    if (file) fclose(file);
}

static int enter(const char *function, const struct gpu *gpu) {
    for (unsigned i = 0; i < node.fault_count; i++) {
        if (strcmp(node.faults[i].function, function) != 0) continue;
        if (strcmp(node.faults[i].how, "crash") == 0) abort();
        if (strcmp(node.faults[i].how, "hang") != 0) return atoi(node.faults[i].how);
        signal(SIGTERM, SIG_IGN);
        for (;;) pause();
    }
    return !initialised ? UNINITIALIZED : gpu && gpu->lost ? GPU_IS_LOST : SUCCESS;
}

#define ENTER(gpu) do { int error = enter(__func__, gpu); if (error) return error; } while (0)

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

int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct gpu **gpu) {
    ENTER(index < node.gpu_count ? &node.gpus[index] : NULL);
    if (index >= node.gpu_count) return INVALID_ARGUMENT;
    *gpu = &node.gpus[index];
    return SUCCESS;
}

int nvmlDeviceGetUUID(struct gpu *gpu, char *uuid, unsigned size) {
    ENTER(gpu);
    return copy(uuid, size, gpu->uuid);
}

int nvmlDeviceGetName(struct gpu *gpu, char *name, unsigned size) {
    ENTER(gpu);
    return copy(name, size, gpu->name);
}

int nvmlDeviceGetMinorNumber(struct gpu *gpu, unsigned *minor) {
    ENTER(gpu);
    *minor = gpu->minor;
    return SUCCESS;
}

struct pci_info {
    char legacy_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
};
_Static_assert(sizeof(struct pci_info) == 68, "nvmlPciInfo_t");

int nvmlDeviceGetPciInfo_v3(struct gpu *gpu, struct pci_info *pci) {
    ENTER(gpu);
    *pci = (struct pci_info){.bus = gpu->bus & 0xff};
    snprintf(pci->legacy_bus_id, sizeof pci->legacy_bus_id, "0000:%02X:00.0", pci->bus);
    snprintf(pci->bus_id, sizeof pci->bus_id, "00000000:%02X:00.0", pci->bus);
    return SUCCESS;
}

struct memory {
    unsigned version;
    unsigned long long total, reserved, free, used;
};

int nvmlDeviceGetMemoryInfo_v2(struct gpu *gpu, struct memory *memory) {
    ENTER(gpu);
    if (memory->version != (2 << 24 | sizeof *memory)) return VERSION_MISMATCH;
    memory->total = gpu->mib * MIB;
    memory->reserved = RESERVED;
    memory->used = IDLE_USE + gpu->leaked_mib * MIB;
    for (unsigned i = 0; i < node.process_count; i++) {
        /* A process on two lists has allocated once. */
        int counts = node.processes[i].gpu == gpu;
        for (unsigned earlier = 0; earlier < i; earlier++) {
            counts &= node.processes[earlier].gpu != gpu || node.processes[earlier].pid != node.processes[i].pid;
        }
        if (counts) memory->used += node.processes[i].mib * MIB;
    }
    memory->free = memory->total - memory->reserved - memory->used;
    return SUCCESS;
}

int nvmlDeviceGetCpuAffinity(struct gpu *gpu, unsigned words, unsigned long *mask) {
    ENTER(gpu);
    if (words == 0) return INVALID_ARGUMENT;
    memset(mask, 0, words * sizeof *mask);
    mask[0] = gpu->near;
    return SUCCESS;
}

int nvmlDeviceGetMigMode(struct gpu *gpu, unsigned *current, unsigned *pending) {
    ENTER(gpu);
    if (!strstr(gpu->name, "A100") && !strstr(gpu->name, "A30") && !strstr(gpu->name, "H100")) {
        return NOT_SUPPORTED;
    }
    *current = *pending = gpu->mig;
    return SUCCESS;
}

struct process_info {
    unsigned pid;
    unsigned long long used;
    unsigned gpu_instance, compute_instance;
};
_Static_assert(sizeof(struct process_info) == 24, "nvmlProcessInfo_t");

/* Too small a buffer gets an error and the count; success with no buffer means an empty list. */
static int list_processes(struct gpu *gpu, const char *list, unsigned *count, struct process_info *infos) {
    unsigned room = *count;
    *count = 0;
    for (unsigned i = 0; i < node.process_count; i++) {
        const struct process *process = &node.processes[i];
        if (process->gpu != gpu || strcmp(process->list, list) != 0) continue;
        if (*count < room) infos[*count] = (struct process_info){process->pid, process->mib * MIB, ~0u, ~0u};
        ++*count;
    }
    return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(struct gpu *gpu, unsigned *count, struct process_info *infos) {
    if (!infos) read_node();
    ENTER(gpu);
    return list_processes(gpu, "compute", count, infos);
}

int nvmlDeviceGetMPSComputeRunningProcesses_v3(struct gpu *gpu, unsigned *count, struct process_info *infos) {
    ENTER(gpu);
    return list_processes(gpu, "mps", count, infos);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(struct gpu *gpu, unsigned *count, struct process_info *infos) {
    ENTER(gpu);
    return list_processes(gpu, "graphics", count, infos);
}

int nvmlDeviceGetHandleByUUID(const char *uuid, struct gpu **gpu) {
    for (unsigned i = 0; i < node.gpu_count; i++) {
        if (strcmp(node.gpus[i].uuid, uuid) == 0) return nvmlDeviceGetHandleByIndex_v2(i, gpu);
    }
    return NOT_FOUND;
}

int nvmlDeviceGetUtilizationRates(struct gpu *gpu, unsigned rates[2]) {
    ENTER(gpu);
    rates[0] = gpu->busy;
    rates[1] = 0;
    return gpu->mig ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetTotalEccErrors(struct gpu *gpu, int uncorrected, int aggregate, unsigned long long *count) {
    ENTER(gpu);
    /* Every card has an error in its past, which a reset has long since dealt with. */
    *count = uncorrected ? gpu->ecc_errors + aggregate : 0;
    return SUCCESS;
}

struct event_set {
    unsigned long long types[MOST];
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

int nvmlDeviceGetSupportedEventTypes(struct gpu *gpu, unsigned long long *types) {
    ENTER(gpu);
    *types = DOUBLE_BIT_ECC | XID;
    return SUCCESS;
}

int nvmlDeviceRegisterEvents(struct gpu *gpu, unsigned long long types, struct event_set *set) {
    ENTER(gpu);
    if (types & ~(unsigned long long)(DOUBLE_BIT_ECC | XID)) return NOT_SUPPORTED;
    set->types[gpu - node.gpus] |= types;
    return SUCCESS;
}

int nvmlEventSetWait_v2(struct event_set *set, struct event *event, unsigned timeout_ms) {
    for (unsigned waited = 0;; waited += 10) {
        read_node();
        ENTER(NULL);
        while (set->seen < node.event_count) {
            *event = node.events[set->seen++];
            if (set->types[event->gpu - node.gpus] & event->type) return SUCCESS;
        }
        if (waited >= timeout_ms) return TIMEOUT;
        usleep(10000);
    }
}
