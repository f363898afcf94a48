/* NCCL: the arithmetic of reductions. Every rank combines in rank order, so all get the same bits. */
#include "nccl_sim.h"

#include <math.h>
#include <string.h>

size_t size_of(ncclDataType_t type) {
    switch (type) {
    case ncclInt64:
    case ncclUint64:
    case ncclFloat64: return 8;
    case ncclInt32:
    case ncclUint32:
    case ncclFloat32: return 4;
    case ncclFloat16:
    case ncclBfloat16: return 2;
    default: return 1;
    }
}

static float from_bfloat16(uint16_t value) {
    uint32_t bits = (uint32_t)value << 16;
    float result;
    memcpy(&result, &bits, sizeof result);
    return result;
}

static uint16_t to_bfloat16(float value) {
    const uint16_t quiet_nan = 0x7fc0;
    if (isnan(value)) return quiet_nan;
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    uint32_t tie_to_even = (bits >> 16) & 1;
    return (bits + 0x7fff + tie_to_even) >> 16;
}

#define AS_IS(value) (value)

#define DEFINE_REDUCTION(name, Stored, Computed, load, store)                                       \
    static inline __attribute__((always_inline)) void name##_loop(                                  \
        const Stored **inputs, int ranks, Stored *restrict result, size_t count, int op) {          \
        for (size_t i = 0; i < count; i++) {                                                        \
            Computed total = load(inputs[0][i]);                                                    \
            for (int rank = 1; rank < ranks; rank++) {                                              \
                Computed next = load(inputs[rank][i]);                                              \
                if (op == ncclSum || op == ncclAvg) total += next;                                  \
                if (op == ncclProd) total *= next;                                                  \
                if (op == ncclMax && next > total) total = next;                                    \
                if (op == ncclMin && next < total) total = next;                                    \
            }                                                                                       \
            result[i] = store(op == ncclAvg ? total / ranks : total);                               \
        }                                                                                           \
    }                                                                                               \
    static void name(const void **offers, int ranks, Stored *result, size_t count, int op) {        \
        const Stored *inputs[MAX_GPUS];                                                             \
        for (int rank = 0; rank < MAX_GPUS; rank++) inputs[rank] = offers[rank];                    \
        /* Constants let the compiler vectorise the two usual cases. */                             \
        if (ranks == 2 && op == ncclSum) name##_loop(inputs, 2, result, count, ncclSum);            \
        else if (ranks == 2 && op == ncclAvg) name##_loop(inputs, 2, result, count, ncclAvg);       \
        else name##_loop(inputs, ranks, result, count, op);                                         \
    }

DEFINE_REDUCTION(reduce_int8, int8_t, int8_t, AS_IS, AS_IS)
DEFINE_REDUCTION(reduce_uint8, uint8_t, uint8_t, AS_IS, AS_IS)
DEFINE_REDUCTION(reduce_int32, int32_t, int32_t, AS_IS, AS_IS)
DEFINE_REDUCTION(reduce_uint32, uint32_t, uint32_t, AS_IS, AS_IS)
DEFINE_REDUCTION(reduce_int64, int64_t, int64_t, AS_IS, AS_IS)
DEFINE_REDUCTION(reduce_uint64, uint64_t, uint64_t, AS_IS, AS_IS)
DEFINE_REDUCTION(reduce_float16, _Float16, float, AS_IS, AS_IS)
DEFINE_REDUCTION(reduce_float32, float, float, AS_IS, AS_IS)
DEFINE_REDUCTION(reduce_float64, double, double, AS_IS, AS_IS)
DEFINE_REDUCTION(reduce_bfloat16, uint16_t, float, from_bfloat16, to_bfloat16)

void reduce_offers(const struct comm *comm, void *result, size_t count, ncclDataType_t type, ncclRedOp_t op) {
    const void *inputs[MAX_GPUS] = {0};
    int ranks = comm->size;
    for (int rank = 0; rank < ranks; rank++) inputs[rank] = offered_by(comm, rank);

    switch (type) {
    case ncclInt8: reduce_int8(inputs, ranks, result, count, op); break;
    case ncclUint8: reduce_uint8(inputs, ranks, result, count, op); break;
    case ncclInt32: reduce_int32(inputs, ranks, result, count, op); break;
    case ncclUint32: reduce_uint32(inputs, ranks, result, count, op); break;
    case ncclInt64: reduce_int64(inputs, ranks, result, count, op); break;
    case ncclUint64: reduce_uint64(inputs, ranks, result, count, op); break;
    case ncclFloat16: reduce_float16(inputs, ranks, result, count, op); break;
    case ncclFloat32: reduce_float32(inputs, ranks, result, count, op); break;
    case ncclFloat64: reduce_float64(inputs, ranks, result, count, op); break;
    case ncclBfloat16: reduce_bfloat16(inputs, ranks, result, count, op); break;
    }
}
