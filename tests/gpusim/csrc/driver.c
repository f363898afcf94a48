/* CUDA driver: contexts, and the virtual memory calls behind `expandable_segments`. */
#include "gpusim.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <sys/mman.h>

struct physical_memory {
    int gpu;
    size_t bytes;
};

static CUresult not_supported(void) {
    return CUDA_ERROR_NOT_SUPPORTED;
}

/* Torch looks up every driver function it might need and insists on finding each. */
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
    void *found = dlsym(RTLD_DEFAULT, name);
    *function = found ? found : (void *)not_supported;
    if (status) *status = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "not supported by the simulated GPU";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return CUDA_SUCCESS;
}

/* The driver and the runtime number their attributes and their common errors alike. */
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    return (CUresult)cudaDeviceGetAttribute(value, (enum cudaDeviceAttr)attribute, device);
}

static CUcontext context_handle(int device) {
    return has_context(device) ? (CUcontext)(intptr_t)(device + 1) : NULL;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    *flags = 0;
    *active = has_context(device);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    cudaError_t error = ensure_context(device);
    *context = context_handle(device);
    return (CUresult)error;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = context_handle(current_device());
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags flags) {
    *bytes = SEGMENT_ALIGNMENT;
    return CUDA_SUCCESS;
}

/* Pages that cost no memory and fault when touched. At a given address, they replace what was there. */
static void *map_inaccessible(void *address, size_t bytes) {
    int flags = MAP_ANONYMOUS | MAP_PRIVATE | MAP_NORESERVE | (address ? MAP_FIXED : 0);
    void *mapping = mmap(address, bytes, PROT_NONE, flags, -1, 0);
    if (mapping == MAP_FAILED) die("reserving addresses");
    return mapping;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t bytes, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    *address = (CUdeviceptr)map_inaccessible(NULL, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
    return munmap((void *)address, bytes) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    gpusim_counters.mallocs++;
    int gpu = gpu_of(properties->location.id);
    if (!ledger_charge(gpu, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
    struct physical_memory *memory = malloc(sizeof *memory);
    *memory = (struct physical_memory){gpu, bytes};
    *handle = (CUmemGenericAllocationHandle)memory;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    struct physical_memory *memory = (struct physical_memory *)handle;
    ledger_refund(memory->gpu, memory->bytes);
    free(memory);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    return mprotect((void *)address, bytes, PROT_READ | PROT_WRITE) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
    map_inaccessible((void *)address, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc *access, size_t count) {
    return CUDA_SUCCESS;
}
