/* A stand-in for libcuda.so.1 that "allocates" by telling the node so. It sees the cards whose real
 * device nodes it may open, and has the holes of the real one: MPS limits each process by itself, a
 * missing daemon means no limit, and so does a variable that names a card out of sight. */
#include "node.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>

enum { SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, NO_DEVICE = 100, INVALID_DEVICE, INVALID_CONTEXT = 201,
       INVALID_PTX = 218, INVALID_HANDLE = 400, ILLEGAL_STATE, NOT_FOUND = 500, ILLEGAL_ADDRESS = 700, NOT_SUPPORTED = 801 };

#define CONTEXT_MIB 100

static struct device { struct gpu *gpu; unsigned instance; } devices[MOST], own;
static int device_count, is_mps_client;
static unsigned long long held_mib, mps_limit_mib = ~0ULL;
static unsigned long long pending_nanoseconds;
/* After a fault, every call in the context fails. */
static int fault;

/* A block has bytes of its own only once some were copied in, so that large ones cost no RAM. */
static struct block { size_t size; unsigned char fill, *bytes; } *blocks;
static size_t block_count;
/* An address is a block's number from 1, and then this many bits of offset. */
#define OFFSET_BITS 40

/* No driver stands behind the node, so an open that is allowed fails too. */
static int may_open(const char *prefix, unsigned minor) {
    char path[64];
    snprintf(path, sizeof path, "%s%u", prefix, minor);
    return open(path, O_RDONLY) < 0 && (errno == ENXIO || errno == ENODEV);
}

static void find_devices(void) {
    for (struct gpu *gpu = node.gpus; gpu < node.gpus + node.gpu_count; gpu++) {
        if (!may_open("/dev/nvidia", gpu->minor)) continue;
        if (!gpu->mig) devices[device_count++] = (struct device){gpu, NO_INSTANCE};
        for (unsigned id = 0; id < 15; id++) {
            unsigned minor = 3 + 135 * gpu->minor + 9 * id;
            const char *prefix = "/dev/nvidia-caps/nvidia-cap";
            if (gpu->instances[id].computes && may_open(prefix, minor) && may_open(prefix, minor + 1)) {
                devices[device_count++] = (struct device){gpu, id};
            }
        }
    }
}

/* The list ends at the first name that matches nothing. */
static void keep_only(const char *list) {
    struct device all[MOST];
    int count = device_count;
    char names[512], uuid[128];
    memcpy(all, devices, sizeof all);
    snprintf(names, sizeof names, "%s", list);
    device_count = 0;
    for (char *name = strtok(names, ","); name; name = strtok(NULL, ",")) {
        int before = device_count;
        for (int i = 0; i < count; i++) {
            slice_uuid(uuid, all[i].gpu, all[i].instance);
            int matches = name[0] == 'M' ? strcmp(name, uuid) == 0 : name[0] == 'G' ? strcmp(name, all[i].gpu->uuid) == 0 : atoi(name) == i;
            if (matches) devices[device_count++] = all[i];
        }
        if (device_count == before) return;
    }
}

static void join_mps(void) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    const char *directory = getenv("CUDA_MPS_PIPE_DIRECTORY"), *variable = getenv("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT");
    char reply[160] = "", uuid[96];
    unsigned ordinal;
    unsigned long long mib;
    snprintf(address.sun_path, sizeof address.sun_path, "%s/control", directory ? directory : "/tmp/nvidia-mps");
    int daemon = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    is_mps_client = connect(daemon, (struct sockaddr *)&address, sizeof address) == 0 && write(daemon, "join", 4) == 4 &&
                    read(daemon, reply, sizeof reply - 1) > 0 && sscanf(reply, "%95s %llu", uuid, &mib) == 2;
    close(daemon);
    if (!is_mps_client) return;
    keep_only(uuid);
    if (mib) mps_limit_mib = mib;
    if (variable && sscanf(variable, "%u=%lluM", &ordinal, &mib) == 2) {
        mps_limit_mib = ordinal != 0 ? ~0ULL : mib < mps_limit_mib ? mib : mps_limit_mib;
    }
}

static void list_process(const struct process *process) {
    char name[32];
    snprintf(name, sizeof name, "process.%d", process->pid);
    set_live(name, process->pid, process->mib ? "process %s %d %llu %s %u\n" : NULL, process->gpu->uuid,
             process->pid, process->mib, process->list, process->instance);
}

