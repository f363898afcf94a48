/* NCCL: communicators, and the lockstep rounds in which their ranks exchange data. */
#include "nccl_sim.h"

#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define SPIN_S 100e-6
#define SHORTEST_NAP_US 50
#define LONGEST_NAP_US 5000

static char last_error[256];

ncclResult_t fail(ncclResult_t result, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_error, sizeof last_error, format, arguments);
    va_end(arguments);
    return result;
}

const char *ncclGetLastError(struct comm *comm) {
    return last_error;
}

/* Naps grow with the wait, so that a rank that waits leaves the processor to its peers. */
static void nap(double waited_s) {
    double nap_us = SHORTEST_NAP_US + waited_s * 1e6 / 8;
    usleep(nap_us < LONGEST_NAP_US ? nap_us : LONGEST_NAP_US);
}

/* As in real NCCL, a peer that never comes is waited for until an abort, which then gives no error.
 * Under GPUSIM_NCCL_HANG=1 the call waits. Under 2, a call to a dead peer returns, and the GPU waits. */
static ncclResult_t hang(struct comm *comm, pid_t pid, double waited_s) {
    if (comm->closed) return ncclGaveUp;
    if (setting("GPUSIM_NCCL_HANG", 0) == 2 && pid && !process_is_alive(pid)) {
        block_gpu_until(&comm->closed);
        return ncclGaveUp;
    }
    nap(waited_s);
    return ncclSuccess;
}

/* Lets a moment pass, or fails if waiting is hopeless. A peer may do its part and exit at any time,
 * so after a failure the caller must look once more before it gives up. */
ncclResult_t wait_for_peer(struct comm *comm, int peer, double since_s) {
    double waited_s = monotonic_seconds() - since_s;
    if (waited_s < SPIN_S) {
        sched_yield();
        return ncclSuccess;
    }
    pid_t pid = comm->members[peer].pid;
    if (setting("GPUSIM_NCCL_HANG", 0)) return hang(comm, pid, waited_s);
    if (comm->closed) return fail(ncclInternalError, "the communicator was aborted");
    if (pid && !process_is_alive(pid)) return fail(ncclRemoteError, "rank %d has exited", peer);
    if (waited_s > setting("GPUSIM_NCCL_WAIT_S", 60)) {
        return fail(ncclRemoteError, "rank %d did not answer within GPUSIM_NCCL_WAIT_S", peer);
    }
    nap(waited_s);
    return ncclSuccess;
}

static struct offer *latest_offer(const struct comm *comm, int rank) {
    return &comm->members[rank].offers[comm->members[comm->rank].rounds % 2];
}

const void *offered_by(const struct comm *comm, int rank) {
    return latest_offer(comm, rank)->data;
}

/* Real NCCL would hang or mix up data where this reports an error. */
static ncclResult_t check_agreement(const struct comm *comm, const struct collective *ours) {
    for (int peer = 0; peer < comm->size; peer++) {
        const struct collective *theirs = &latest_offer(comm, peer)->collective;
        if (memcmp(ours, theirs, sizeof *ours) == 0) continue;
        return fail(ncclInvalidUsage,
                    "mismatched collectives: rank %d called %s(count=%zu, type=%d, op=%d, root=%d), "
                    "but rank %d called %s(count=%zu, type=%d, op=%d, root=%d)",
                    comm->rank, ours->name, ours->count, ours->type, ours->op, ours->root,
                    peer, theirs->name, theirs->count, theirs->type, theirs->op, theirs->root);
    }
    return ncclSuccess;
}

