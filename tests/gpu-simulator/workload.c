/* workload MIB [COMMAND...]: holds this much GPU memory beside its context, while the command runs. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

int cuInit(unsigned), cuDeviceGet(int *, int), cuDevicePrimaryCtxRetain(void **, int);
int cuMemAlloc_v2(unsigned long long *, size_t);

int main(int argc, char **argv) {
    int device, error, status = 0;
    void *context;
    unsigned long long address;
    if (argc < 2) return 64;
    if ((error = cuInit(0)) || (error = cuDeviceGet(&device, 0)) || (error = cuDevicePrimaryCtxRetain(&context, device)) ||
        (error = cuMemAlloc_v2(&address, (size_t)atol(argv[1]) << 20))) {
        fprintf(stderr, "workload: CUDA error %d\n", error);
        return 1;
    }
    if (argc > 2 && fork() == 0) {
        execvp(argv[2], argv + 2);
        _exit(127);
    }
    wait(&status);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 1;
}
