/* The simulated node, which the stand-ins for NVML, CUDA and MPS all read. It shares no code with
 * jobfence.
 *
 * Its state is lines of text: those of the file `node` beside the stand-ins, which a person or a test
 * writes, and those of each file in `live/`, which the stand-ins write too.
 *
 *   driver VERSION                                     without it, the driver is not loaded
 *   gpu UUID MINOR PCI_BUS MIB NEAR_CPU_MASK NAME...   listed in NVML's order, which is not the minors'
 *   mig UUID [CURRENT PENDING]                         MIG mode is on, or as given
 *   instance UUID ID PROFILE_ID START COMPUTE_COUNT    a GPU instance; in `live/instance.UUID.ID`
 *   process UUID PID MIB compute|mps|graphics [ID]     counts only while that pid lives
 *   owner PID START                                    the rest of the file is void once that pid is reused
 *   limit UUID BYTES CGROUP                            the driver's limit on a cgroup
 *   leak UUID MIB                                      memory in use by no process
 *   busy UUID PERCENT                                  the card's utilisation, and each process's
 *   compute-mode UUID NUMBER
 *   field UUID ID VALUE                                for nvmlDeviceGetFieldValues
 *   fabric UUID STATE STATUS                           for nvmlDeviceGetGpuFabricInfoV
 *   nvlink UUID PCI_BUS                                one link, to a card or a switch
 *   numa UUID NODE                                     its memory is a NUMA node
 *   integrated UUID                                    it has no memory of its own
 *   unmeasured PID                                     NVML has no figure for this process's memory
 *   surcharge UUID MIB                                 what NVML counts for each MPS client, and MPS does not
 *   subscriber PID                                     it has searched the slices, so none can be destroyed
 *   lost UUID                                          it has fallen off the bus
 *   xid UUID NUMBER [ID]                               an event, for sets made before the line was added
 *   ecc UUID                                           the same, and a count of uncorrectable errors
 *   fail FUNCTION hang|crash|ERROR_NUMBER [EVERY]      on each call, or on one in EVERY
 *
 * FUNCTION may also be `mps-daemon`, `mps-server`, `mps-limit`, `mps-copy`, `job-limit` for the driver's limit on
 * a job's cgroup, `no-control-node` for cuInit without /dev/nvidiactl, `cuModuleLoadData` or
 * `cuCheckpointProcessCheckpoint`. Each change to a card is added to `live/.log`.
 */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MIB (1ULL << 20)
#define RESERVED_MIB 512
#define MOST 64
#define MOST_GPUS 16
#define NO_INSTANCE (~0u)

struct gpu {
    char uuid[96], name[96];
    unsigned minor, bus, busy, compute_mode, mig, mig_pending, lost, field, field_value;
    unsigned fabric_state, fabric_status, is_numa_node, numa_node, is_integrated, link_count, links[18];
    unsigned long long mib, leaked_mib, surcharge_mib, ecc_errors;
    unsigned long near;
    struct instance { unsigned exists, profile_id, start, computes; } instances[15];
};

struct process {
    struct gpu *gpu;
    int pid;
    unsigned instance;
    unsigned long long mib;
    char list[16];
};

enum { DOUBLE_BIT_ECC = 0x2, XID = 0x8 };

struct profile {
    unsigned index, id, compute, most, size, starts, mib; /* `starts` has a bit for each */
    const char *name;
};

extern struct node {
    char driver[80];
    struct gpu gpus[MOST_GPUS];
    struct process processes[MOST];
    struct { char function[96], how[16]; unsigned every; } faults[MOST];
    struct event { struct gpu *gpu; unsigned long long type, data; unsigned instance; } events[MOST];
    struct limit { struct gpu *gpu; unsigned long long bytes; char cgroup[256]; } limits[MOST];
    int unmeasured_pid, has_subscriber;
    unsigned gpu_count, process_count, fault_count, event_count, limit_count;
} node;

#pragma GCC visibility push(hidden)

void read_node(void);
/* The error injected into this call, or 0. */
int injected(const char *function);
/* Replaces a file in `live/` with one line or, with no format, removes it. `owner` is a pid, or 0. */
__attribute__((format(printf, 3, 4))) void set_live(const char *name, int owner, const char *format, ...);
__attribute__((format(printf, 1, 2))) void record(const char *format, ...);
/* Keeps other processes out until the descriptor is closed, and reads the node anew. */
int lock_node(void);

int is_alive(int pid);
/* Of an instance, or with NO_INSTANCE of the whole card. */
unsigned long long used_mib(const struct gpu *gpu, unsigned instance);
unsigned long long cgroup_mib(const struct gpu *gpu, const char *cgroup);
int is_in_cgroup(int pid, const char *cgroup);
/* Ends with one that has no name. NULL for a card without MIG. */
const struct profile *profiles_of(const struct gpu *gpu);
const struct profile *profile_of(const struct gpu *gpu, unsigned id);
void slice_uuid(char uuid[128], const struct gpu *gpu, unsigned instance);

#pragma GCC visibility pop
