/* What the parts of the stand-in for libnvidia-ml.so.1 share. */
#include "node.h"

enum { SUCCESS, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND = 6,
       INSUFFICIENT_SIZE, NO_DRIVER = 9, TIMEOUT, FUNCTION_NOT_FOUND = 13, GPU_IS_LOST = 15, RESET_REQUIRED, OPERATING_SYSTEM,
       IN_USE = 19, INSUFFICIENT_RESOURCES = 23, VERSION_MISMATCH = 25 };

#define VALUE_NOT_AVAILABLE (~0ULL)

/* Stands for a card, a MIG device, a GPU instance or a compute instance. */
struct handle {
    struct gpu *gpu;
    unsigned instance, compute;
};

#pragma GCC visibility push(hidden)
struct handle *handle_of(struct gpu *gpu, unsigned instance, unsigned compute);
int enter(const char *function, const struct handle *handle);
#pragma GCC visibility pop

#define ENTER(handle) do { int error = enter(__func__, handle); if (error) return error; } while (0)