/* One round: offer up to CHUNK_BYTES (or NULL), and return once offered_by() works for every rank. */
ncclResult_t exchange(struct comm *comm, const struct collective *collective, const void *data,
                      size_t bytes) {
    struct member *self = &comm->members[comm->rank];
    long round = self->rounds + 1;
    struct offer *offer = &self->offers[round % 2];
    offer->collective = *collective;
    if (data) memcpy(offer->data, data, bytes);
    self->rounds = round;

    double since_s = monotonic_seconds();
    for (int peer = 0; peer < comm->size; peer++) {
        ncclResult_t result = ncclSuccess;
        while (comm->members[peer].rounds < round) {
            if (result) return result == ncclGaveUp ? ncclSuccess : result;
            result = wait_for_peer(comm, peer, since_s);
        }
    }
    return check_agreement(comm, collective);
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    *id = (ncclUniqueId){0};
    snprintf(id->name, sizeof id->name, "nccl-%d-%.9f", getpid(), monotonic_seconds());
    return ncclSuccess;
}

static struct member *map_members(const ncclUniqueId *id, int size) {
    size_t bytes = size * sizeof(struct member);
    int file = open_state_file(id->name);
    if (ftruncate(file, bytes) != 0) die("sizing a communicator");
    void *members = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (members == MAP_FAILED) die("mapping a communicator");
    close(file);
    return members;
}

ncclResult_t ncclCommInitRank(struct comm **result, int size, ncclUniqueId id, int rank) {
    if (size > MAX_GPUS) return fail(ncclInvalidArgument, "at most %d ranks are simulated", MAX_GPUS);
    int gpu = gpu_of(current_device());
    long bytes = setting("GPUSIM_NCCL_MIB", 100) * MIB;
    if (ensure_context(current_device()) || !ledger_charge(gpu, bytes)) {
        return fail(ncclUnhandledCudaError, "Cuda failure 2 'out of memory'");
    }
    struct comm *comm = *result = malloc(sizeof *comm);
    *comm = (struct comm){
        .id = id,
        .rank = rank,
        .size = size,
        .gpu = gpu,
        .charged_bytes = bytes,
        .members = map_members(&id, size),
    };
    comm->members[rank].pid = getpid();
    comm->members[rank].gpu = gpu;
    RETURN_IF_FAILED(exchange(comm, &(struct collective){.name = "CommInit"}, NULL, 0));

    for (int peer = 0; peer < size; peer++) {
        if (peer != rank && comm->members[peer].gpu == gpu) {
            return fail(ncclInvalidUsage, "Duplicate GPU detected: ranks %d and %d", rank, peer);
        }
    }
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(struct comm **result, int size, ncclUniqueId id, int rank, void *config) {
    return ncclCommInitRank(result, size, id, rank);
}

ncclResult_t ncclCommSplit(struct comm *parent, int color, int key, struct comm **result, void *config) {
    struct choice {
        int color, key;
    } ours = {color, key};
    RETURN_IF_FAILED(exchange(parent, &(struct collective){.name = "CommSplit"}, &ours, sizeof ours));
    parent->splits++;
    *result = NULL;
    if (color < 0) return ncclSuccess;

    int size = 0, rank = 0;
    for (int peer = 0; peer < parent->size; peer++) {
        const struct choice *theirs = offered_by(parent, peer);
        if (theirs->color != color) continue;
        size++;
        if (theirs->key < key || (theirs->key == key && peer < parent->rank)) rank++;
    }
    ncclUniqueId id = {0};
    snprintf(id.name, sizeof id.name, "%.96s-%d-%d", parent->id.name, parent->splits, color);
    return ncclCommInitRank(result, size, id, rank);
}

/* The communicator is never freed: an abort comes from another thread, while a call may be using it. */
ncclResult_t ncclCommAbort(struct comm *comm) {
    if (comm && !atomic_exchange(&comm->closed, true)) ledger_refund(comm->gpu, comm->charged_bytes);
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(struct comm *comm) {
    return ncclCommAbort(comm);
}

ncclResult_t ncclCommCount(const struct comm *comm, int *size) {
    *size = comm->size;
    return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const struct comm *comm, int *rank) {
    *rank = comm->rank;
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(struct comm *comm, ncclResult_t *error) {
    *error = ncclSuccess;
    return ncclSuccess;
}

ALWAYS_SUCCEEDS(ncclCommFinalize)
ALWAYS_SUCCEEDS(ncclCommRegister)
ALWAYS_SUCCEEDS(ncclCommDeregister)
