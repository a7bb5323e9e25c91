#include "node.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/file.h>
#include <sys/stat.h>

#define IDLE_MIB 4
#define IDLE_SLICE_MIB 36 /* for each compute slice */

struct node node;

static const char *path_of(const char *directory, const char *name) {
    static char home[4096], path[4608];
    Dl_info self;
    if (!home[0]) {
        if (!dladdr(home, &self) || !realpath(strstr(self.dli_fname, ".so") ? self.dli_fname : "/proc/self/exe", home)) {
            abort();
        }
        dirname(home);
    }
    snprintf(path, sizeof path, "%s/%s%s", home, directory, name);
    return path;
}

static struct gpu *find(const char *uuid) {
    for (unsigned i = 0; i < node.gpu_count; i++) {
        if (strcmp(node.gpus[i].uuid, uuid) == 0) return &node.gpus[i];
    }
    fprintf(stderr, "simulator: there is no GPU %s\n", uuid);
    abort();
}

int is_alive(int pid) {
    char path[64], target[8];
    /* A zombie has no program, and holds no memory. Another user's link exists, but cannot be read. */
    snprintf(path, sizeof path, "/proc/%d/exe", pid);
    return readlink(path, target, sizeof target) >= 0 || errno == EACCES;
}

/* In clock ticks since boot, or 0 if it cannot be read. */
static unsigned long long start_of(int pid) {
    char path[64], text[1024] = "";
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    /* The start is the twentieth field after the name. */
    char *field = fread(text, 1, sizeof text - 1, file) ? strrchr(text, ')') : NULL;
    fclose(file);
    for (int i = 0; field && i < 20; i++) field = strchr(field + 1, ' ');
    return field ? strtoull(field, NULL, 10) : 0;
}

static void read_fact(const char *line) {
    if (node.gpu_count == MOST_GPUS || node.process_count == MOST || node.fault_count == MOST ||
        node.event_count == MOST || node.limit_count == MOST) {
        abort();
    }
    struct gpu *gpu = &node.gpus[node.gpu_count];
    struct process *process = &node.processes[node.process_count];
    struct limit *limit = &node.limits[node.limit_count];
    struct instance instance = {.exists = 1};
    char uuid[96];
    unsigned long long number;
    unsigned id = NO_INSTANCE, current = 1, pending = 1;
    if (sscanf(line, " gpu %95s %u %x %llu %lx %95[^\n]", gpu->uuid, &gpu->minor, &gpu->bus, &gpu->mib,
               &gpu->near, gpu->name) == 6) {
        node.gpu_count++;
    } else if (sscanf(line, " process %95s %d %llu %15s %u", uuid, &process->pid, &process->mib,
                      process->list, &id) >= 4) {
        process->gpu = find(uuid);
        process->instance = id;
        node.process_count += is_alive(process->pid);
    } else if (sscanf(line, " instance %95s %u %u %u %u", uuid, &id, &instance.profile_id, &instance.start,
                      &instance.computes) == 5 && id < 15) {
        find(uuid)->instances[id] = instance;
    } else if (sscanf(line, " limit %95s %llu %255[^\n]", uuid, &limit->bytes, limit->cgroup) == 3) {
        limit->gpu = find(uuid);
        node.limit_count++;
    } else if (sscanf(line, " fail %95s %15s %u", node.faults[node.fault_count].function,
                      node.faults[node.fault_count].how, &node.faults[node.fault_count].every) >= 2) {
        node.fault_count++;
    } else if (sscanf(line, " leak %95s %llu", uuid, &number) == 2) {
        find(uuid)->leaked_mib = number;
    } else if (sscanf(line, " busy %95s %llu", uuid, &number) == 2) {
        find(uuid)->busy = number;
    } else if (sscanf(line, " compute-mode %95s %llu", uuid, &number) == 2) {
        find(uuid)->compute_mode = number;
    } else if (sscanf(line, " field %95s %u %llu", uuid, &id, &number) == 3) {
        find(uuid)->field = id;
        find(uuid)->field_value = number;
    } else if (sscanf(line, " xid %95s %llu %u", uuid, &number, &id) >= 2) {
        node.events[node.event_count++] = (struct event){find(uuid), XID, number, id};
    } else if (sscanf(line, " ecc %95s", uuid) == 1) {
        node.events[node.event_count++] = (struct event){find(uuid), DOUBLE_BIT_ECC, 0, NO_INSTANCE};
        find(uuid)->ecc_errors++;
    } else if (sscanf(line, " mig %95s %u %u", uuid, &current, &pending) >= 1) {
        find(uuid)->mig = current;
        find(uuid)->mig_pending = pending;
    } else if (sscanf(line, " fabric %95s %u %llu", uuid, &id, &number) == 3) {
        find(uuid)->fabric_state = id;
        find(uuid)->fabric_status = number;
    } else if (sscanf(line, " nvlink %95s %x", uuid, &id) == 2 && find(uuid)->link_count < 18) {
        find(uuid)->links[find(uuid)->link_count++] = id;
    } else if (sscanf(line, " numa %95s %u", uuid, &id) == 2) {
        find(uuid)->is_numa_node = 1;
        find(uuid)->numa_node = id;
    } else if (sscanf(line, " integrated %95s", uuid) == 1) {
        find(uuid)->is_integrated = 1;
    } else if (sscanf(line, " unmeasured %u", &id) == 1) {
        node.unmeasured_pid = id;
    } else if (sscanf(line, " surcharge %95s %llu", uuid, &number) == 2) {
        find(uuid)->surcharge_mib = number;
    } else if (sscanf(line, " subscriber %u", &id) == 1) {
        node.has_subscriber |= (int)id != getpid() && is_alive(id);
    } else if (sscanf(line, " lost %95s", uuid) == 1) {
        find(uuid)->lost = 1;
    } else if (sscanf(line, " driver %79s", node.driver) != 1 && line[strspn(line, " \n")] != '\0') {
        fprintf(stderr, "simulator: cannot read the line: %s", line);
        abort();
    }
}

