/* A libnvidia-ml.so.1 with no hardware behind it. It exercises the binding and our code, not a driver's behaviour.

   Every answer can be replaced by a file in $NVML_STANDIN_STATE named "<topic>" or "<gpu>.<topic>". The file holds
   the value, or "error <code>", "crash" or "hang" (until the file changes). Xid events are lines of "events". */
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef unsigned long long u64;
typedef struct { unsigned gpu, memory; } Utilization;
typedef struct { u64 total, free, used; } Memory;
typedef struct { unsigned version; u64 total, reserved, free, used; } MemoryV2;
typedef struct { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; } Process;
typedef struct { void *device; u64 type, data; unsigned gpu_instance, compute_instance; } Event;
typedef struct { unsigned id, scope; long long time, latency; int type, status; u64 value; } Field;

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, TIMEOUT = 10 };
enum { XID_EVENT = 8, TEXT = 256, MACHINE = -1, MAX_GPUS = 16 };
#define NO_INSTANCE 0xFFFFFFFFu
#define TRY(call) do { int code = (call); if (code) return code; } while (0)

/* A handle's low byte is the GPU's index plus one; the next byte is its MIG instance, or 0. */
static void *handle(unsigned gpu, unsigned instance) { return (void *)(uintptr_t)(instance << 8 | (gpu + 1)); }
static int gpu_of(void *device) { return ((uintptr_t)device & 0xFF) - 1; }
static unsigned instance_of(void *device) { return (uintptr_t)device >> 8; }

static FILE *open_topic(int gpu, const char *topic) {
    char path[4096];
    const char *folder = getenv("NVML_STANDIN_STATE");
    if (gpu == MACHINE) snprintf(path, sizeof path, "%s/%s", folder, topic);
    else snprintf(path, sizeof path, "%s/%d.%s", folder, gpu, topic);
    return fopen(path, "r");
}

static int text(int gpu, const char *topic, const char *usual, char *answer) {
    for (;; usleep(20000)) {
        FILE *file = open_topic(gpu, "everything");
        if (!file) file = open_topic(gpu, topic);
        if (!file || !fgets(answer, TEXT, file)) strcpy(answer, usual);
        if (file) fclose(file);
        if (!strcmp(answer, "crash")) raise(SIGKILL);
        if (strcmp(answer, "hang")) return strncmp(answer, "error ", 6) ? SUCCESS : atoi(answer + 6);
    }
}

static int wide(int gpu, const char *topic, const char *usual, u64 *value) {
    char answer[TEXT];
    TRY(text(gpu, topic, usual, answer));
    *value = strtoull(answer, NULL, 0);
    return SUCCESS;
}

static int narrow(int gpu, const char *topic, const char *usual, unsigned *value) {
    u64 number;
    TRY(wide(gpu, topic, usual, &number));
    *value = number;
    return SUCCESS;
}

static int in_mig_mode(int gpu) { unsigned count = 0; narrow(gpu, "mig_instances", "0", &count); return count > 0; }

/* As nvml.h says: under MIG, the whole card's memory and processes, and an instance's events, need privileges. */
static int refused(int gpu) { unsigned privileged = 1; narrow(MACHINE, "privileged", "1", &privileged); return in_mig_mode(gpu) && !privileged; }

