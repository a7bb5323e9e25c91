/* NVML's calls for MIG. */
#include "nvml.h"

enum { PROFILE_INDICES = 18, COMPUTE_INDICES = 9, WEAKER_FULL = 0, FULL = 7, FULL_FOR_NVLINK = 8 };

#define ENTER_MIG(handle) do { ENTER(handle); if (!(handle)->gpu->mig) return NOT_SUPPORTED; } while (0)

static struct instance *instance_of(const struct handle *handle) { return &handle->gpu->instances[handle->instance]; }

static int is_in_use(const struct gpu *gpu, unsigned id) {
    for (const struct process *process = node.processes; process < node.processes + node.process_count; process++) {
        if (process->gpu == gpu && (id == NO_INSTANCE || process->instance == id)) return 1;
    }
    return 0;
}

static int save(const struct handle *handle, struct instance instance) {
    char name[128];
    if (geteuid() != 0) return NO_PERMISSION;
    snprintf(name, sizeof name, "instance.%s.%u", handle->gpu->uuid, handle->instance);
    set_live(name, 0, instance.exists ? "instance %s %u %u %u %u\n" : NULL, handle->gpu->uuid, handle->instance,
             instance.profile_id, instance.start, instance.computes);
    *instance_of(handle) = instance;
    return SUCCESS;
}

int nvmlDeviceGetMigMode(struct handle *device, unsigned *current, unsigned *pending) {
    ENTER(device);
    *current = device->gpu->mig;
    *pending = device->gpu->mig_pending;
    return profiles_of(device->gpu) ? SUCCESS : NOT_SUPPORTED;
}

/* The call succeeds even when the activation does not. Before Hopper, that takes a reset. */
int nvmlDeviceSetMigMode(struct handle *device, unsigned mode, int *activation) {
    char name[128];
    ENTER(device);
    struct gpu *gpu = device->gpu;
    if (!profiles_of(gpu)) return NOT_SUPPORTED;
    if (geteuid() != 0) return NO_PERMISSION;
    int is_busy = is_in_use(gpu, NO_INSTANCE);
    for (unsigned id = 0; id < 15; id++) is_busy |= gpu->instances[id].exists;
    *activation = mode == gpu->mig ? SUCCESS : is_busy ? IN_USE : strstr(gpu->name, "H100") ? SUCCESS : RESET_REQUIRED;
    gpu->mig_pending = mode;
    if (*activation == SUCCESS) gpu->mig = mode;
    snprintf(name, sizeof name, "mig.%s", gpu->uuid);
    set_live(name, 0, "mig %s %u %u\n", gpu->uuid, gpu->mig, mode);
    record("set-mode %s %u\n", gpu->uuid, mode);
    return SUCCESS;
}

struct profile_info {
    unsigned version, id, peer_to_peer, slices, instances, multiprocessors, engines[5];
    unsigned long long mib;
    char name[96];
};
_Static_assert(sizeof(struct profile_info) == 152, "nvmlGpuInstanceProfileInfo_v2_t");

int nvmlDeviceGetGpuInstanceProfileInfoV(struct handle *device, unsigned index, struct profile_info *info) {
    ENTER_MIG(device);
    if (info->version != (2 << 24 | sizeof *info)) return VERSION_MISMATCH;
    for (const struct profile *profile = profiles_of(device->gpu); profile->name; profile++) {
        if (profile->index != index) continue;
        *info = (struct profile_info){info->version, profile->id, 0, profile->compute, profile->most,
                                      14 * profile->compute, {0}, profile->mib, ""};
        snprintf(info->name, sizeof info->name, "MIG %s", profile->name);
        return SUCCESS;
    }
    return index < PROFILE_INDICES ? NOT_SUPPORTED : INVALID_ARGUMENT;
}

struct placement { unsigned start, size; };

/* Lists those that are taken too. */
int nvmlDeviceGetGpuInstancePossiblePlacements_v2(struct handle *device, unsigned id, struct placement *places,
                                                  unsigned *count) {
    ENTER_MIG(device);
    if (geteuid() != 0) return NO_PERMISSION;
    const struct profile *profile = profile_of(device->gpu, id);
    if (!profile) return INVALID_ARGUMENT;
    *count = 0;
    for (unsigned start = 0; start < 8; start++) {
        if (!(profile->starts >> start & 1)) continue;
        if (places) places[*count] = (struct placement){start, profile->size};
        ++*count;
    }
    return SUCCESS;
}

int nvmlDeviceCreateGpuInstanceWithPlacement(struct handle *device, unsigned profile_id,
                                             const struct placement *place, struct handle **made) {
    read_node();
    ENTER_MIG(device);
    struct gpu *gpu = device->gpu;
    const struct profile *profile = profile_of(gpu, profile_id);
    if (!profile || place->start > 7 || !(profile->starts >> place->start & 1) || place->size != profile->size) {
        return INVALID_ARGUMENT;
    }
    unsigned alike = 0, free_id = 0;
    for (unsigned id = 14; id > 0; id--) {
        const struct instance *other = &gpu->instances[id];
        if (!other->exists) {
            free_id = id;
            continue;
        }
        unsigned end = other->start + profile_of(gpu, other->profile_id)->size;
        alike += other->profile_id == profile_id;
        if ((other->start < place->start + place->size && place->start < end) || alike >= profile->most) {
            return INSUFFICIENT_RESOURCES;
        }
    }
    *made = handle_of(gpu, free_id, 0);
    int error = save(*made, (struct instance){1, profile_id, place->start, 0});
    if (!error) record("create %s %s %u\n", gpu->uuid, profile->name, place->start);
    return error;
}