static void read_facts(const char *path) {
    char line[512];
    FILE *file = fopen(path, "re");
    int pid;
    unsigned long long then, now;
    while (file && fgets(line, sizeof line, file)) {
        if (sscanf(line, " owner %d %llu", &pid, &then) != 2) {
            read_fact(line);
        } else if (then && (now = start_of(pid)) && now != then) {
            break;
        }
    }
    if (file) fclose(file);
}

void read_node(void) {
    memset(&node, 0, sizeof node);
    read_facts(path_of("", "node"));
    /* Shared, so that no file is missed while it is being replaced. */
    DIR *live = opendir(path_of("live/", ""));
    if (!live || flock(dirfd(live), LOCK_SH) != 0) abort();
    for (struct dirent *entry; (entry = readdir(live));) {
        if (entry->d_name[0] != '.') read_facts(path_of("live/", entry->d_name));
    }
    closedir(live);
}

int lock_node(void) {
    int lock = open(path_of("", "node.lock"), O_RDONLY | O_CLOEXEC);
    if (flock(lock, LOCK_EX) != 0) abort();
    read_node();
    return lock;
}

static int open_to_append(const char *name) {
    int file = open(path_of("live/", name), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
    if (file < 0) abort();
    fchmod(file, 0666);
    return file;
}

void set_live(const char *name, int owner, const char *format, ...) {
    int live = open(path_of("live/", ""), O_RDONLY | O_CLOEXEC);
    if (flock(live, LOCK_EX) != 0) abort();
    unlink(path_of("live/", name));
    if (format) {
        va_list arguments;
        va_start(arguments, format);
        int file = open_to_append(name);
        if (owner) dprintf(file, "owner %d %llu\n", owner, start_of(owner));
        vdprintf(file, format, arguments);
        close(file);
        va_end(arguments);
    }
    close(live);
}

void record(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int file = open_to_append(".log");
    vdprintf(file, format, arguments);
    close(file);
    va_end(arguments);
}

/* Counts calls across processes, as the length of a file. */
static int is_due(const char *function, unsigned every) {
    char name[128];
    snprintf(name, sizeof name, ".calls.%s", function);
    int file = open_to_append(name);
    off_t calls = write(file, ".", 1) == 1 ? lseek(file, 0, SEEK_CUR) : 0;
    close(file);
    return calls % every == 0;
}

int injected(const char *function) {
    for (unsigned i = 0; i < node.fault_count; i++) {
        if (strcmp(node.faults[i].function, function) != 0) continue;
        if (node.faults[i].every) {
            if (!is_due(function, node.faults[i].every)) return 0;
            record("injected %s\n", function);
        }
        if (strcmp(node.faults[i].how, "crash") == 0) abort();
        if (strcmp(node.faults[i].how, "hang") != 0) return atoi(node.faults[i].how);
        signal(SIGTERM, SIG_IGN);
        for (;;) pause();
    }
    return 0;
}

/* A process on two lists has allocated once. */
static int counts_on(const struct process *process, const struct gpu *gpu) {
    for (const struct process *earlier = node.processes; earlier < process; earlier++) {
        if (earlier->gpu == gpu && earlier->pid == process->pid) return 0;
    }
    return process->gpu == gpu;
}

unsigned long long used_mib(const struct gpu *gpu, unsigned instance) {
    unsigned long long mib = instance == NO_INSTANCE
                                 ? IDLE_MIB + gpu->leaked_mib
                                 : IDLE_SLICE_MIB * profile_of(gpu, gpu->instances[instance].profile_id)->compute;
    for (const struct process *process = node.processes; process < node.processes + node.process_count; process++) {
        if (counts_on(process, gpu) && (instance == NO_INSTANCE || process->instance == instance)) mib += process->mib;
    }
    return mib;
}

int is_in_cgroup(int pid, const char *cgroup) {
    char path[64], line[512], own[600] = "";
    const char *top = access("/sys/fs/cgroup/unified", F_OK) == 0 ? "/sys/fs/cgroup/unified" : "/sys/fs/cgroup";
    snprintf(path, sizeof path, "/proc/%d/cgroup", pid);
    FILE *file = fopen(path, "re");
    while (file && fgets(line, sizeof line, file)) {
        if (strncmp(line, "0::", 3) == 0) snprintf(own, sizeof own, "%s%s", top, line + 3);
    }
    if (file) fclose(file);
    size_t length = strlen(cgroup);
    return strncmp(own, cgroup, length) == 0 && (own[length] == '/' || own[length] == '\n');
}

unsigned long long cgroup_mib(const struct gpu *gpu, const char *cgroup) {
    unsigned long long mib = 0;
    for (const struct process *process = node.processes; process < node.processes + node.process_count; process++) {
        if (counts_on(process, gpu) && is_in_cgroup(process->pid, cgroup)) mib += process->mib;
    }
    return mib;
}

/* No profile holds as much as its name says, and an index is not an id. */
const struct profile *profiles_of(const struct gpu *gpu) {
    static const struct profile a100[] = {
        {0, 19, 1, 7, 1, 0x7f, 9984, "1g.10gb"},  {7, 20, 1, 1, 1, 0x7f, 9984, "1g.10gb+me"},
        {9, 15, 1, 4, 2, 0x55, 19968, "1g.20gb"}, {1, 14, 2, 3, 2, 0x15, 19968, "2g.20gb"},
        {2, 9, 3, 2, 4, 0x11, 40192, "3g.40gb"},  {3, 5, 4, 1, 4, 0x01, 40192, "4g.40gb"},
        {4, 0, 7, 1, 8, 0x01, 80384, "7g.80gb"},  {0},
    }, h100[] = {
        {0, 19, 1, 7, 1, 0x7f, 9984, "1g.10gb"},  {7, 20, 1, 1, 1, 0x7f, 9984, "1g.10gb+me"},
        {9, 15, 1, 4, 2, 0x55, 20096, "1g.20gb"}, {1, 14, 2, 3, 2, 0x15, 20096, "2g.20gb"},
        {2, 9, 3, 2, 4, 0x11, 40448, "3g.40gb"},  {3, 5, 4, 1, 4, 0x01, 40448, "4g.40gb"},
        {4, 0, 7, 1, 8, 0x01, 81152, "7g.80gb"},  {0},
    }, a30[] = {
        {0, 14, 1, 4, 1, 0x0f, 5952, "1g.6gb"},  {7, 21, 1, 1, 1, 0x0f, 5952, "1g.6gb+me"},
        {1, 5, 2, 2, 2, 0x05, 11968, "2g.12gb"}, {8, 6, 2, 1, 2, 0x05, 11968, "2g.12gb+me"},
        {3, 0, 4, 1, 4, 0x01, 24000, "4g.24gb"}, {0},
    };
    return strstr(gpu->name, "A100") ? a100 : strstr(gpu->name, "H100") ? h100 : strstr(gpu->name, "A30") ? a30 : NULL;
}

const struct profile *profile_of(const struct gpu *gpu, unsigned id) {
    for (const struct profile *profile = profiles_of(gpu); profile && profile->name; profile++) {
        if (profile->id == id) return profile;
    }
    return NULL;
}

/* As on a real card, a later instance with the same id gets the same UUID. */
void slice_uuid(char uuid[128], const struct gpu *gpu, unsigned instance) {
    snprintf(uuid, 128, "MIG-%s-%u", gpu->uuid + 4, instance);
}
