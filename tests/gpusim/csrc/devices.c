/* CUDA runtime: which devices exist, what they look like, their contexts, and the last error. */
#include "gpusim.h"

#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* An sm80 card. On newer ones torch sends attention to cuDNN, which is not simulated. */
static const struct cudaDeviceProp model = {
    .name = GPU_NAME,
    .major = 8,
    .minor = 0,
    .multiProcessorCount = 108,
    .warpSize = 32,
    .maxGridSize = {INT32_MAX, UINT16_MAX, UINT16_MAX},
    .maxThreadsDim = {1024, 1024, 64},
    .maxThreadsPerBlock = 1024,
    .maxThreadsPerMultiProcessor = 2048,
    .maxBlocksPerMultiProcessor = 32,
    .regsPerBlock = 64 << 10,
    .regsPerMultiprocessor = 64 << 10,
    .sharedMemPerBlock = 48 << 10,
    .sharedMemPerBlockOptin = 163 << 10,
    .sharedMemPerMultiprocessor = 164 << 10,
    .l2CacheSize = 40 * MIB,
    .unifiedAddressing = 1,
};

static pthread_once_t visibility_once = PTHREAD_ONCE_INIT;
static int visible_gpus[MAX_GPUS];
static int visible_count;

static pthread_mutex_t context_lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool contexts[MAX_GPUS];

static _Thread_local int thread_device;
static _Thread_local cudaError_t thread_error;

int gpu_count(void) {
    long count = setting("GPUSIM_DEVICES", 2);
    return count < MAX_GPUS ? count : MAX_GPUS;
}

/* An entry of CUDA_VISIBLE_DEVICES is an index or a UUID. Returns -1 if it names no GPU. */
static int parse_gpu(const char *entry) {
    unsigned gpu;
    bool parsed = sscanf(entry, "%u", &gpu) == 1 || sscanf(entry, "GPU-" UUID_FORMAT, &gpu) == 1 ||
                  sscanf(entry, "MIG-" UUID_FORMAT, &gpu) == 1;
    return parsed && gpu < (unsigned)gpu_count() ? (int)gpu : -1;
}

static void find_visible_gpus(void) {
    const char *entry = getenv("CUDA_VISIBLE_DEVICES");
    if (!entry) {
        visible_count = gpu_count();
        for (int gpu = 0; gpu < visible_count; gpu++) visible_gpus[gpu] = gpu;
        return;
    }
    /* As in CUDA, the list ends at the first bad entry. */
    while (visible_count < MAX_GPUS && parse_gpu(entry) >= 0) {
        visible_gpus[visible_count++] = parse_gpu(entry);
        entry = strchr(entry, ',');
        if (!entry) break;
        entry++;
    }
}

static int device_count(void) {
    pthread_once(&visibility_once, find_visible_gpus);
    return visible_count;
}

static cudaError_t check_device(int device) {
    if (device_count() == 0) return remember_error(cudaErrorNoDevice);
    if (device < 0 || device >= device_count()) return remember_error(cudaErrorInvalidDevice);
    return cudaSuccess;
}

int gpu_of(int device) {
    return device < device_count() ? visible_gpus[device] : 0;
}

int current_device(void) {
    return thread_device;
}

bool has_context(int device) {
    return device >= 0 && device < MAX_GPUS && contexts[device];
}

/* The first real use of a device costs memory that torch's allocator never sees. */
cudaError_t ensure_context(int device) {
    if (has_context(device)) return cudaSuccess;
    cudaError_t error = check_device(device);
    if (error) return error;

    pthread_mutex_lock(&context_lock);
    if (!contexts[device]) {
        contexts[device] = ledger_charge(gpu_of(device), setting("GPUSIM_CTX_MIB", 300) * MIB);
    }
    pthread_mutex_unlock(&context_lock);
    return contexts[device] ? cudaSuccess : remember_error(cudaErrorMemoryAllocation);
}

cudaError_t remember_error(cudaError_t error) {
    return thread_error = error;
}

cudaError_t cudaPeekAtLastError(void) {
    return thread_error;
}

cudaError_t cudaGetLastError(void) {
    cudaError_t error = thread_error;
    thread_error = cudaSuccess;
    return error;
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = CUDA_DRIVER_VERSION;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = device_count();
    return check_device(0);
}

cudaError_t cudaGetDevice(int *device) {
    *device = thread_device;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    cudaError_t error = ensure_context(device);
    if (!error) thread_device = device;
    return error;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    cudaError_t error = check_device(device);
    if (error) return error;
    *properties = model;
    properties->totalGlobalMem = gpu_capacity();
    properties->pciBusID = gpu_of(device) + 1;
    memset(&properties->uuid, UUID_FILLER, sizeof properties->uuid);
    properties->uuid.bytes[sizeof properties->uuid - 1] = gpu_of(device);
    return cudaSuccess;
}

static int attribute_value(enum cudaDeviceAttr attribute) {
    switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return model.major;
    case cudaDevAttrComputeCapabilityMinor: return model.minor;
    case cudaDevAttrMultiProcessorCount: return model.multiProcessorCount;
    case cudaDevAttrWarpSize: return model.warpSize;
    case cudaDevAttrMaxGridDimX: return model.maxGridSize[0];
    case cudaDevAttrMaxThreadsPerBlock: return model.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return model.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxSharedMemoryPerBlock: return model.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return model.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return model.sharedMemPerMultiprocessor;
    default: return 0; /* For the rest, 0 means "not supported". */
    }
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    *value = attribute_value(attribute);
    return check_device(device);
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int size, int device) {
    snprintf(text, size, "0000:%02x:00.0", gpu_of(device) + 1);
    return check_device(device);
}

cudaError_t cudaDeviceCanAccessPeer(int *can_access, int device, int peer) {
    *can_access = false;
    return cudaSuccess;
}
