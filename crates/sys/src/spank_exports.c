// The functions that a SPANK plugin calls. They are in C, since Rust cannot define a variadic function.
// Whatever needs to know the job is passed on to spank.rs.
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <syslog.h>

enum { FIRST_ERROR = 3000, BAD_ARGUMENT = 3001, NOT_AVAILABLE = 3009, NOT_LOCAL = 3010 };
enum { REMOTE = 2 };
enum { ARGV = 9, FIRST_CONVERSION = 15, LAST_CONVERSION = 18, GROUPS = 19 };

static const struct host {
    int (*context)(void);
    int (*item)(int item, unsigned key, void *first, int *second);
    int (*get_variable)(const char *name, char *buffer, int size);
    // A null value removes the variable.
    int (*set_variable)(const char *name, const char *value, int overwrites);
    int (*register_option)(const void *option);
    int (*find_option)(const void *option, char **argument);
    int (*prepend)(int count, const char **words);
} *host;

void jobfence_spank_serve(const struct host *functions) { host = functions; }

int spank_context(void) { return host->context(); }

int spank_remote(void *handle) { return handle ? host->context() == REMOTE : -1; }

int spank_get_item(void *handle, int item, ...) {
    va_list rest;
    va_start(rest, item);
    unsigned key = item >= FIRST_CONVERSION && item <= LAST_CONVERSION ? va_arg(rest, unsigned) : 0;
    void *first = va_arg(rest, void *);
    int is_pair = item == ARGV || item == GROUPS;
    void *second = is_pair ? va_arg(rest, void *) : NULL;
    va_end(rest);
    if (!handle || !first || (is_pair && !second)) return BAD_ARGUMENT;
    // The host takes an array before its length.
    return item == ARGV ? host->item(item, key, second, first) : host->item(item, key, first, second);
}

int spank_getenv(void *handle, const char *name, char *buffer, int size) {
    return handle && name && size >= 0 && (buffer || !size) ? host->get_variable(name, buffer, size) : BAD_ARGUMENT;
}

int spank_setenv(void *handle, const char *name, const char *value, int overwrites) {
    return handle && name && value ? host->set_variable(name, value, overwrites) : BAD_ARGUMENT;
}

int spank_unsetenv(void *handle, const char *name) { return handle && name ? host->set_variable(name, NULL, 1) : BAD_ARGUMENT; }

int spank_option_register(void *handle, const void *option) { return handle && option ? host->register_option(option) : BAD_ARGUMENT; }

int spank_option_getopt(void *handle, const void *option, char **argument) {
    if (argument) *argument = NULL;
    return handle && option ? host->find_option(option, argument) : BAD_ARGUMENT;
}

int spank_prepend_task_argv(void *handle, int count, const char **words) {
    return handle && words && count >= 0 ? host->prepend(count, words) : BAD_ARGUMENT;
}

// These three are for srun, sbatch and salloc.
static int refuse_job_control(void) { return host->context() == REMOTE ? NOT_LOCAL : NOT_AVAILABLE; }
int spank_job_control_getenv(void) { return refuse_job_control(); }
int spank_job_control_setenv(void) { return refuse_job_control(); }
int spank_job_control_unsetenv(void) { return refuse_job_control(); }

int spank_symbol_supported(const char *symbol) {
    static const char *const callbacks[] = {
        "init", "job_prolog", "init_post_opt", "local_user_init", "user_init", "task_init_privileged",
        "task_init", "task_post_fork", "task_exit", "job_epilog", "slurmd_exit", "exit",
    };
    static const char prefix[] = "slurm_spank_";
    if (!symbol) return -1;
    if (strncmp(symbol, prefix, strlen(prefix))) return 0;
    for (size_t at = 0; at < sizeof callbacks / sizeof *callbacks; at++)
        if (!strcmp(symbol + strlen(prefix), callbacks[at])) return 1;
    return 0;
}

const char *spank_strerror(int code) {
    static const char *const texts[] = {
        "it has failed", "an argument is wrong", "there is no task here", "the variable is already set",
        "the variable is not set", "the buffer is too small", "there is no step here", "there is no such task",
        "the tasks have not started", "it is not available in this callback", "it is available only in srun",
    };
    size_t at = (size_t)code - FIRST_ERROR;
    return at < sizeof texts / sizeof *texts ? texts[at] : strerror(code);
}

// Writes a line to syslog and, if it has a prefix, to stderr, which leads to the user.
static void say(int priority, const char *prefix, const char *format, va_list rest) {
    char text[4096];
    vsnprintf(text, sizeof text, format, rest);
    if (prefix) fprintf(stderr, "%s%s\n", prefix, text);
    openlog("jobfence", LOG_PID, LOG_DAEMON);
    syslog(priority, "%s", text);
    // A launch closes descriptors, and libc would go on using this one's number.
    closelog();
}

#define LOGGER(name, priority, prefix)       \
    void name(const char *format, ...) {     \
        va_list rest;                        \
        va_start(rest, format);              \
        say(priority, prefix, format, rest); \
        va_end(rest);                        \
    }
LOGGER(slurm_error, LOG_ERR, "jobfence: error: ")
LOGGER(slurm_spank_log, LOG_NOTICE, "")
LOGGER(slurm_info, LOG_INFO, NULL)

// slurmd hides these levels too, by default.
void slurm_verbose(const char *format, ...) { (void)format; }
void slurm_debug(const char *format, ...) { (void)format; }
void slurm_debug2(const char *format, ...) { (void)format; }
void slurm_debug3(const char *format, ...) { (void)format; }
