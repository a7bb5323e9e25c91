/* Preloaded, it shifts the wall clock by the seconds in /etc/clock-offset, and no other clock.
 * libfaketime would need variables for that, which a supervisor does not inherit. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    int result = syscall(SYS_clock_gettime, clock, time), error = errno;
    if (result == 0 && clock == CLOCK_REALTIME) {
        char text[32] = "";
        int file = open("/etc/clock-offset", O_RDONLY | O_CLOEXEC);
        if (file >= 0) {
            if (read(file, text, sizeof text - 1) > 0) time->tv_sec += atol(text);
            close(file);
        }
    }
    errno = error;
    return result;
}