int nvmlDeviceGetGpuInstances(struct handle *device, unsigned profile_id, struct handle **found, unsigned *count) {
    ENTER_MIG(device);
    if (geteuid() != 0) return NO_PERMISSION;
    if (!profile_of(device->gpu, profile_id)) return INVALID_ARGUMENT;
    *count = 0;
    for (unsigned id = 0; id < 15; id++) {
        const struct instance *instance = &device->gpu->instances[id];
        if (instance->exists && instance->profile_id == profile_id) found[(*count)++] = handle_of(device->gpu, id, 0);
    }
    return SUCCESS;
}

struct instance_info {
    struct handle *device;
    unsigned id, profile_id;
    struct placement place;
};
_Static_assert(sizeof(struct instance_info) == 24, "nvmlGpuInstanceInfo_t");

int nvmlGpuInstanceGetInfo(struct handle *handle, struct instance_info *info) {
    ENTER(handle);
    const struct instance *instance = instance_of(handle);
    struct placement place = {instance->start, profile_of(handle->gpu, instance->profile_id)->size};
    *info = (struct instance_info){handle_of(handle->gpu, NO_INSTANCE, 0), handle->instance, instance->profile_id, place};
    return SUCCESS;
}

int nvmlGpuInstanceDestroy(struct handle *handle) {
    read_node();
    ENTER(handle);
    struct instance was = *instance_of(handle);
    int error = was.computes || node.has_subscriber ? IN_USE : save(handle, (struct instance){0});
    if (!error) record("destroy %s %s %u\n", handle->gpu->uuid, profile_of(handle->gpu, was.profile_id)->name, was.start);
    return error;
}

struct compute_profile_info { unsigned id, slices, instances, multiprocessors, engines[5]; };
struct compute_profile_info_v2 { unsigned version; struct compute_profile_info info; char name[96]; };

/* Two profiles span the instance, or three from driver 580, and the first has fewer multiprocessors. Only the second can be made here. */
int nvmlGpuInstanceGetComputeInstanceProfileInfo(struct handle *handle, unsigned index, unsigned engines,
                                                 struct compute_profile_info *info) {
    ENTER(handle);
    if (index >= COMPUTE_INDICES || engines != 0) return INVALID_ARGUMENT;
    if (index != WEAKER_FULL && index != FULL && (index != FULL_FOR_NVLINK || atoi(node.driver) < 580)) return NOT_SUPPORTED;
    unsigned slices = profile_of(handle->gpu, instance_of(handle)->profile_id)->compute;
    *info = (struct compute_profile_info){index, slices, 1, (index == WEAKER_FULL ? 8 : 14) * slices, {0}};
    return SUCCESS;
}

int nvmlGpuInstanceGetComputeInstanceProfileInfoV(struct handle *handle, unsigned index, unsigned engines,
                                                  struct compute_profile_info_v2 *info) {
    if (info->version != (2 << 24 | sizeof *info)) return VERSION_MISMATCH;
    return nvmlGpuInstanceGetComputeInstanceProfileInfo(handle, index, engines, &info->info);
}

int nvmlGpuInstanceCreateComputeInstance(struct handle *handle, unsigned profile_id, struct handle **made) {
    ENTER(handle);
    struct instance instance = *instance_of(handle);
    if (profile_id != FULL) return INVALID_ARGUMENT;
    if (instance.computes++) return INSUFFICIENT_RESOURCES;
    *made = handle;
    return save(handle, instance);
}

int nvmlGpuInstanceGetComputeInstances(struct handle *handle, unsigned profile_id, struct handle **found,
                                       unsigned *count) {
    ENTER(handle);
    *count = profile_id == FULL ? instance_of(handle)->computes : 0;
    for (unsigned compute = 0; compute < *count; compute++) found[compute] = handle_of(handle->gpu, handle->instance, compute);
    return SUCCESS;
}

int nvmlComputeInstanceDestroy(struct handle *handle) {
    read_node();
    ENTER(handle);
    struct instance instance = *instance_of(handle);
    if (!instance.computes--) return INVALID_ARGUMENT;
    return is_in_use(handle->gpu, handle->instance) ? IN_USE : save(handle, instance);
}

int nvmlDeviceGetMaxMigDeviceCount(struct handle *device, unsigned *count) {
    ENTER(device);
    *count = profiles_of(device->gpu) ? profiles_of(device->gpu)->most : 0;
    return SUCCESS;
}

/* A GPU instance without a compute instance has no MIG device. */
int nvmlDeviceGetMigDeviceHandleByIndex(struct handle *device, unsigned index, struct handle **found) {
    ENTER_MIG(device);
    for (unsigned id = 0; id < 15; id++) {
        if (index < device->gpu->instances[id].computes) {
            *found = handle_of(device->gpu, id, index);
            return SUCCESS;
        }
        index -= device->gpu->instances[id].computes;
    }
    return NOT_FOUND;
}

int nvmlDeviceGetGpuInstanceId(struct handle *device, unsigned *id) {
    ENTER(device);
    *id = device->instance;
    return device->instance == NO_INSTANCE ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetComputeInstanceId(struct handle *device, unsigned *id) {
    ENTER(device);
    *id = device->compute;
    return device->instance == NO_INSTANCE ? NOT_SUPPORTED : SUCCESS;
}
