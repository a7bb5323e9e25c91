/* A stand-in for nvidia-cuda-mps-control: the daemon with -f, and else its client. Like the real one,
 * it exits 0 on a rejected command, drops a bad limit without a word, and rounds limits down. */
#include "node.h"

#include <signal.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

#define LONGEST_DIRECTORY 87
#define SERVER_MIB 60

static struct sockaddr_un address = {.sun_family = AF_UNIX};
static const char *gpu;
static unsigned long long default_mib, server_mib;
static double thread_percent = 100;
static int server, status_queries, clients[MOST], client_count;

static void start_server(void) {
    char name[32];
    server_mib = default_mib;
    status_queries = 0;
    if ((server = fork()) != 0) return;
    closefrom(3);
    if (injected("mps-server")) _exit(1);
    snprintf(name, sizeof name, "process.%d", getpid());
    set_live(name, getpid(), "process %s %d %d compute\n", gpu, getpid(), SERVER_MIB);
    for (;;) pause();
}

static void reap_server(void) {
    int status;
    if (!server || waitpid(server, &status, WNOHANG) != server) return;
    printf("[Control %d] Server %d exited with status %d\n", getpid(), server, WIFEXITED(status) ? WEXITSTATUS(status) : WTERMSIG(status));
    server = 0;
}

static void set_limit(const char *device, const char *size) {
    char *unit;
    unsigned long long number = strtoull(size, &unit, 10);
    if (strcmp(device, "0") == 0 && !injected("mps-limit")) default_mib = *unit == 'G' || *unit == 'g' ? number << 10 : number;
}

static void answer(const char *line, int peer, FILE *reply) {
    char command[64] = "", first[64] = "", second[64] = "";
    sscanf(line, "%63s %63s %63s", command, first, second);
#define IS(name) (strcmp(command, name) == 0)
    if (IS("join")) {
        if (!server) start_server();
        clients[client_count++ % MOST] = peer;
        fprintf(reply, "%s %llu", gpu, server_mib);
    } else if (IS("set_default_device_pinned_mem_limit")) {
        set_limit(first, second);
    } else if (IS("get_default_device_pinned_mem_limit")) {
        if (strcmp(first, "0") != 0 || !default_mib) return;
        fprintf(reply, default_mib >> 10 ? "%lluG\n" : "%lluM\n", default_mib >> 10 ? default_mib >> 10 : default_mib);
    } else if (IS("set_default_active_thread_percentage") || IS("get_default_active_thread_percentage")) {
        if (atof(first) > 0 && atof(first) <= 100) thread_percent = atof(first);
        fprintf(reply, "%.1f\n", thread_percent);
    } else if (IS("start_server")) {
        if (!server) start_server();
    } else if (IS("get_server_list")) {
        if (server) fprintf(reply, "%d\n", server);
    } else if (!IS("get_server_status") && !IS("get_client_list") && !IS("terminate_client") && !IS("quit")) {
        fprintf(reply, "Unknown command \"%s\"\n", command);
    } else if (IS("quit")) {
        if (server) kill(server, SIGKILL);
        wait(NULL);
        record("mps-quit\n");
        exit(0);
    } else if (!server || atoi(first) != server) {
        fprintf(reply, "Server %s not found\n", first);
        if (IS("terminate_client")) fprintf(reply, "Server %s not found!\n1\n", first);
    } else if (IS("get_server_status")) {
        fputs(status_queries++ && !injected("mps-server") ? "ACTIVE\n" : "INITIALIZING\n", reply);
    } else if (IS("get_client_list")) {
        for (int i = 0; i < MOST; i++) {
            if (clients[i] && is_alive(clients[i])) fprintf(reply, "%d\n", clients[i]);
        }
    } else {
        if (is_alive(atoi(second))) record("terminate_client %s\n", second);
        fputs("0\n", reply);
    }
}

static int serve(void) {
    read_node();
    gpu = getenv("CUDA_VISIBLE_DEVICES");
    int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    if (injected("mps-daemon") || bind(listener, (struct sockaddr *)&address, sizeof address) != 0 || listen(listener, 8) != 0) {
        return 1;
    }
    signal(SIGPIPE, SIG_IGN);
    for (;;) {
        char line[256] = "", text[1024] = "";
        struct ucred peer;
        socklen_t size = sizeof peer;
        int connection = accept(listener, NULL, NULL);
        reap_server();
        if (getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && read(connection, line, sizeof line - 1) > 0) {
            FILE *reply = fmemopen(text, sizeof text, "w");
            answer(line, peer.pid, reply);
            fclose(reply);
            dprintf(connection, "%s", text);
        }
        close(connection);
    }
}

static int ask(void) {
    char line[256], reply[1024];
    while (fgets(line, sizeof line, stdin)) {
        int daemon = socket(AF_UNIX, SOCK_SEQPACKET, 0);
        if (connect(daemon, (struct sockaddr *)&address, sizeof address) != 0 || write(daemon, line, strlen(line)) < 0) {
            fputs("Cannot find MPS control daemon process\n", stderr);
            return 1;
        }
        ssize_t length = read(daemon, reply, sizeof reply);
        fwrite(reply, 1, length > 0 ? length : 0, stdout);
        close(daemon);
    }
    return 0;
}

int main(int argc, char **argv) {
    const char *directory = getenv("CUDA_MPS_PIPE_DIRECTORY");
    if (!directory) directory = "/tmp/nvidia-mps";
    if (strlen(directory) > LONGEST_DIRECTORY) return 1;
    snprintf(address.sun_path, sizeof address.sun_path, "%s/control", directory);
    setvbuf(stdout, NULL, _IOLBF, 0);
    return argc == 2 && strcmp(argv[1], "-f") == 0 ? serve() : ask();
}
