/* NCCL: groups, and the sends and receives that wait for a group's end. */
#include "nccl_sim.h"

#include <stdlib.h>
#include <string.h>

struct transfer {
    struct comm *comm;
    int peer;
    bool sending;
    char *data;
    size_t bytes, done;
};

static _Thread_local struct {
    int depth;
    bool launched;
    struct transfer *transfers;
    int transfer_count;
} group;

/* Real NCCL turns a whole group into one launch, and launches are what cost latency. */
void count_call(void) {
    gpusim_counters.nccl_calls++;
    if (!group.launched) gpusim_counters.nccl_launches++;
    group.launched = group.depth > 0;
    submit_work();
}

static bool is_finished(const struct transfer *transfer) {
    return transfer->done == transfer->bytes;
}

/* Messages between two ranks arrive in the order they were posted. */
static bool is_first_in_line(const struct transfer *transfer) {
    for (const struct transfer *earlier = group.transfers; earlier < transfer; earlier++) {
        bool same_line = earlier->comm == transfer->comm && earlier->peer == transfer->peer &&
                         earlier->sending == transfer->sending;
        if (same_line && !is_finished(earlier)) return false;
    }
    return true;
}

static void try_send(struct transfer *transfer) {
    struct mailbox *mailbox = &transfer->comm->members[transfer->peer].inbox[transfer->comm->rank];
    if (mailbox->bytes) return;
    size_t bytes = smaller(transfer->bytes - transfer->done, CHUNK_BYTES);
    memcpy(mailbox->data, transfer->data + transfer->done, bytes);
    transfer->done += bytes;
    mailbox->message_bytes = transfer->bytes;
    mailbox->bytes = bytes;
}

static ncclResult_t try_receive(struct transfer *transfer) {
    struct mailbox *mailbox = &transfer->comm->members[transfer->comm->rank].inbox[transfer->peer];
    if (!mailbox->bytes) return ncclSuccess;
    if (mailbox->message_bytes != transfer->bytes) {
        return fail(ncclInvalidUsage, "mismatched sizes: rank %d sent %zu bytes, but rank %d expects %zu",
                    transfer->peer, mailbox->message_bytes, transfer->comm->rank, transfer->bytes);
    }
    memcpy(transfer->data + transfer->done, mailbox->data, mailbox->bytes);
    transfer->done += mailbox->bytes;
    mailbox->bytes = 0;
    return ncclSuccess;
}

/* Transfers advance together, so two ranks that each send before they receive do not deadlock. */
static ncclResult_t finish_transfers(void) {
    double since_s = monotonic_seconds();
    ncclResult_t wait_result = ncclSuccess;
    while (true) {
        const struct transfer *unfinished = NULL;
        bool advanced = false;
        for (int i = 0; i < group.transfer_count; i++) {
            struct transfer *transfer = &group.transfers[i];
            if (is_finished(transfer) || !is_first_in_line(transfer)) continue;
            size_t done_before = transfer->done;
            if (transfer->sending) {
                try_send(transfer);
            } else {
                RETURN_IF_FAILED(try_receive(transfer));
            }
            advanced |= transfer->done > done_before;
            if (!is_finished(transfer)) unfinished = transfer;
        }
        if (!unfinished) return ncclSuccess;
        if (advanced) {
            since_s = monotonic_seconds();
        } else if (wait_result) {
            return wait_result == ncclGaveUp ? ncclSuccess : wait_result;
        }
        wait_result = wait_for_peer(unfinished->comm, unfinished->peer, since_s);
    }
}

ncclResult_t ncclGroupStart(void) {
    group.depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void) {
    if (group.depth == 0) return fail(ncclInvalidUsage, "ncclGroupEnd without ncclGroupStart");
    if (--group.depth > 0) return ncclSuccess;
    ncclResult_t result = finish_transfers();
    free(group.transfers);
    memset(&group, 0, sizeof group);
    return result;
}

static ncclResult_t post(struct transfer transfer) {
    if (transfer.peer < 0 || transfer.peer >= transfer.comm->size) {
        return fail(ncclInvalidArgument, "there is no rank %d", transfer.peer);
    }
    ncclGroupStart();
    count_call();
    group.transfers = reallocarray(group.transfers, group.transfer_count + 1, sizeof transfer);
    group.transfers[group.transfer_count++] = transfer;
    return ncclGroupEnd();
}

ncclResult_t ncclSend(void *data, size_t count, ncclDataType_t type, int peer, struct comm *comm) {
    return post((struct transfer){comm, peer, .sending = true, .data = data, .bytes = count * size_of(type)});
}

ncclResult_t ncclRecv(void *data, size_t count, ncclDataType_t type, int peer, struct comm *comm) {
    return post((struct transfer){comm, peer, .data = data, .bytes = count * size_of(type)});
}
