/* A stand-in for libnvidia-ml.so.1 that gives the answers which tests/gpu-hardware/recorder.py took from a
 * driver. It reads the file `recording` beside it:
 *
 *   scene NAME                                    the node at one moment
 *   FUNCTION INPUTS CODE MICROSECONDS OUTPUT...   one call of that scene
 *
 * INPUTS are the arguments that select the answer, joined by commas. Each OUTPUT is the bytes of one buffer, in
 * hexadecimal. Either is `-` if empty, and a call that failed has no OUTPUT.
 * Handles are numbered from 1, and a function that the driver lacks has code 13.
 *
 * The first scene is played, or the one that the file `scene` names. A call that has no answer fails with code 999,
 * and is added to the file `unrecorded`. Calls that would change a card are not supported.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <libgen.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, UNKNOWN = 999 };

typedef unsigned long handle;

static struct answer {
    char *function, *inputs, *outputs[2];
    int code, is_spent;
} *answers;
static size_t answer_count;

static FILE *open_beside(const char *name, const char *mode) {
    char home[4096], path[4200];
    Dl_info self;
    if (!dladdr(&answers, &self) || !realpath(self.dli_fname, home)) abort();
    snprintf(path, sizeof path, "%s/%s", dirname(home), name);
    return fopen(path, mode);
}

static void load(void) {
    char wanted[64] = "", name[64], *line = NULL;
    size_t size = 0;
    int is_playing = 0;
    FILE *choice = open_beside("scene", "re"), *file = open_beside("recording", "re");
    if (choice && fscanf(choice, "%63s", wanted) != 1) wanted[0] = '\0';
    while (file && getline(&line, &size, file) > 0) {
        struct answer answer = {0};
        if (sscanf(line, "scene %63s", name) == 1) {
            if (!wanted[0]) strcpy(wanted, name);
            is_playing = strcmp(name, wanted) == 0;
        } else if (is_playing && sscanf(line, "%ms %ms %d %*u %ms %ms", &answer.function, &answer.inputs, &answer.code,
                                        &answer.outputs[0], &answer.outputs[1]) >= 3) {
            if (!(answers = reallocarray(answers, answer_count + 1, sizeof answer))) abort();
            answers[answer_count++] = answer;
        }
    }
    free(line);
    if (choice) fclose(choice);
    if (file) fclose(file);
}

__attribute__((format(printf, 2, 3))) static struct answer *find(const char *function, const char *format, ...) {
    static struct answer none = {.code = UNKNOWN};
    char inputs[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(inputs, sizeof inputs, format, arguments);
    va_end(arguments);
    if (!answers) load();
    for (struct answer *answer = answers; answer < answers + answer_count; answer++) {
        if (!answer->is_spent && strcmp(answer->function, function) == 0 && strcmp(answer->inputs, inputs) == 0) return answer;
    }
    FILE *log = open_beside("unrecorded", "ae");
    if (log) {
        fprintf(log, "%s %s\n", function, inputs);
        fclose(log);
    }
    return &none;
}

#define FIND(...) find(__func__, __VA_ARGS__)

static size_t size_of(const char *hex) { return hex ? strlen(hex) / 2 : 0; }

static void decode(void *to, const char *hex) {
    for (size_t i = 0, size = size_of(hex); to && i < size; i++) sscanf(hex + 2 * i, "%2hhx", (unsigned char *)to + i);
}

static int give(const struct answer *answer, void *first, void *second) {
    decode(first, answer->outputs[0]);
    decode(second, answer->outputs[1]);
    return answer->code;
}

static int give_text(const struct answer *answer, char *text, unsigned size) {
    return size_of(answer->outputs[0]) > size ? INSUFFICIENT_SIZE : give(answer, text, NULL);
}

/* `position` is that of the count among the outputs. */
static int give_list(const struct answer *answer, int position, unsigned *count, void *entries) {
    unsigned room = *count;
    if (answer->code != SUCCESS && answer->code != INSUFFICIENT_SIZE) return answer->code;
    decode(count, answer->outputs[entries ? position : 0]);
    if (entries && *count > room) return INSUFFICIENT_SIZE;
    decode(entries, answer->outputs[!position]);
    return answer->code;
}

static const char *step_of(const void *entries) { return entries ? "list" : "count"; }

#define BARE(name) int name(void) { return FIND("-")->code; }
#define SYSTEM_VALUE(name) int name(void *out) { return give(FIND("-"), out, NULL); }
#define SYSTEM_TEXT(name) int name(char *text, unsigned size) { return give_text(FIND("-"), text, size); }
#define TEXT(name) int name(handle of, char *text, unsigned size) { return give_text(FIND("%lu", of), text, size); }
#define VALUE(name) int name(handle of, void *out) { return give(FIND("%lu", of), out, NULL); }
#define VERSIONED(name) int name(handle of, unsigned *out) { return give(FIND("%lu,%#x", of, *out), out, NULL); }
#define VALUE_BY_ONE(name) int name(handle of, unsigned a, void *out) { return give(FIND("%lu,%u", of, a), out, NULL); }
#define VALUE_BY_TWO(name) \
    int name(handle of, unsigned a, unsigned b, void *out) { return give(FIND("%lu,%u,%u", of, a, b), out, NULL); }
#define INSTANCES(name) \
    int name(handle of, unsigned id, handle *all, unsigned *count) { return give(FIND("%lu,%u", of, id), all, count); }
#define PROCESSES(name) \
    int name(handle of, unsigned *count, void *all) { return give_list(FIND("%lu,%s", of, step_of(all)), 0, count, all); }
