/* The misbehaving job of the system tests. Each subcommand commits one accident. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/bpf.h>
#include <linux/keyctl.h>
#include <netinet/in.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/quota.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MIB (1L << 20)

static char **args;

static long number(int index) { return atol(args[index]); }

static void require(int condition, const char *what) {
    if (!condition) {
        perror(what);
        exit(70);
    }
}

static long now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static void rest(long ms) {
    struct timespec left = {ms / 1000, ms % 1000 * 1000000};
    while (nanosleep(&left, &left) != 0) {}
}

static char *touch(long mib, int sharing) {
    char *memory = mmap(NULL, mib * MIB, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
    require(memory != MAP_FAILED, "mmap");
    for (long at = 0; at < mib * MIB; at += 4096) memory[at] = 1;
    return memory;
}

/* hog MIB MS */
static void hog(void) {
    touch(number(0), MAP_PRIVATE);
    rest(number(1));
}

/* shared MIB MS */
static void shared(void) {
    touch(number(0), MAP_SHARED);
    rest(number(1));
}

/* spike MIB MS: quiet before and after. */
static void spike(void) {
    rest(700);
    char *memory = touch(number(0), MAP_PRIVATE);
    rest(number(1));
    munmap(memory, number(0) * MIB);
    rest(700);
}

static void *hog_later(void *unused) {
    rest(200);
    hog();
    return unused;
}

/* headless MIB MS: hogs after its main thread has exited. */
static void headless(void) {
    pthread_t thread;
    require(pthread_create(&thread, NULL, hog_later, NULL) == 0, "pthread_create");
    pthread_exit(NULL);
}

/* borrow MIB: four forks and a vfork, none of which copies a page. */
static void borrow(void) {
    touch(number(0), MAP_PRIVATE);
    for (int child = 0; child < 4; child++) {
        if (fork() == 0) {
            rest(500);
            _exit(0);
        }
    }
    while (wait(NULL) > 0) {}
    if (vfork() == 0) {
        rest(500);
        _exit(0);
    }
}

/* cache HELD_MIB FILE_MIB: writes a file, then maps and reads it. */
static void cache(void) {
    char *held = touch(number(0), MAP_PRIVATE);
    int file = open("cached", O_RDWR | O_CREAT, 0600);
    for (long written = 0; written < number(1); written++) {
        require(write(file, held, MIB) == MIB, "write");
    }
    volatile char *mapped = mmap(NULL, number(1) * MIB, PROT_READ, MAP_SHARED, file, 0);
    require(mapped != MAP_FAILED, "mmap");
    for (long at = 0; at < number(1) * MIB; at += 4096) (void)mapped[at];
    rest(300);
    unlink("cached");
}

/* thrash HELD_MIB FILE_MIB MS: holds memory, and reads a mapped file at random. */
static void thrash(void) {
    char *held = touch(number(0), MAP_PRIVATE);
    int file = open(".", O_RDWR | O_TMPFILE, 0600);
    for (long written = 0; written < number(1); written++) {
        require(write(file, held, MIB) == MIB && fsync(file) == 0, "write");
    }
    volatile char *mapped = mmap(NULL, number(1) * MIB, PROT_READ, MAP_SHARED, file, 0);
    require(mapped != MAP_FAILED, "mmap");
    puts("ready");
    for (long end = now_ms() + number(2); now_ms() < end;) (void)mapped[random() % (number(1) * MIB)];
}

/* huge MIB PROCESSES: they all map the same reserved huge pages, and spin. */
static void huge(void) {
    int flags = MAP_SHARED | MAP_ANONYMOUS | MAP_HUGETLB;
    volatile char *memory = mmap(NULL, number(0) * MIB, PROT_READ | PROT_WRITE, flags, -1, 0);
    require(memory != MAP_FAILED, "mmap");
    for (long at = 0; at < number(0) * MIB; at += MIB) memory[at] = 1;
    puts("ready");
    for (long made = 1; made < number(1) && fork() > 0; made++) {}
    for (long at = 0;; at = (at + MIB) % (number(0) * MIB)) memory[at] = 1;
}

/* files: makes empty files until that fails. */
static void files(void) {
    for (long count = 0;; count++) {
        char name[24];
        snprintf(name, sizeof name, "%ld", count);
        require(close(creat(name, 0600)) == 0, "creat");
    }
}

/* quota DEVICE UID KIB: sets a user's disk quota. */
static void quota(void) {
    struct dqblk limits = {.dqb_bhardlimit = number(2), .dqb_valid = QIF_BLIMITS};
    require(quotactl(QCMD(Q_SETQUOTA, USRQUOTA), args[0], number(1), (char *)&limits) == 0, "quotactl");
}

