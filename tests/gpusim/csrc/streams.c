/* CUDA runtime: streams and events. Work is done as it is submitted, so a wait only gets counted. */
#include "nccl_sim.h"

#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <unistd.h>

struct CUstream_st {
    int priority;
};

struct CUevent_st {
    double recorded_s;
    bool recorded_in_stall;
};

static atomic_bool stalled;
static const atomic_bool *_Atomic blocker;
static _Thread_local bool just_waited_for_copy;

/* Events recorded while this is on look unfinished until it is turned off. */
void gpusim_stall(bool on) {
    stalled = on;
}

/* A collective whose peer is dead holds up all later work, until its communicator is aborted. */
void block_gpu_until(const atomic_bool *aborted) {
    blocker = aborted;
}

static bool is_blocked(void) {
    const atomic_bool *aborted = blocker;
    return aborted && !*aborted;
}

static void wait_for_gpu(void) {
    gpusim_counters.syncs++;
    while (is_blocked()) usleep(1000);
}

cudaError_t submit_work(void) {
    just_waited_for_copy = false;
    return ensure_context(current_device());
}

cudaError_t launch_kernel(void) {
    gpusim_counters.kernels++;
    return submit_work();
}

void wait_for_copy(void) {
    wait_for_gpu();
    just_waited_for_copy = true;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    /* Torch's blocking copy is a copy and then this call, which makes one wait, not two. */
    if (!just_waited_for_copy) wait_for_gpu();
    just_waited_for_copy = false;
    return ensure_context(current_device());
}

cudaError_t cudaDeviceSynchronize(void) {
    wait_for_gpu();
    return ensure_context(current_device());
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    wait_for_gpu();
    if (event) event->recorded_in_stall = false;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    *stream = malloc(sizeof **stream);
    (*stream)->priority = priority;
    return ensure_context(current_device());
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) {
    return cudaStreamCreateWithFlags(stream, cudaStreamDefault);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    free(stream);
    return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
    *priority = stream ? stream->priority : 0;
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    return stalled || is_blocked() ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **dependencies, const cudaGraphEdgeData **edges,
                                     size_t *dependency_count) {
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    *event = calloc(1, sizeof **event);
    return ensure_context(current_device());
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
    return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    free(event);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    event->recorded_s = monotonic_seconds();
    event->recorded_in_stall = stalled || is_blocked();
    return submit_work();
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    return (stalled || is_blocked()) && event->recorded_in_stall ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    /* A GPU that was busy when both were recorded reaches one right after the other. */
    bool was_busy = start->recorded_in_stall && end->recorded_in_stall;
    *milliseconds = was_busy ? 0 : (end->recorded_s - start->recorded_s) * 1000;
    return cudaSuccess;
}
