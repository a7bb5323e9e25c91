/* What an MPI rank does before its first message: publishes an address, waits for all, and reads its neighbour's.
 *
 *   wire-up pmi2 | pmix
 *
 * It has no MPI library, whose own start would hide the launcher's.
 */
#include <dlfcn.h>
#include <err.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LINE = 1024 };

static int number_in(const char *variable) {
    const char *text = getenv(variable);
    if (!text) errx(1, "%s is not set", variable);
    return atoi(text);
}

/* About as long as a real rank's address. */
static char *address_of(int rank) {
    static char text[LINE];
    snprintf(text, sizeof text, "%0200d", rank);
    return text;
}

static void read_exactly(int socket, char *to, size_t length) {
    for (ssize_t got; length > 0; to += got, length -= got)
        if ((got = read(socket, to, length)) <= 0) errx(1, "the PMI server has gone");
    *to = 0;
}

static char *ask(int socket, const char *command) {
    static char reply[LINE];
    dprintf(socket, "%-6zu%s", strlen(command), command);
    read_exactly(socket, reply, 6);
    size_t length = atoi(reply);
    if (length >= LINE) errx(1, "the reply to %s is too long", command);
    read_exactly(socket, reply, length);
    if (!strstr(reply, "rc=0;")) errx(1, "%s: %s", command, reply);
    return reply;
}

static void pmi2(int rank, int neighbour) {
    int socket = number_in("PMI_FD");
    char text[2 * LINE];
    dprintf(socket, "cmd=init pmi_version=2 pmi_subversion=0\n");
    do read_exactly(socket, text, 1);
    while (*text != '\n');
    snprintf(text, sizeof text, "cmd=fullinit;pmijobid=%s;pmirank=%d;threaded=FALSE;", getenv("PMI_JOBID"), rank);
    ask(socket, text);
    snprintf(text, sizeof text, "cmd=kvs-put;key=address-%d;value=%s;", rank, address_of(rank));
    ask(socket, text);
    ask(socket, "cmd=kvs-fence;");
    snprintf(text, sizeof text, "cmd=kvs-get;jobid=%s;srcid=-1;key=address-%d;", getenv("PMI_JOBID"), neighbour);
    if (!strstr(ask(socket, text), address_of(neighbour))) errx(1, "rank %d has a wrong address", rank);
    ask(socket, "cmd=finalize;");
}

/* The layouts and numbers of the PMIx standard's ABI. */
struct process { char namespace[256]; uint32_t rank; };
struct value { uint16_t type; union { _Bool flag; char *text; char room[24]; } data; };
struct info { char key[512]; uint32_t flags; struct value value; };
enum { BOOL = 1, STRING = 3, GLOBAL = 3 };

#define CALL(name, types, ...) \
    if (((int(*) types)dlsym(library, name))(__VA_ARGS__) != 0) errx(1, "%s has failed", name)

static void pmix(int rank, int neighbour) {
    void *library = dlopen("libpmix.so.2", RTLD_NOW | RTLD_GLOBAL);
    if (!library) errx(1, "%s", dlerror());
    struct process process;
    struct value own = {STRING, {.text = address_of(rank)}}, *found;
    struct info collect = {"pmix.collect", 0, {BOOL, {.flag = 1}}};
    CALL("PMIx_Init", (void *, void *, size_t), &process, NULL, 0);
    CALL("PMIx_Put", (uint8_t, const char *, void *), GLOBAL, "address", &own);
    CALL("PMIx_Commit", (void));
    CALL("PMIx_Fence", (void *, size_t, void *, size_t), NULL, 0, &collect, 1);
    process.rank = neighbour;
    CALL("PMIx_Get", (void *, const char *, void *, size_t, void *), &process, "address", NULL, 0, &found);
    if (strcmp(found->data.text, address_of(neighbour))) errx(1, "rank %d has a wrong address", rank);
    CALL("PMIx_Finalize", (void *, size_t), NULL, 0);
}

int main(int argc, char **argv) {
    if (argc != 2 || (strcmp(argv[1], "pmi2") && strcmp(argv[1], "pmix"))) errx(2, "usage: wire-up pmi2 | pmix");
    int rank = number_in("SLURM_PROCID");
    (strcmp(argv[1], "pmi2") ? pmix : pmi2)(rank, (rank + 1) % number_in("SLURM_NTASKS"));
}
