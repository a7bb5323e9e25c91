// Prints the world's size and the sum of all ranks, since a rank that runs alone exits 0 too.
//
//   allreduce [abort | leave | overrun | names | gate FILE]
//
// The first three are what rank 1 does in place of its work. `gate` waits for FILE before MPI starts.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int count, char **words) {
    const char *mode = count > 1 ? words[1] : "", *given_rank = getenv("SLURM_PROCID");
    if (!strcmp(mode, "leave") && given_rank && !strcmp(given_rank, "1")) return 0;
    if (!strcmp(mode, "gate")) {
        puts("ready");
        fflush(stdout);
        while (access(words[2], F_OK)) usleep(50000);
    }
    int rank, size, sum;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (rank == 1 && !strcmp(mode, "abort")) MPI_Abort(MPI_COMM_WORLD, 7);
    while (rank == 1 && !strcmp(mode, "overrun")) {
        char *volatile more = malloc(1 << 20);
        memset(more, 1, 1 << 20);
        usleep(1000);
    }
    // Without this, a rank could fail of its own accord when its peer is gone.
    if (!strcmp(mode, "abort") || !strcmp(mode, "overrun")) sleep(600);
    if (!strcmp(mode, "names")) {
        char port[MPI_MAX_PORT_NAME] = "";
        if (rank == 1) MPI_Publish_name("service", MPI_INFO_NULL, "port-of-1");
        MPI_Barrier(MPI_COMM_WORLD);
        if (rank == 0) MPI_Lookup_name("service", MPI_INFO_NULL, port);
        if (rank == 0) puts(port);
    }
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) printf("size %d, sum %d\n", size, sum);
    return MPI_Finalize();
}