int nvmlInitWithFlags(unsigned flags) { u64 unused; return wide(MACHINE, "init", "0", &unused); }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlSystemGetDriverVersion(char *version, unsigned size) { snprintf(version, size, "580.65.06"); return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { return narrow(MACHINE, "count", "2", count); }

int nvmlDeviceGetHandleByIndex_v2(unsigned gpu, void **device) {
    u64 unused;
    *device = handle(gpu, 0);
    return gpu < MAX_GPUS ? wide(gpu, "handle", "0", &unused) : INVALID_ARGUMENT;
}

int nvmlDeviceGetName(void *device, char *name, unsigned size) {
    char answer[TEXT];
    TRY(text(gpu_of(device), "name", "Stand-in H100", answer));
    snprintf(name, size, "%s", answer);
    return SUCCESS;
}

int nvmlDeviceGetUUID(void *device, char *uuid, unsigned size) {
    unsigned instance = instance_of(device);
    const char *kind = instance ? "MIG" : "GPU";
    snprintf(uuid, size, "%s-%xabcdef0-0000-4000-8000-%012u", kind, gpu_of(device), instance);
    return SUCCESS;
}

int nvmlDeviceGetMigMode(void *device, unsigned *current, unsigned *pending) {
    TRY(narrow(gpu_of(device), "mig_instances", "error 3", current));
    *current = *pending = *current > 0;
    return SUCCESS;
}

int nvmlDeviceGetMaxMigDeviceCount(void *device, unsigned *count) { *count = 7; return SUCCESS; }
int nvmlDeviceGetGpuInstanceId(void *device, unsigned *id) { *id = instance_of(device); return SUCCESS; }

int nvmlDeviceGetMigDeviceHandleByIndex(void *device, unsigned slot, void **instance) {
    unsigned count;
    TRY(narrow(gpu_of(device), "mig_instances", "0", &count));
    *instance = handle(gpu_of(device), slot + 1);
    return slot < count ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetUtilizationRates(void *device, Utilization *rates) {
    if (in_mig_mode(gpu_of(device))) return NOT_SUPPORTED;
    TRY(narrow(gpu_of(device), "memory_activity", "40", &rates->memory));
    return narrow(gpu_of(device), "utilization", "93", &rates->gpu);
}

int nvmlDeviceGetMemoryInfo(void *device, Memory *memory) {
    if (instance_of(device)) {
        *memory = (Memory){10ULL << 30, (10ULL - instance_of(device)) << 30, (u64)instance_of(device) << 30};
        return SUCCESS;
    }
    if (refused(gpu_of(device))) return NO_PERMISSION;
    TRY(wide(gpu_of(device), "memory", "0xC00000000", &memory->used));
    memory->total = 80ULL << 30;
    memory->free = memory->total - memory->used;
    return SUCCESS;
}

int nvmlDeviceGetPowerUsage(void *device, unsigned *mw) { return narrow(gpu_of(device), "power", "412500", mw); }
int nvmlDeviceGetEnforcedPowerLimit(void *device, unsigned *mw) { return narrow(gpu_of(device), "limit", "700000", mw); }

int nvmlDeviceGetTemperature(void *device, int sensor, unsigned *celsius) {
    return narrow(gpu_of(device), "temperature", "64", celsius);
}

int nvmlDeviceGetTotalEccErrors(void *device, int type, int counter, u64 *count) {
    int uncorrected_since_boot = type == 1 && counter == 0;
    return wide(gpu_of(device), uncorrected_since_boot ? "ecc" : "other_ecc", uncorrected_since_boot ? "0" : "7", count);
}

/* An old driver lacks the newer calls, and knows others under their former names. */
#ifdef OLD_DRIVER
#define nvmlDeviceGetCurrentClocksEventReasons nvmlDeviceGetCurrentClocksThrottleReasons
#define nvmlDeviceGetComputeRunningProcesses_v3 nvmlDeviceGetComputeRunningProcesses_v2
#else
int nvmlDeviceGetMemoryInfo_v2(void *device, MemoryV2 *memory) {
    Memory plain;
    TRY(nvmlDeviceGetMemoryInfo(device, &plain));
    *memory = (MemoryV2){memory->version, plain.total, 0, plain.free, plain.used};
    return SUCCESS;
}
#endif

int nvmlDeviceGetCurrentClocksEventReasons(void *device, u64 *reasons) {
    return wide(gpu_of(device), "throttle", "0", reasons);
}

static int list_processes(void *device, const char *topic, unsigned *count, Process *processes) {
    char answer[TEXT], *rest = answer;
    unsigned room = *count, pid;
    if (refused(gpu_of(device))) return NO_PERMISSION;
    TRY(text(gpu_of(device), topic, "", answer));
    for (*count = 0; (pid = strtoul(rest, &rest, 10)); ++*count)
        if (*count < room) processes[*count] = (Process){pid, ~0ULL, NO_INSTANCE, NO_INSTANCE};
    return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *device, unsigned *count, Process *processes) {
    return list_processes(device, "pids", count, processes);
}

#ifndef OLD_DRIVER
int nvmlDeviceGetMPSComputeRunningProcesses_v3(void *device, unsigned *count, Process *processes) {
    return list_processes(device, "mps_pids", count, processes);
}

int nvmlDeviceGetRemappedRows(void *device, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    if (in_mig_mode(gpu_of(device))) return NOT_SUPPORTED;
    *corrected = *uncorrected = 0;
    TRY(narrow(gpu_of(device), "remap_pending", "0", pending));
    return narrow(gpu_of(device), "remap_failed", "0", failed);
}

int nvmlDeviceGetFieldValues(void *device, int count, Field *fields) {
    for (Field *field = fields; field < fields + count; field++)
        field->status = field->id == 230 ? wide(gpu_of(device), "recovery_action", "0", &field->value) : NOT_SUPPORTED;
    return SUCCESS;
}
#endif

static pthread_mutex_t events_lock = PTHREAD_MUTEX_INITIALIZER;
static long events_read;
static u64 registered[MAX_GPUS];

/* As with a driver, events from before the set was made are never delivered. */
int nvmlEventSetCreate(void **set) {
    FILE *file = open_topic(MACHINE, "events");
    if (file) { fseek(file, 0, SEEK_END); events_read = ftell(file); fclose(file); }
    *set = registered;
    return SUCCESS;
}

int nvmlDeviceRegisterEvents(void *device, u64 types, void *set) {
    u64 unused;
    TRY(wide(gpu_of(device), "register", "0", &unused));
    registered[gpu_of(device)] = types;
    return SUCCESS;
}

static int next_event(Event *event) {
    unsigned gpu, found = 0;
    pthread_mutex_lock(&events_lock);
    FILE *file = open_topic(MACHINE, "events");
    if (file) {
        fseek(file, events_read, SEEK_SET);
        while (!found && fscanf(file, "%u %llu %u", &gpu, &event->data, &event->gpu_instance) == 3) {
            events_read = ftell(file);
            found = (registered[gpu] & XID_EVENT) && (event->gpu_instance == NO_INSTANCE || !refused(gpu));
            event->device = handle(gpu, 0);
            event->type = XID_EVENT;
        }
        fclose(file);
    }
    pthread_mutex_unlock(&events_lock);
    return found;
}

int nvmlEventSetWait_v2(void *set, Event *event, unsigned timeout_ms) {
    u64 unused;
    TRY(wide(MACHINE, "event_wait", "0", &unused));
    for (unsigned waited = 0; !next_event(event); waited += 200) {
        if (waited >= timeout_ms) return TIMEOUT;
        usleep(200000);
    }
    return SUCCESS;
}
