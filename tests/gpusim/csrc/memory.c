/* CUDA runtime: allocation and copies. Device memory is host memory whose pages commit when touched. */
#include "gpusim.h"

#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

struct block {
    struct block *next;
    enum cudaMemoryType type;
    int device;
    char *start;
    size_t bytes;
    void *mapping; /* NULL for memory that the caller owns and only registered. */
};

static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;
static struct block *blocks;

static _Thread_local bool dry_run;

/* The real-values mode runs each CUDA op only for its checks and allocations. With no kernel to fill
 * the op's scratch buffers, its copies would spread garbage over tensors that hold real values. */
void gpusim_dry_run(bool on) {
    dry_run = on;
}

static void track(enum cudaMemoryType type, void *start, size_t bytes, void *mapping) {
    struct block *block = malloc(sizeof *block);
    pthread_mutex_lock(&blocks_lock);
    *block = (struct block){blocks, type, current_device(), start, bytes, mapping};
    blocks = block;
    pthread_mutex_unlock(&blocks_lock);
}

/* The link to the block that holds `address`, or to the list's end. Needs blocks_lock. */
static struct block **find_link(const void *address) {
    struct block **link = &blocks;
    while (*link && (uintptr_t)address - (uintptr_t)(*link)->start >= (*link)->bytes) {
        link = &(*link)->next;
    }
    return link;
}

static cudaError_t allocate(void **pointer, size_t bytes, enum cudaMemoryType type) {
    *pointer = NULL;
    cudaError_t error = ensure_context(current_device());
    if (error || bytes == 0) return error;
    if (type == cudaMemoryTypeDevice && !ledger_charge(gpu_of(current_device()), bytes)) {
        return remember_error(cudaErrorMemoryAllocation);
    }
    void *mapping = mmap(NULL, bytes + SEGMENT_ALIGNMENT, PROT_READ | PROT_WRITE,
                         MAP_ANONYMOUS | MAP_PRIVATE | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED) die("mapping memory");
    *pointer = (char *)mapping + SEGMENT_ALIGNMENT - (uintptr_t)mapping % SEGMENT_ALIGNMENT;
    /* Faults on small pages would take most of the time of a test with large tensors. */
    madvise(*pointer, bytes, MADV_HUGEPAGE);
    track(type, *pointer, bytes, mapping);
    return cudaSuccess;
}

static cudaError_t release(void *pointer) {
    if (!pointer) return ensure_context(current_device());

    pthread_mutex_lock(&blocks_lock);
    struct block **link = find_link(pointer);
    struct block *block = *link;
    if (block) *link = block->next;
    pthread_mutex_unlock(&blocks_lock);
    if (!block) return remember_error(cudaErrorInvalidValue);

    if (block->type == cudaMemoryTypeDevice) ledger_refund(gpu_of(block->device), block->bytes);
    if (block->mapping) munmap(block->mapping, block->bytes + SEGMENT_ALIGNMENT);
    free(block);
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **pointer, size_t bytes) {
    gpusim_counters.mallocs++;
    return allocate(pointer, bytes, cudaMemoryTypeDevice);
}

cudaError_t cudaHostAlloc(void **pointer, size_t bytes, unsigned flags) {
    return allocate(pointer, bytes, cudaMemoryTypeHost);
}

cudaError_t cudaHostRegister(void *pointer, size_t bytes, unsigned flags) {
    track(cudaMemoryTypeHost, pointer, bytes, NULL);
    return ensure_context(current_device());
}

cudaError_t cudaFree(void *pointer) {
    return release(pointer);
}

cudaError_t cudaFreeHost(void *pointer) {
    return release(pointer);
}

cudaError_t cudaHostUnregister(void *pointer) {
    return release(pointer);
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    cudaError_t error = ensure_context(current_device());
    *total_bytes = gpu_capacity();
    *free_bytes = gpu_capacity() - gpu_bytes_used(gpu_of(current_device()));
    return error;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
    *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
    pthread_mutex_lock(&blocks_lock);
    const struct block *block = *find_link(pointer);
    if (block) {
        attributes->type = block->type;
        attributes->device = block->device;
        attributes->devicePointer = (void *)pointer;
    }
    pthread_mutex_unlock(&blocks_lock);
    return cudaSuccess;
}

static bool is_pinned(const void *pointer) {
    struct cudaPointerAttributes attributes;
    cudaPointerGetAttributes(&attributes, pointer);
    return attributes.type == cudaMemoryTypeHost;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    cudaError_t error = launch_kernel();
    if (!dry_run) {
        memmove(to, from, bytes);
    } else if (kind == cudaMemcpyDeviceToHost) {
        /* An op that reads a status or a size back finds the most harmless value. */
        memset(to, 0, bytes);
    }
    /* Despite the name, a copy into pageable memory returns only when it is done. */
    if (kind == cudaMemcpyDeviceToHost && !is_pinned(to)) wait_for_copy();
    return error;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
    cudaError_t error = cudaMemcpyAsync(to, from, bytes, kind, NULL);
    return error || kind == cudaMemcpyDeviceToDevice ? error : cudaStreamSynchronize(NULL);
}

cudaError_t cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t bytes,
                                cudaStream_t stream) {
    return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) {
    if (!dry_run) memset(to, value, bytes);
    return launch_kernel();
}

cudaError_t cudaMemset(void *to, int value, size_t bytes) {
    return cudaMemsetAsync(to, value, bytes, NULL);
}
