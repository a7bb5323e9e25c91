/* NVML's limit on a cgroup's GPU memory. The library for drivers before 615 is built without this file. */
#include "nvml.h"

struct limits {
    const char *cgroup;
    unsigned long long soft, hard, used;
};

int nvmlDeviceSetMemoryLimits_v1(struct handle *device, const struct limits *limits) {
    char name[256];
    ENTER(device);
    const struct gpu *gpu = device->gpu;
    int clears = limits->soft == 0 && limits->hard == ~0ULL;
    int error = !clears && strstr(limits->cgroup, "/job_") ? injected("job-limit") : 0;
    if (error) return error;
    if (gpu->mig) return NOT_SUPPORTED;
    if (geteuid() != 0) return NO_PERMISSION;
    if (access(limits->cgroup, F_OK) != 0) return OPERATING_SYSTEM;
    if (!clears && (limits->soft > limits->hard || limits->hard > gpu->mib * MIB)) return INVALID_ARGUMENT;
    snprintf(name, sizeof name, "limit.%s.%s", gpu->uuid, limits->cgroup);
    for (char *slash; (slash = strchr(name, '/'));) *slash = '-';
    set_live(name, 0, clears ? NULL : "limit %s %llu %s\n", gpu->uuid, limits->hard, limits->cgroup);
    return SUCCESS;
}

/* Like the misc backend, it denies all knowledge of limits until one is set. */
int nvmlDeviceGetMemoryLimits_v1(struct handle *device, struct limits *limits) {
    read_node();
    ENTER(device);
    for (const struct limit *limit = node.limits; limit < node.limits + node.limit_count; limit++) {
        if (limit->gpu != device->gpu || strcmp(limit->cgroup, limits->cgroup) != 0) continue;
        limits->soft = limits->hard = limit->bytes;
        limits->used = cgroup_mib(device->gpu, limit->cgroup) * MIB;
        return SUCCESS;
    }
    return node.limit_count ? NOT_FOUND : NOT_SUPPORTED;
}
