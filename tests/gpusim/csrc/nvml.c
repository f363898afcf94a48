/* NVML, answered from the ledger. No wheel ships nvml.h, so the types follow pynvml's. */
#include "gpusim.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef enum {
    NVML_SUCCESS = 0,
    NVML_INVALID_ARGUMENT = 2,
    NVML_NOT_SUPPORTED = 3,
    NVML_NO_PERMISSION = 4,
    NVML_NOT_FOUND = 6,
    NVML_INSUFFICIENT_SIZE = 7,
    NVML_DRIVER_NOT_LOADED = 9,
    NVML_LIBRARY_NOT_FOUND = 12,
} nvml_result;

#define VALUE_NOT_AVAILABLE UINT64_MAX
#define NO_INSTANCE UINT32_MAX

struct memory_info {
    uint64_t total, free, used;
};

struct process_v1 {
    unsigned pid;
    uint64_t used_bytes;
};

struct process_v3 {
    struct process_v1 base;
    unsigned gpu_instance, compute_instance;
};

/* Under GPUSIM_MIG each GPU is a parent with one instance, which is the device that CUDA sees. */
struct handle {
    int gpu;
    bool is_parent;
};

static bool mig_enabled(void) {
    return setting("GPUSIM_MIG", 0);
}

static nvml_result give_handle(unsigned gpu, bool is_parent, struct handle **result) {
    static struct handle handles[MAX_GPUS][2];
    if (gpu >= (unsigned)gpu_count()) return NVML_INVALID_ARGUMENT;
    *result = &handles[gpu][is_parent];
    **result = (struct handle){gpu, is_parent};
    return NVML_SUCCESS;
}

nvml_result nvmlInit(void) {
    const char *state = getenv("GPUSIM_NVML");
    if (!state || !*state) return NVML_SUCCESS;
    /* The library stays loadable, but pynvml raises the same exception as when it is not. */
    if (strcmp(state, "absent") == 0) return NVML_LIBRARY_NOT_FOUND;
    return strcmp(state, "failing") == 0 ? NVML_DRIVER_NOT_LOADED : NVML_INVALID_ARGUMENT;
}

nvml_result nvmlInit_v2(void) {
    return nvmlInit();
}

nvml_result nvmlInitWithFlags(unsigned flags) {
    return nvmlInit();
}

ALWAYS_SUCCEEDS(nvmlShutdown)

nvml_result nvmlSystemGetDriverVersion(char *text, unsigned size) {
    snprintf(text, size, "simulated");
    return NVML_SUCCESS;
}

nvml_result nvmlSystemGetCudaDriverVersion_v2(int *version) {
    *version = CUDA_DRIVER_VERSION;
    return NVML_SUCCESS;
}

nvml_result nvmlDeviceGetCount_v2(unsigned *count) {
    *count = gpu_count();
    return NVML_SUCCESS;
}

nvml_result nvmlDeviceGetHandleByIndex_v2(unsigned gpu, struct handle **result) {
    return give_handle(gpu, mig_enabled(), result);
}

nvml_result nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, struct handle **result) {
    unsigned bus;
    if (sscanf(bus_id, "%*x:%x", &bus) != 1) return NVML_INVALID_ARGUMENT;
    return give_handle(bus - 1, mig_enabled(), result);
}

nvml_result nvmlDeviceGetUUID(const struct handle *handle, char *text, unsigned size) {
    if (handle->is_parent) {
        snprintf(text, size, "GPU-cdcdcdcd-cdcd-cdcd-cdcd-cdcdcdcdcd%02x", handle->gpu);
    } else {
        snprintf(text, size, "%s-" UUID_FORMAT, mig_enabled() ? "MIG" : "GPU", handle->gpu);
    }
    return NVML_SUCCESS;
}

nvml_result nvmlDeviceGetHandleByUUID(const char *uuid, struct handle **result) {
    for (int gpu = 0; gpu < gpu_count(); gpu++) {
        for (int is_parent = 0; is_parent <= mig_enabled(); is_parent++) {
            char candidate[64];
            nvmlDeviceGetUUID(&(struct handle){gpu, is_parent}, candidate, sizeof candidate);
            if (strcmp(candidate, uuid) == 0) return give_handle(gpu, is_parent, result);
        }
    }
    return NVML_NOT_FOUND;
}

nvml_result nvmlDeviceGetName(const struct handle *handle, char *text, unsigned size) {
    snprintf(text, size, GPU_NAME);
    return NVML_SUCCESS;
}

nvml_result nvmlDeviceGetMemoryInfo(const struct handle *handle, struct memory_info *info) {
    if (handle->is_parent) return NVML_NO_PERMISSION;
    info->total = gpu_capacity();
    info->used = gpu_bytes_used(handle->gpu);
    info->free = info->total - info->used;
    return NVML_SUCCESS;
}

/* `count` comes in as the caller's room, and goes out as the number of processes. */
static nvml_result list_processes(const struct handle *handle, unsigned *count, void *entries,
                                  size_t entry_bytes) {
    if (handle->is_parent) return NVML_NO_PERMISSION;
    struct ledger ledger;
    ledger_read(&ledger);
    unsigned room = *count;
    *count = 0;
    for (int i = 0; i < MAX_PROCESSES; i++) {
        uint64_t bytes = ledger.accounts[i].bytes[handle->gpu];
        if (bytes == 0) continue;
        struct process_v3 entry = {
            .base.pid = ledger.accounts[i].pid + setting("GPUSIM_PID_OFFSET", 0),
            .base.used_bytes = setting("GPUSIM_NO_PROC_MEM", 0) ? VALUE_NOT_AVAILABLE : bytes,
            .gpu_instance = NO_INSTANCE,
            .compute_instance = NO_INSTANCE,
        };
        if (*count < room) memcpy((char *)entries + *count * entry_bytes, &entry, entry_bytes);
        ++*count;
    }
    return *count <= room ? NVML_SUCCESS : NVML_INSUFFICIENT_SIZE;
}

/* Torch calls this version for its out-of-memory message, and pynvml calls the next. */
nvml_result nvmlDeviceGetComputeRunningProcesses(const struct handle *handle, unsigned *count,
                                                 struct process_v1 *entries) {
    return list_processes(handle, count, entries, sizeof *entries);
}

nvml_result nvmlDeviceGetComputeRunningProcesses_v3(const struct handle *handle, unsigned *count,
                                                    struct process_v3 *entries) {
    return list_processes(handle, count, entries, sizeof *entries);
}

/* Torch refuses to use NVML at all unless these exist. */

nvml_result nvmlDeviceGetGpuFabricInfoV(void) {
    return NVML_NOT_SUPPORTED;
}

nvml_result nvmlDeviceGetNvLinkRemoteDeviceType(void) {
    return NVML_NOT_SUPPORTED;
}

nvml_result nvmlDeviceGetNvLinkRemotePciInfo_v2(void) {
    return NVML_NOT_SUPPORTED;
}
