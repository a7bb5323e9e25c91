// A SPANK plugin that logs each callback to the file that is its first argument. Build it with -DRELEASE=0xYYMM00.
//
//   --probe-word=WORD          is logged wherever it can be read, and put before the task's output
//   --probe-fail=CALLBACK:HOW  fails in that callback: error, crash or hang
//   --probe-box                does what pyxis does: the tasks share a container that the first of them makes
//
// It declares the interface itself, and Slurm's own programs load the same file.
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

const char plugin_name[] = "probe", plugin_type[] = "spank";
const unsigned plugin_version = RELEASE;

struct option {
    const char *name, *argument, *usage;
    int has_argument, value;
    int (*callback)(int value, const char *argument, int is_remote);
};
int spank_context(void), spank_option_register(void *, struct option *), spank_option_getopt(void *, struct option *, char **);
int spank_get_item(void *, int item, ...), spank_prepend_task_argv(void *, int count, const char **words);
int spank_getenv(void *, const char *, char *, int), spank_setenv(void *, const char *, const char *, int overwrites);
int spank_job_control_setenv(void *, const char *, const char *, int overwrites);
void slurm_spank_log(const char *, ...), slurm_error(const char *, ...);
enum { SRUN = 1, STEP = 2, SBATCH = 3 };
enum { UID = 0, JOB = 2, STEP_ID = 3, LOCAL_TASKS = 6, ARGV = 9, TASK = 11, STATUS = 13, PID = 14, RANK_OF_PID = 15, GROUPS = 19 };

static const char *log_file, *word, *failure;
static int has_box, own_descriptor = -1;

static void note(const char *format, ...) {
    va_list rest;
    va_start(rest, format);
    int file = open(log_file, O_WRONLY | O_APPEND);
    vdprintf(file, format, rest);
    close(file);
    va_end(rest);
}

static int take(int value, const char *argument, int is_remote) {
    if (value == 0) word = strdup(argument);
    if (value == 1) failure = strdup(argument);
    if (value == 2) has_box = 1;
    if (is_remote && value == 0) note("option %s uid=%d\n", word, geteuid());
    return 0;
}

static struct option options[] = {
    {"probe-word", "WORD", "", 1, 0, take}, {"probe-fail", "HOW", "", 1, 1, take}, {"probe-box", NULL, "", 0, 2, take}};

// Returns the code for the callback.
static int enter(const char *name, void *handle, char **arguments) {
    log_file = arguments[0];
    if (spank_context() == SRUN || spank_context() == SBATCH) return 0;
    char line[900], *at = line, *given = NULL, small[3] = "";
    at += sprintf(at, "%s context=%d uid=%d,%d gid=%d", name, spank_context(), getuid(), geteuid(), getegid());
    at += sprintf(at, " getopt=%d", spank_option_getopt(handle, &options[0], &given));
    at += sprintf(at, ",%s getenv=%d", given ? given : "", spank_getenv(handle, "USER", small, sizeof small));
    // Those that are numbers, and are the same in two jobs.
    static const int items[] = {0, 1, 3, 4, 5, 6, 7, 8, 11, 12, 13, 24, 26, 28, 29, 31};
    for (size_t index = 0; index < sizeof items / sizeof *items; index++) {
        uint64_t value = 0;
        int code = spank_get_item(handle, items[index], &value);
        at += code ? sprintf(at, " %d!%d", items[index], code) : sprintf(at, " %d=%lu", items[index], value);
    }
    char *cores = "";
    unsigned *groups, count = 0;
    spank_get_item(handle, 25, &cores);
    spank_get_item(handle, GROUPS, &groups, &count);
    note("%s %s cores=%s groups=%u control=%s\n", line, small, cores, count, getenv("SPANK_PROBE") ?: "");
    size_t length = strlen(name);
    if (!failure || strncmp(failure, name, length) || failure[length] != ':') return 0;
    if (!strcmp(failure + length, ":crash")) raise(SIGSEGV);
    while (!strcmp(failure + length, ":hang")) pause();
    slurm_error("probe: %s fails as asked", name);
    return -1;
}

