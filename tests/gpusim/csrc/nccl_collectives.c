/* NCCL: the collectives, as chunked rounds. Each one's last argument, the stream, is left undeclared. */
#include "nccl_sim.h"

#include <string.h>

static size_t bytes_of(const struct collective *call) {
    return call->count * size_of(call->type);
}

/* Reduces every rank's `input` into `output`, which is NULL on ranks that want no result. */
static ncclResult_t reduce(struct comm *comm, const struct collective *call, const char *input,
                           char *output) {
    if (call->type > ncclBfloat16 || call->op > ncclAvg) {
        return fail(ncclInvalidArgument, "type %d with op %d is not simulated", call->type, call->op);
    }
    for (size_t done = 0; done < bytes_of(call); done += CHUNK_BYTES) {
        size_t bytes = smaller(bytes_of(call) - done, CHUNK_BYTES);
        RETURN_IF_FAILED(exchange(comm, call, input + done, bytes));
        if (output) reduce_offers(comm, output + done, bytes / size_of(call->type), call->type, call->op);
    }
    return ncclSuccess;
}

/* Lays every rank's `input` end to end in `output`, which is NULL on ranks that want no result. */
static ncclResult_t gather(struct comm *comm, const struct collective *call, const char *input,
                           char *output) {
    for (size_t done = 0; done < bytes_of(call); done += CHUNK_BYTES) {
        size_t bytes = smaller(bytes_of(call) - done, CHUNK_BYTES);
        RETURN_IF_FAILED(exchange(comm, call, input + done, bytes));
        for (int peer = 0; output && peer < comm->size; peer++) {
            memcpy(output + peer * bytes_of(call) + done, offered_by(comm, peer), bytes);
        }
    }
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void *input, void *output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, struct comm *comm) {
    count_call();
    struct collective call = {"AllReduce", type, op, EVERY_RANK, count};
    return reduce(comm, &call, input, output);
}

ncclResult_t ncclReduce(const void *input, void *output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                        int root, struct comm *comm) {
    count_call();
    struct collective call = {"Reduce", type, op, root, count};
    return reduce(comm, &call, input, comm->rank == root ? output : NULL);
}

ncclResult_t ncclReduceScatter(const char *input, void *output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, struct comm *comm) {
    count_call();
    struct collective call = {"ReduceScatter", type, op, EVERY_RANK, count};
    for (int owner = 0; owner < comm->size; owner++) {
        const char *part = input + owner * bytes_of(&call);
        RETURN_IF_FAILED(reduce(comm, &call, part, comm->rank == owner ? output : NULL));
    }
    return ncclSuccess;
}

ncclResult_t ncclAllGather(const void *input, void *output, size_t count, ncclDataType_t type,
                           struct comm *comm) {
    count_call();
    struct collective call = {"AllGather", type, .root = EVERY_RANK, .count = count};
    return gather(comm, &call, input, output);
}

ncclResult_t ncclGather(const void *input, void *output, size_t count, ncclDataType_t type, int root,
                        struct comm *comm) {
    count_call();
    struct collective call = {"Gather", type, .root = root, .count = count};
    return gather(comm, &call, input, comm->rank == root ? output : NULL);
}

ncclResult_t ncclAlltoAll(const char *input, void *output, size_t count, ncclDataType_t type,
                          struct comm *comm) {
    count_call();
    struct collective call = {"AlltoAll", type, .root = EVERY_RANK, .count = count};
    for (int owner = 0; owner < comm->size; owner++) {
        const char *part = input + owner * bytes_of(&call);
        RETURN_IF_FAILED(gather(comm, &call, part, comm->rank == owner ? output : NULL));
    }
    return ncclSuccess;
}

ncclResult_t ncclBroadcast(const char *input, char *output, size_t count, ncclDataType_t type, int root,
                           struct comm *comm) {
    count_call();
    struct collective call = {"Broadcast", type, .root = root, .count = count};
    for (size_t done = 0; done < bytes_of(&call); done += CHUNK_BYTES) {
        size_t bytes = smaller(bytes_of(&call) - done, CHUNK_BYTES);
        RETURN_IF_FAILED(exchange(comm, &call, comm->rank == root ? input + done : NULL, bytes));
        memcpy(output + done, offered_by(comm, root), bytes);
    }
    return ncclSuccess;
}

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, struct comm *comm) {
    return ncclBroadcast(buffer, buffer, count, type, root, comm);
}
