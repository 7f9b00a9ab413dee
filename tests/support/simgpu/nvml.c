// The part of libnvidia-ml.so.1 that reports the simulated cards, so that the real pynvml runs.
// Any other NVML function raises NVMLError_FunctionNotFound, as on an old driver.
#include <stdint.h>

#include "ledger.h"

enum { OK, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, TOO_SMALL = 7, NO_DRIVER = 9, GPU_LOST = 15 };

typedef struct { bytes_t total, free, used; } memory_t;
typedef struct { unsigned version; bytes_t total, reserved, free, used; } memory_v2_t;
typedef struct { unsigned pid; bytes_t used; unsigned gpu_instance, compute_instance; } process_t;

static int card(void *handle) { return (intptr_t)handle - 1; }
static int count_cards(void) { bytes_t sizes[MAX_CARDS]; return getenv("SIMGPU_DIR") ? ledger_cards(sizes) : 0; }

static bool is_set(const char *name) {
    int fd = ledger_open(name, O_RDONLY);
    return fd >= 0 && close(fd) == 0;
}

static void note_open(const char *answer) {
    int fd = ledger_open("nvml-open", O_WRONLY | O_CREAT | O_TRUNC);
    dprintf(fd, "%s", answer);
    close(fd);
}

int nvmlInitWithFlags(void) { return count_cards() ? (note_open("yes"), OK) : NO_DRIVER; }
int nvmlInit_v2(void) { return nvmlInitWithFlags(); }
int nvmlShutdown(void) { return note_open("no"), OK; }
const char *nvmlErrorString(void) { return "Simulated NVML error"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "0.0-simulated"); return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = count_cards(); return OK; }
int nvmlDeviceGetIndex(void *handle, unsigned *index) { *index = card(handle); return OK; }
int nvmlDeviceGetName(void *handle, char *text, unsigned size) { snprintf(text, size, "Simulated GPU"); return OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) {
    *handle = (void *)(intptr_t)(index + 1);
    return index < (unsigned)count_cards() ? OK : INVALID_ARGUMENT;
}

int nvmlDeviceGetUUID(void *handle, char *text, unsigned size) {
    snprintf(text, size, "GPU-00000000-0000-0000-0000-%012d", card(handle));
    return OK;
}

int nvmlDeviceGetMemoryInfo(void *handle, memory_t *memory) {
    while (is_set("hung")) usleep(10000);
    if (is_set("slow")) usleep(300000);
    if (is_set("unified")) return NOT_SUPPORTED;
    bytes_t total = ledger_total(card(handle)), free = ledger_free(card(handle));
    *memory = (memory_t){total, free, total - free};
    return total ? OK : GPU_LOST;
}

int nvmlDeviceGetMemoryInfo_v2(void *handle, memory_v2_t *memory) {
    memory_t plain;
    int status = nvmlDeviceGetMemoryInfo(handle, &plain);
    *memory = (memory_v2_t){memory->version, plain.total, 0, plain.free, plain.used};
    return status;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *handle, unsigned *count, process_t *processes) {
    holder_t holders[MAX_HOLDERS];
    unsigned room = *count;
    *count = ledger_holders(card(handle), holders);
    if (*count > room) return TOO_SMALL;
    bool hidden = getenv("SIMGPU_HIDE_PROCESS_MEMORY");  // as under WSL
    for (unsigned i = 0; i < *count; i++) processes[i] = (process_t){holders[i].pid, hidden ? ~0ull : holders[i].bytes, ~0u, ~0u};
    return OK;
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(void *handle, unsigned *count) { *count = 0; return OK; }

// Only a card that is `hot` reports these.
static int when_hot(unsigned *figure, unsigned value) { *figure = value; return is_set("hot") ? OK : NOT_SUPPORTED; }
int nvmlDeviceGetUtilizationRates(void *handle, unsigned *rates) { return when_hot(rates, 99); }
int nvmlDeviceGetTemperature(void *handle, int sensor, unsigned *degrees) { return when_hot(degrees, 91); }
int nvmlDeviceGetPowerUsage(void *handle, unsigned *milliwatts) { return when_hot(milliwatts, 350000); }
int nvmlDeviceGetCurrentClocksEventReasons(void *handle, bytes_t *reasons) { *reasons = 0x20; return is_set("hot") ? OK : NOT_SUPPORTED; }