#define CHANGING(name) int name(void) { return NOT_SUPPORTED; }

BARE(nvmlInit_v2)
BARE(nvmlShutdown)
BARE(nvmlEventSetFree)
SYSTEM_VALUE(nvmlDeviceGetCount_v2)
SYSTEM_VALUE(nvmlEventSetCreate)
SYSTEM_TEXT(nvmlSystemGetDriverVersion)
SYSTEM_TEXT(nvmlSystemGetNVMLVersion)
TEXT(nvmlDeviceGetUUID)
TEXT(nvmlDeviceGetName)
VALUE(nvmlDeviceGetPciInfo_v3)
VALUE(nvmlDeviceGetMinorNumber)
VALUE(nvmlDeviceGetIndex)
VALUE(nvmlDeviceGetComputeMode)
VALUE(nvmlDeviceGetPersistenceMode)
VALUE(nvmlDeviceGetUtilizationRates)
VALUE(nvmlDeviceGetPowerUsage)
VALUE(nvmlDeviceGetNumaNodeId)
VALUE(nvmlDeviceGetMemoryInfo)
VALUE(nvmlDeviceGetGpuFabricInfo)
VALUE(nvmlDeviceGetGpuInstanceId)
VALUE(nvmlDeviceGetComputeInstanceId)
VALUE(nvmlDeviceGetMaxMigDeviceCount)
VALUE(nvmlDeviceGetSupportedEventTypes)
VALUE(nvmlGpuInstanceGetInfo)
VERSIONED(nvmlDeviceGetMemoryInfo_v2)
VERSIONED(nvmlDeviceGetGpuFabricInfoV)
VALUE_BY_ONE(nvmlDeviceGetCpuAffinity)
VALUE_BY_ONE(nvmlDeviceGetTemperature)
VALUE_BY_ONE(nvmlDeviceGetNvLinkState)
VALUE_BY_ONE(nvmlDeviceGetNvLinkRemotePciInfo_v2)
VALUE_BY_ONE(nvmlDeviceGetMigDeviceHandleByIndex)
VALUE_BY_TWO(nvmlDeviceGetTotalEccErrors)
VALUE_BY_TWO(nvmlGpuInstanceGetComputeInstanceProfileInfo)
INSTANCES(nvmlDeviceGetGpuInstances)
INSTANCES(nvmlGpuInstanceGetComputeInstances)
PROCESSES(nvmlDeviceGetComputeRunningProcesses_v3)
PROCESSES(nvmlDeviceGetMPSComputeRunningProcesses_v3)
PROCESSES(nvmlDeviceGetGraphicsRunningProcesses_v3)
CHANGING(nvmlDeviceSetMigMode)
CHANGING(nvmlDeviceCreateGpuInstanceWithPlacement)
CHANGING(nvmlGpuInstanceCreateComputeInstance)
CHANGING(nvmlComputeInstanceDestroy)
CHANGING(nvmlGpuInstanceDestroy)
CHANGING(nvmlDeviceSetMemoryLimits_v1)

int nvmlInitWithFlags(unsigned flags) { return FIND("%u", flags)->code; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, handle *device) { return give(FIND("%u", index), device, NULL); }

int nvmlDeviceGetHandleByUUID(const char *uuid, handle *device) { return give(FIND("%s", uuid), device, NULL); }

/* NVML takes several spellings of an address. The recording has its own. */
int nvmlDeviceGetHandleByPciBusId_v2(const char *address, handle *device) {
    unsigned domain = 0, bus = 0, slot = 0, function = 0;
    sscanf(address, "%x:%x:%x.%x", &domain, &bus, &slot, &function);
    return give(FIND("%08X:%02X:%02X.%X", domain, bus, slot, function), device, NULL);
}

int nvmlDeviceGetMigMode(handle device, unsigned *current, unsigned *pending) {
    return give(FIND("%lu", device), current, pending);
}

int nvmlDeviceGetGpuInstanceProfileInfoV(handle device, unsigned index, unsigned *info) {
    return give(FIND("%lu,%u,%#x", device, index, *info), info, NULL);
}

int nvmlDeviceGetGpuInstancePossiblePlacements_v2(handle device, unsigned id, void *places, unsigned *count) {
    return give_list(FIND("%lu,%u,%s", device, id, step_of(places)), 1, count, places);
}

int nvmlDeviceGetProcessUtilization(handle device, void *samples, unsigned *count) {
    return give_list(FIND("%lu,%s", device, step_of(samples)), 1, count, samples);
}

/* Fields are recorded one by one. */
int nvmlDeviceGetFieldValues(handle device, int count, uint32_t fields[][10]) {
    int code = SUCCESS;
    for (int i = 0; i < count && code == SUCCESS; i++) code = give(FIND("%lu,%u", device, fields[i][0]), fields[i], NULL);
    return code;
}

/* The struct starts with the caller's own pointer, which must stay. */
int nvmlDeviceGetMemoryLimits_v1(handle device, const char **limits) {
    const char *cgroup = *limits;
    int code = give(FIND("%lu", device), limits, NULL);
    *limits = cgroup;
    return code;
}

int nvmlDeviceRegisterEvents(handle device) { return FIND("%lu", device)->code; }

/* Each process gets each event once. */
int nvmlEventSetWait_v2(handle set, void *event) {
    (void)set;
    struct answer *answer = FIND("-");
    answer->is_spent = answer->code == SUCCESS;
    return give(answer, event, NULL);
}
