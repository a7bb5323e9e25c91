/* Times one short job in each of several ways, in turns, and prints each way's median in milliseconds.
 *
 *   stopwatch ROUNDS WAY...
 *
 * A WAY is `floor:CGROUP`, `api:SOCKET`, or a command whose words are parted by spaces. The API's job,
 * and a command after `user:`, run as an ordinary user.
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { USER = 1001, MOST_ROUNDS = 1000, MOST_WAYS = 16, WARM_UP = 3, SETTLE_MICROSECONDS = 500000 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

static void await_success(pid_t child, const char *name) {
    int status;
    if (child < 0 || waitpid(child, &status, 0) < 0 || status != 0) errx(1, "%s failed", name);
}

static void put(int directory, const char *name, const char *text) {
    int file = openat(directory, name, O_WRONLY);
    if (file < 0 || write(file, text, strlen(text)) < 0 || close(file) < 0) err(1, "%s", name);
}

/* The least that a fenced job can cost: a cgroup, three limits, one process. */
static double kernel_floor(const char *path) {
    double began = now();
    int cgroup = mkdir(path, 0755) < 0 ? -1 : open(path, O_RDONLY | O_CLOEXEC);
    if (cgroup < 0) err(1, "%s", path);
    put(cgroup, "memory.max", "64M");
    put(cgroup, "pids.max", "4096");
    put(cgroup, "cpuset.cpus", "1");
    struct clone_args args = {.flags = CLONE_INTO_CGROUP, .exit_signal = SIGCHLD, .cgroup = cgroup};
    pid_t child = syscall(SYS_clone3, &args, sizeof args);
    if (child == 0) _exit(execl("/bin/true", "true", NULL));
    await_success(child, "/bin/true");
    if (close(cgroup) < 0 || rmdir(path) < 0) err(1, "%s", path);
    return now() - began;
}

static int request(const char *path, const char *start, const char *body) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    int stream = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connect(stream, (struct sockaddr *)&address, sizeof address) < 0) err(1, "%s", path);
    dprintf(stream, "%s HTTP/1.1\r\nhost: jobfence\r\ncontent-length: %zu\r\n\r\n%s", start, strlen(body), body);
    return stream;
}

static void await_text(int stream, const char *wanted) {
    static char heard[1 << 16];
    size_t length = 0;
    do {
        ssize_t more = read(stream, heard + length, sizeof heard - 1 - length);
        if (more <= 0) errx(1, "no %s in: %s", wanted, heard);
        heard[length += more] = 0;
    } while (!strstr(heard, wanted));
}

/* From the request to the final event, on a stream that is already open. */
static double through_api(const char *path) {
    int events = request(path, "GET /v1/events", "");
    await_text(events, "200 OK");
    double began = now();
    int answer = request(path, "POST /v1/jobs",
                         "{\"command\": [\"/bin/true\"], \"mem\": \"64M\", \"output\": \"/dev/null\", \"user\": \"1001\"}");
    await_text(events, "\"COMPLETED\"");
    double took = now() - began;
    close(answer);
    close(events);
    return took;
}

static double command(const char *line) {
    int as_user = strncmp(line, "user:", 5) == 0;
    char *copy = strdup(line + 5 * as_user), *words[64] = {0};
    for (int i = 0; i < 63 && (words[i] = strtok(i ? NULL : copy, " ")); i++) {}
    double began = now();
    pid_t child = vfork();
    if (child == 0) {
        /* Raw calls, since the memory is the parent's. */
        if (as_user && (syscall(SYS_setgid, USER) < 0 || syscall(SYS_setuid, USER) < 0)) _exit(1);
        _exit(execvp(words[0], words));
    }
    await_success(child, line);
    free(copy);
    return now() - began;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    static double times[MOST_WAYS][WARM_UP + MOST_ROUNDS];
    int rounds = argc > 2 ? atoi(argv[1]) : 0, ways = argc - 2;
    if (rounds < 1 || rounds > MOST_ROUNDS || ways > MOST_WAYS) errx(2, "usage: stopwatch ROUNDS WAY...");
    for (int round = 0; round < WARM_UP + rounds; round++) {
        for (int i = 0; i < ways; i++) {
            const char *way = argv[i + 2];
            /* What one way leaves for afterwards must not be charged to the next. */
            usleep(SETTLE_MICROSECONDS);
            times[i][round] = strncmp(way, "floor:", 6) == 0 ? kernel_floor(way + 6)
                              : strncmp(way, "api:", 4) == 0 ? through_api(way + 4)
                                                             : command(way);
        }
    }
    for (int i = 0; i < ways; i++) {
        qsort(times[i] + WARM_UP, rounds, sizeof(double), ascending);
        printf("%.1f\n", times[i][WARM_UP + rounds / 2]);
    }
}