static void hold(unsigned long long mib) {
    struct process self = {.gpu = own.gpu, .pid = getpid(), .instance = own.instance, .mib = held_mib = mib};
    strcpy(self.list, is_mps_client ? "mps" : "compute");
    list_process(&self);
}

static unsigned long long total_mib(void) {
    return own.instance == NO_INSTANCE ? own.gpu->mib - RESERVED_MIB
                                       : profile_of(own.gpu, own.gpu->instances[own.instance].profile_id)->mib;
}

static unsigned long long mib_of(size_t bytes) { return (bytes + MIB - 1) / MIB; }

static int allocate(unsigned long long mib) {
    int lock = lock_node();
    const struct gpu *gpu = own.gpu;
    int fits = held_mib + mib <= mps_limit_mib && used_mib(gpu, own.instance) + mib <= total_mib();
    for (const struct limit *limit = node.limits; limit < node.limits + node.limit_count; limit++) {
        if (limit->gpu == gpu && is_in_cgroup(getpid(), limit->cgroup)) {
            fits &= (cgroup_mib(gpu, limit->cgroup) + mib) * MIB <= limit->bytes;
        }
    }
    if (fits) hold(held_mib + mib);
    close(lock);
    return fits ? SUCCESS : OUT_OF_MEMORY;
}

__attribute__((destructor)) static void leave(void) {
    if (held_mib) hold(0);
}

int cuInit(unsigned flags) {
    if (device_count && !flags) return SUCCESS;
    read_node();
    int is_denied = open("/dev/nvidiactl", O_RDONLY) < 0 && errno == EPERM;
    if (is_denied && injected("no-control-node")) return injected("no-control-node");
    find_devices();
    join_mps();
    if (getenv("CUDA_VISIBLE_DEVICES")) keep_only(getenv("CUDA_VISIBLE_DEVICES"));
    return flags ? INVALID_VALUE : device_count ? SUCCESS : NO_DEVICE;
}

int cuDeviceGetCount(int *count) {
    *count = device_count;
    return SUCCESS;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return ordinal >= 0 && ordinal < device_count ? SUCCESS : INVALID_DEVICE;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    enum { MPS_ENABLED = 133 };
    *value = is_mps_client;
    return device >= device_count ? INVALID_DEVICE : attribute == MPS_ENABLED ? SUCCESS : INVALID_VALUE;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    own = devices[device];
    *context = &own;
    return allocate(CONTEXT_MIB);
}

int cuCtxSetCurrent(void *context) { return context == &own ? SUCCESS : INVALID_VALUE; }

#define IN_CONTEXT() do { if (!held_mib || fault) return fault ? fault : INVALID_CONTEXT; } while (0)

int cuCtxSynchronize(void) {
    IN_CONTEXT();
    usleep(pending_nanoseconds / 1000);
    pending_nanoseconds = 0;
    return SUCCESS;
}

/* The total is the card's, under MPS's limit too. */
int cuMemGetInfo_v2(size_t *available, size_t *total) {
    IN_CONTEXT();
    read_node();
    unsigned long long left = total_mib() - used_mib(own.gpu, own.instance);
    *available = (left < mps_limit_mib - held_mib ? left : mps_limit_mib - held_mib) * MIB;
    *total = total_mib() * MIB;
    return SUCCESS;
}

static size_t offset_of(unsigned long long address) { return address & ((1ULL << OFFSET_BITS) - 1); }

/* NULL unless one block has all of this range. */
static struct block *block_at(unsigned long long address, size_t count) {
    size_t index = (address >> OFFSET_BITS) - 1;
    return index < block_count && count && offset_of(address) + count <= blocks[index].size ? &blocks[index] : NULL;
}

static unsigned char *bytes_at(struct block *block, unsigned long long address) {
    if (!block->bytes) {
        if (!(block->bytes = malloc(block->size))) abort();
        memset(block->bytes, block->fill, block->size);
    }
    return block->bytes + offset_of(address);
}

int cuMemAlloc_v2(unsigned long long *address, size_t bytes) {
    IN_CONTEXT();
    int error = allocate(mib_of(bytes));
    if (error) return error;
    if (!(blocks = reallocarray(blocks, block_count + 1, sizeof *blocks))) abort();
    blocks[block_count++] = (struct block){.size = bytes};
    *address = (unsigned long long)block_count << OFFSET_BITS;
    return SUCCESS;
}