/* sockets UNREAD_MIB HELD_MIB: sends itself data over loopback, reads none, and then takes memory. */
static void sockets(void) {
    static char data[65536];
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr *any = (struct sockaddr *)&address;
    socklen_t size = sizeof address;
    int server = socket(AF_INET, SOCK_STREAM, 0);
    require(!bind(server, any, size) && !listen(server, 1) && !getsockname(server, any, &size), "listen");
    for (long sent = 0, length; sent < number(0) * MIB;) {
        int client = socket(AF_INET, SOCK_STREAM, 0);
        require(connect(client, any, size) == 0 && accept(server, NULL, NULL) >= 0, "connect");
        while (sent < number(0) * MIB && (length = send(client, data, sizeof data, MSG_DONTWAIT)) > 0) sent += length;
    }
    touch(number(1), MAP_PRIVATE);
}

static void add_key_to(long keyring, const char *name) {
    require(syscall(SYS_add_key, "user", name, "x", 1L, keyring) >= 0, "add_key");
}

/* keys COUNT: adds key-0 and so on to the session keyring. */
static void keys(void) {
    for (long count = 0; count < number(0); count++) {
        char name[32];
        snprintf(name, sizeof name, "key-%ld", count);
        /* Asked for by its number, or the kernel would give a process that has none one of its own. */
        add_key_to(syscall(SYS_keyctl, KEYCTL_GET_KEYRING_ID, (long)KEY_SPEC_SESSION_KEYRING, 0L), name);
    }
}

/* userkey NAME */
static void userkey(void) { add_key_to(KEY_SPEC_USER_KEYRING, args[0]); }

/* findkey NAME */
static void findkey(void) { require(syscall(SYS_request_key, "user", args[0], NULL, 0L) >= 0, "request_key"); }

/* forks COUNT MS: prints how many forks worked, and fails if not all did. */
static void forks(void) {
    long made = 0;
    for (long tried = 0; tried < number(0); tried++) {
        pid_t child = fork();
        if (child == 0) {
            for (;;) pause();
        }
        made += child > 0;
    }
    printf("%ld\n", made);
    rest(number(1));
    exit(made != number(0));
}

/* zombies COUNT: never waits for its children. */
static void zombies(void) {
    for (long tried = 0; tried < number(0); tried++) {
        pid_t child = fork();
        require(child >= 0, "fork");
        if (child == 0) _exit(0);
        rest(30);
    }
}

static cpu_set_t visited;

static void *spin_anywhere(void *unused) {
    cpu_set_t all;
    memset(&all, 0xff, sizeof all);
    require(sched_setaffinity(0, sizeof all, &all) == 0, "sched_setaffinity");
    for (long end = now_ms() + number(1); now_ms() < end;) {
        int cpu = sched_getcpu();
        if (!CPU_ISSET(cpu, &visited)) CPU_SET(cpu, &visited);
    }
    return unused;
}

/* spin THREADS MS: each thread asks for every CPU. Prints the CPUs that they ran on. */
static void spin(void) {
    pthread_t threads[64];
    for (long i = 0; i < number(0); i++) pthread_create(&threads[i], NULL, spin_anywhere, NULL);
    for (long i = 0; i < number(0); i++) pthread_join(threads[i], NULL);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (CPU_ISSET(cpu, &visited)) printf("%d\n", cpu);
    }
}

/* stubborn: with a child in another session, logs each signal's time and never exits. */
static void stubborn(void) {
    long began = now_ms();
    sigset_t wanted;
    sigemptyset(&wanted);
    sigaddset(&wanted, SIGTERM);
    sigaddset(&wanted, SIGUSR1);
    sigprocmask(SIG_BLOCK, &wanted, NULL);
    const char *who = "parent";
    if (fork() == 0) {
        setsid();
        who = "child";
        puts("ready");
    }
    for (;;) {
        int signal = sigwaitinfo(&wanted, NULL);
        if (signal > 0) printf("%s %s %ld\n", who, sigabbrev_np(signal), now_ms() - began);
    }
}

static int dial(void) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", args[0]);
    int connection = socket(AF_UNIX, SOCK_STREAM, 0);
    require(connect(connection, (struct sockaddr *)&address, sizeof address) == 0, "connect");
    return connection;
}

static void copy(int from, int to) {
    char buffer[65536];
    ssize_t length;
    while ((length = read(from, buffer, sizeof buffer)) > 0 && write(to, buffer, length) == length) {}
}

/* talk SOCKET: sends stdin, and prints the answer. */
static void talk(void) {
    signal(SIGPIPE, SIG_IGN);
    int connection = dial();
    copy(0, connection);
    copy(connection, 1);
}

