/* NCCL over a file that a communicator's ranks all map. Calls finish before they return.
 * The real nccl.h needs headers that no wheel ships, so the few types in use are repeated here. */
#pragma once

#include "gpusim.h"

typedef enum {
    ncclSuccess = 0,
    ncclUnhandledCudaError = 1,
    ncclInternalError = 3,
    ncclInvalidArgument = 4,
    ncclInvalidUsage = 5,
    ncclRemoteError = 6,
    /* The simulator's own: the call is to return garbage, and no error. */
    ncclGaveUp = -1,
} ncclResult_t;

typedef enum {
    ncclInt8,
    ncclUint8,
    ncclInt32,
    ncclUint32,
    ncclInt64,
    ncclUint64,
    ncclFloat16,
    ncclFloat32,
    ncclFloat64,
    ncclBfloat16,
} ncclDataType_t;

typedef enum { ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg } ncclRedOp_t;

typedef struct {
    char name[128];
} ncclUniqueId;

#define RETURN_IF_FAILED(call)         \
    do {                               \
        ncclResult_t result_ = (call); \
        if (result_) return result_;   \
    } while (0)

#define CHUNK_BYTES (256 << 10)
#define EVERY_RANK (-1)

/* What all ranks must agree on. It has no padding, so memcmp can compare it. */
struct collective {
    char name[20];
    ncclDataType_t type;
    ncclRedOp_t op;
    int root;
    size_t count;
};

/* What one rank shows the others in one round. */
struct offer {
    struct collective collective;
    _Alignas(64) char data[CHUNK_BYTES];
};

/* One chunk on its way from one rank to another. It is empty while `bytes` is 0. */
struct mailbox {
    atomic_size_t bytes;
    size_t message_bytes;
    char data[CHUNK_BYTES];
};

/* One rank's part of the shared file. */
struct member {
    _Atomic pid_t pid;
    int gpu;
    atomic_long rounds;
    /* Rounds alternate between two offers, so a rank can write the next while slower ones still read. */
    struct offer offers[2];
    struct mailbox inbox[MAX_GPUS];
};

struct comm {
    ncclUniqueId id;
    int rank, size, gpu;
    int splits;
    long charged_bytes;
    atomic_bool closed;
    struct member *members;
};

static inline size_t smaller(size_t a, size_t b) {
    return a < b ? a : b;
}

#pragma GCC visibility push(hidden)

/* nccl_comm.c */
ncclResult_t fail(ncclResult_t result, const char *format, ...) __attribute__((format(printf, 2, 3)));
ncclResult_t wait_for_peer(struct comm *comm, int peer, double since_s);
ncclResult_t exchange(struct comm *comm, const struct collective *collective, const void *data, size_t bytes);
const void *offered_by(const struct comm *comm, int rank);

/* streams.c */
void block_gpu_until(const atomic_bool *aborted);

/* nccl_group.c */
void count_call(void);

/* nccl_reduce.c */
size_t size_of(ncclDataType_t type);
void reduce_offers(const struct comm *comm, void *result, size_t count, ncclDataType_t type, ncclRedOp_t op);

#pragma GCC visibility pop