int cuMemFree_v2(unsigned long long address) {
    IN_CONTEXT();
    struct block *block = block_at(address, 1);
    if (!block || offset_of(address)) return INVALID_VALUE;
    hold(held_mib - mib_of(block->size));
    free(block->bytes);
    *block = (struct block){0};
    return SUCCESS;
}

int cuMemsetD8_v2(unsigned long long address, unsigned char value, size_t count) {
    IN_CONTEXT();
    struct block *block = block_at(address, count);
    if (!block) return INVALID_VALUE;
    if (count == block->size && !block->bytes) block->fill = value;
    else memset(bytes_at(block, address), value, count);
    return SUCCESS;
}

int cuMemcpyHtoD_v2(unsigned long long address, const void *from, size_t count) {
    IN_CONTEXT();
    struct block *block = block_at(address, count);
    if (!block) return INVALID_VALUE;
    memcpy(bytes_at(block, address), from, count);
    /* With `fail mps-copy 1`, one bit of what an MPS client copies in is wrong. */
    if (is_mps_client && injected("mps-copy")) *bytes_at(block, address) ^= 0x40;
    return SUCCESS;
}

int cuMemcpyDtoH_v2(void *to, unsigned long long address, size_t count) {
    IN_CONTEXT();
    struct block *block = block_at(address, count);
    if (!block) return INVALID_VALUE;
    if (block->bytes) memcpy(to, bytes_at(block, address), count);
    else memset(to, block->fill, count);
    return SUCCESS;
}

/* It knows one kernel, that of tests/gpu-hardware/cuda.py, which waits and then adds 1 to a counter. */
static char module, kernel;

int cuModuleLoadData(void **loaded, const char *text) {
    IN_CONTEXT();
    *loaded = &module;
    return strstr(text, ".entry bump(") ? injected(__func__) : INVALID_PTX;
}

int cuModuleGetFunction(void **function, void *loaded, const char *name) {
    *function = &kernel;
    return loaded != &module ? INVALID_HANDLE : strcmp(name, "bump") == 0 ? SUCCESS : NOT_FOUND;
}

/* A launch succeeds even if its kernel faults. The next call tells. */
int cuLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                   unsigned block_z, unsigned shared_bytes, void *stream, unsigned long long **arguments, void **extra) {
    IN_CONTEXT();
    if (function != &kernel || stream) return INVALID_HANDLE;
    if (grid_x * grid_y * grid_z * block_x * block_y * block_z != 1 || shared_bytes || extra) return INVALID_VALUE;
    struct block *block = block_at(*arguments[0], sizeof(unsigned));
    if (block) {
        ++*(unsigned *)bytes_at(block, *arguments[0]);
        pending_nanoseconds += *arguments[1];
    } else {
        char name[32];
        snprintf(name, sizeof name, "xid.%d", getpid());
        set_live(name, 0, "xid %s 31 %u\n", own.gpu->uuid, own.instance);
        fault = ILLEGAL_ADDRESS;
    }
    return SUCCESS;
}

/* The state of a checkpoint is kept in the caller, so one process must make all four calls. */
static struct process target;
static enum state { RUNNING, LOCKED, CHECKPOINTED } target_state;

static int move_target(int pid, enum state from, enum state to) {
    if (target_state != from || target.pid != pid) return ILLEGAL_STATE;
    target_state = to;
    return SUCCESS;
}

int cuCheckpointProcessLock(int pid) {
    if (!device_count) return NOT_INITIALIZED;
    if (target_state != RUNNING) return ILLEGAL_STATE;
    read_node();
    for (const struct process *process = node.processes; process < node.processes + node.process_count; process++) {
        if (process->pid != pid) continue;
        target = *process;
        return move_target(pid, RUNNING, LOCKED);
    }
    return INVALID_VALUE;
}

/* That an MPS client is refused is an assumption. */
int cuCheckpointProcessCheckpoint(int pid) {
    struct process emptied = target;
    emptied.mib = 0;
    int error = injected(__func__);
    if (!error) error = strcmp(target.list, "mps") == 0 ? NOT_SUPPORTED : move_target(pid, LOCKED, CHECKPOINTED);
    if (!error) list_process(&emptied);
    return error;
}

int cuCheckpointProcessRestore(int pid) {
    int error = move_target(pid, CHECKPOINTED, LOCKED);
    if (!error) list_process(&target);
    return error;
}

int cuCheckpointProcessUnlock(int pid) { return move_target(pid, LOCKED, RUNNING); }