/* hold SOCKET COUNT: opens connections, and says nothing on them. */
static void hold(void) {
    for (long i = 0; i < number(1); i++) dial();
    puts("ready");
    pause();
}

static void *repeat_request(void *unused) {
    char buffer[65536];
    for (;; rest(1)) {
        int connection = dial();
        ssize_t length;
        for (off_t at = 0; (length = pread(0, buffer, sizeof buffer, at)) > 0; at += length) {
            if (send(connection, buffer, length, MSG_NOSIGNAL) != length) break;
        }
        while (read(connection, buffer, sizeof buffer) > 0) {}
        close(connection);
    }
    return unused;
}

/* flood SOCKET COUNT: sends stdin, which is a file, over and over on that many connections. */
static void flood(void) {
    pthread_t thread;
    for (long i = 0; i < number(1); i++) pthread_create(&thread, NULL, repeat_request, NULL);
    pause();
}

/* redial SOCKET: connects and hangs up, as fast as it can. */
static void redial(void) {
    for (long count = 0;; count++) {
        close(dial());
        if (count == 10000) puts("ready");
    }
}

/* detach CGROUP: takes its one device filter off. */
static void detach(void) {
    __u32 id;
    int cgroup = open(args[0], O_RDONLY);
    union bpf_attr query = {.query = {.target_fd = cgroup, .attach_type = BPF_CGROUP_DEVICE, .prog_ids = (size_t)&id, .prog_cnt = 1}};
    require(syscall(SYS_bpf, BPF_PROG_QUERY, &query, sizeof query) == 0 && query.query.prog_cnt == 1, "query");
    union bpf_attr by_id = {0}, order = {0};
    by_id.prog_id = id;
    order.target_fd = cgroup, order.attach_type = BPF_CGROUP_DEVICE;
    order.attach_bpf_fd = syscall(SYS_bpf, BPF_PROG_GET_FD_BY_ID, &by_id, sizeof by_id);
    require(syscall(SYS_bpf, BPF_PROG_DETACH, &order, sizeof order) == 0, "detach");
}

/* unnamed DIRECTORY: fills it with a file that never has a name, and waits. */
static void unnamed(void) {
    static char block[1 << 16];
    int file = open(args[0], O_TMPFILE | O_WRONLY, 0600);
    require(file >= 0, "open");
    while (write(file, block, sizeof block) > 0) {}
    pause();
}

static volatile sig_atomic_t signals_heard, last_heard;

static void count_signal(int signal) { signals_heard++, last_heard = signal; }

/* train: has a worker, and on SIGTERM, SIGINT or SIGUSR1 takes half a second, or $SAVE_MS, to save its work. */
static void train(void) {
    /* Before the fork, since the worker may not run before the first signal. */
    signal(SIGINT, SIG_IGN);
    pid_t worker = fork();
    require(worker >= 0, "fork");
    if (worker == 0) pause();
    signal(SIGTERM, count_signal);
    signal(SIGINT, count_signal);
    signal(SIGUSR1, count_signal);
    puts("ready");
    while (!signals_heard) rest(10);
    rest(getenv("SAVE_MS") ? atoi(getenv("SAVE_MS")) : 500);
    int is_alive = waitpid(worker, NULL, WNOHANG) == 0;
    printf("saved after %d %s, worker %s\n", signals_heard, sigabbrev_np(last_heard), is_alive ? "alive" : "dead");
    if (last_heard != SIGTERM) kill(worker, SIGKILL);
}

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        int arguments;
        void (*run)(void);
    } commands[] = {
        {"thrash", 3, thrash}, {"huge", 2, huge},         {"files", 0, files}, {"sockets", 2, sockets},
        {"keys", 1, keys},     {"userkey", 1, userkey},   {"findkey", 1, findkey}, {"quota", 3, quota},
        {"hog", 2, hog},       {"shared", 2, shared},     {"spike", 2, spike}, {"headless", 2, headless},
        {"borrow", 1, borrow}, {"cache", 2, cache},       {"forks", 2, forks}, {"spin", 2, spin},
        {"talk", 1, talk},     {"stubborn", 0, stubborn}, {"hold", 2, hold},   {"zombies", 1, zombies},
        {"flood", 2, flood},   {"redial", 1, redial},     {"train", 0, train},
        {"detach", 1, detach}, {"unnamed", 1, unnamed},
    };
    setvbuf(stdout, NULL, _IOLBF, 0);
    args = argv + 2;
    for (size_t i = 0; i < sizeof commands / sizeof *commands; i++) {
        if (argc == 2 + commands[i].arguments && strcmp(argv[1], commands[i].name) == 0) {
            commands[i].run();
            return 0;
        }
    }
    fputs("probe: unknown command, or wrong arguments\n", stderr);
    return 64;
}