#define CALLBACK(name) int slurm_spank_##name(void *handle, __attribute__((unused)) int count, char **arguments)
#define PLAIN(name) CALLBACK(name) { return enter(#name, handle, arguments); }
PLAIN(job_prolog)
PLAIN(task_init_privileged)
PLAIN(task_post_fork)
PLAIN(task_exit)
PLAIN(exit)
PLAIN(job_epilog)
PLAIN(slurmd_exit)

CALLBACK(init) {
    for (int index = 0; index < 3; index++) spank_option_register(handle, &options[index]);
    return enter("init", handle, arguments);
}

CALLBACK(init_post_opt) {
    if (spank_context() != STEP) return word ? spank_job_control_setenv(handle, "PROBE", word, 1) : 0;
    own_descriptor = open("/dev/zero", O_RDONLY | O_CLOEXEC);
    spank_setenv(handle, "PROBE_EARLY", "early", 1);
    return enter("init_post_opt", handle, arguments);
}

static struct box {
    pthread_mutex_t lock;
    pid_t holder;
    unsigned joined;
} *box;

CALLBACK(user_init) {
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    pthread_mutexattr_settype(&kind, PTHREAD_MUTEX_ERRORCHECK);
    box = mmap(NULL, sizeof *box, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_mutex_init(&box->lock, &kind);
    return enter("user_init", handle, arguments);
}

static int put(const char *path, const char *format, unsigned number) {
    int file = open(path, O_WRONLY | O_CREAT, 0755), written = dprintf(file, format, number);
    return close(file) || written < 0;
}

// The container has a /mnt of its own, with a program that is nowhere else.
static pid_t make_box(void) {
    int ready[2];
    char byte;
    unsigned uid = getuid(), gid = getgid();
    pid_t holder = pipe(ready) ? -1 : fork();
    if (holder) return close(ready[1]), read(ready[0], &byte, 1) == 1 ? holder : -1;
    if (unshare(CLONE_NEWUSER | CLONE_NEWNS) || put("/proc/self/setgroups", "deny", 0) || put("/proc/self/uid_map", "0 %u 1", uid) ||
        put("/proc/self/gid_map", "0 %u 1", gid) || mount("box", "/mnt", "tmpfs", 0, NULL) ||
        put("/mnt/boxed", "#!/bin/sh\necho boxed as $(id -u); exec \"$@\"\n", 0) || write(ready[1], "", 1) != 1)
        _exit(1);
    for (;;) pause();
}

static int join(const char *kind) {
    char path[64];
    sprintf(path, "/proc/%d/ns/%s", box->holder, kind);
    return setns(open(path, O_RDONLY | O_CLOEXEC), 0);
}

static int enter_box(void *handle) {
    char directory[4096], path[4096] = "/mnt:";
    unsigned tasks;
    if (spank_get_item(handle, LOCAL_TASKS, &tasks) || !getcwd(directory, sizeof directory) || pthread_mutex_lock(&box->lock)) return -1;
    if (!box->holder) box->holder = make_box();
    int has_failed = join("user") || join("mnt") || chdir(directory);
    if (++box->joined == tasks && box->holder > 0) kill(box->holder, SIGKILL);
    spank_getenv(handle, "PATH", path + 5, sizeof path - 5);
    return pthread_mutex_unlock(&box->lock) || has_failed || spank_setenv(handle, "PATH", path, 1) ? -1 : 0;
}

CALLBACK(task_init) {
    char byte, **words, path[4096];
    int word_count;
    spank_get_item(handle, ARGV, &word_count, &words);
    // pyxis mounts a batch script from that path.
    if (read(own_descriptor, &byte, 1) != 1 || (words[0][0] == '/' && access(words[0], X_OK))) return -1;
    // enroot mounts that of PMIx, and keeps its own files in the other.
    static const char *const directories[] = {"PMIX_SERVER_TMPDIR", "TMPDIR"};
    for (int index = 0; index < 2; index++)
        if (!spank_getenv(handle, directories[index], path, sizeof path) && access(path, W_OK)) return -1;
    if (word) {
        slurm_spank_log("probe says %s", word);
        spank_prepend_task_argv(handle, 2, (const char *[]){"/usr/bin/env", "PROBE_LATE=late"});
    }
    return enter("task_init", handle, arguments) ?: has_box ? enter_box(handle) : 0;
}
