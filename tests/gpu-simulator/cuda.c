/* A stand-in for libcuda.so.1 that "allocates" by telling the node so. It sees the cards whose real
 * device nodes it may open, and has the holes of the real one: MPS limits each process by itself, a
 * missing daemon means no limit, and so does a variable that names a card out of sight. */
#include "node.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>

enum { SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE = 100, INVALID_DEVICE };

#define CONTEXT_MIB 100

static struct device { struct gpu *gpu; unsigned instance; } devices[MOST], own;
static int device_count, is_mps_client;
static unsigned long long held_mib, mps_limit_mib = ~0ULL;
static unsigned char fill;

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

static int allocate(unsigned long long mib) {
    char name[32];
    int lock = lock_node();
    const struct gpu *gpu = own.gpu;
    unsigned long long size = own.instance == NO_INSTANCE ? gpu->mib - RESERVED_MIB
                                                          : profile_of(gpu, gpu->instances[own.instance].profile_id)->mib;
    int fits = held_mib + mib <= mps_limit_mib && used_mib(gpu, own.instance) + mib <= size;
    for (const struct limit *limit = node.limits; limit < node.limits + node.limit_count; limit++) {
        if (limit->gpu == gpu && is_in_cgroup(getpid(), limit->cgroup)) {
            fits &= (cgroup_mib(gpu, limit->cgroup) + mib) * MIB <= limit->bytes;
        }
    }
    if (fits) {
        held_mib += mib;
        snprintf(name, sizeof name, "process.%d", getpid());
        set_live(name, "process %s %d %llu %s %u\n", gpu->uuid, getpid(), held_mib, is_mps_client ? "mps" : "compute", own.instance);
    }
    close(lock);
    return fits ? SUCCESS : OUT_OF_MEMORY;
}

__attribute__((destructor)) static void leave(void) {
    char name[32];
    snprintf(name, sizeof name, "process.%d", getpid());
    if (held_mib) set_live(name, NULL);
}

int cuInit(unsigned flags) {
    read_node();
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

int cuDevicePrimaryCtxRetain(void **context, int device) {
    own = devices[device];
    *context = &own;
    return allocate(CONTEXT_MIB);
}

int cuCtxSetCurrent(void *context) { return context == &own ? SUCCESS : INVALID_VALUE; }

int cuCtxSynchronize(void) { return SUCCESS; }

int cuMemAlloc_v2(unsigned long long *address, size_t bytes) {
    *address = held_mib * MIB;
    return allocate((bytes + MIB - 1) / MIB);
}

int cuMemsetD8_v2(unsigned long long address, unsigned char value, size_t count) {
    fill = value;
    return address + count <= held_mib * MIB ? SUCCESS : INVALID_VALUE;
}

int cuMemcpyDtoH_v2(void *to, unsigned long long address, size_t count) {
    memset(to, fill, count);
    return address + count <= held_mib * MIB ? SUCCESS : INVALID_VALUE;
}
