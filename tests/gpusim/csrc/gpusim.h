/* What the parts of the simulator share.
 *
 * A "device" is CUDA's ordinal, which CUDA_VISIBLE_DEVICES decides. A "gpu" is the index on the
 * machine, which NVML and the ledger use.
 */
#pragma once

#include <driver_types.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#define MIB (1L << 20)
#define MAX_GPUS 16
#define MAX_PROCESSES 128
#define GPU_NAME "Simulated GPU"
#define CUDA_DRIVER_VERSION 13000
#define SEGMENT_ALIGNMENT (2 * MIB)

/* Defines an entry point that ignores its arguments. Success is 0 in every library we stand in for. */
#define ALWAYS_SUCCEEDS(name) \
    int name(void) { return 0; }

/* Defines an entry point that ignores its arguments, and counts as one kernel. */
#define LAUNCHES_NOTHING(name) \
    int name(void) { return launch_kernel(); }

/* process.c */
struct counters {
    atomic_long syncs;
    atomic_long nccl_launches;
    atomic_long nccl_calls;
    atomic_long mallocs;
    atomic_long kernels;
};
extern struct counters gpusim_counters;

/* A preloaded library's names replace everyone else's, so the internal ones stay hidden. */
#pragma GCC visibility push(hidden)

long setting(const char *name, long fallback);
int open_state_file(const char *name);
bool process_is_alive(pid_t pid);
double monotonic_seconds(void);
_Noreturn void die(const char *what);

/* ledger.c */
struct account {
    pid_t pid;
    long bytes[MAX_GPUS];
};
struct ledger {
    struct account accounts[MAX_PROCESSES];
};

long gpu_capacity(void);
long gpu_bytes_used(int gpu);
bool ledger_charge(int gpu, long bytes);
void ledger_refund(int gpu, long bytes);
void ledger_read(struct ledger *ledger);

/* devices.c */
int gpu_count(void);
int gpu_of(int device);
int current_device(void);
bool has_context(int device);
cudaError_t ensure_context(int device);
cudaError_t remember_error(cudaError_t error);

/* Each byte of a GPU's UUID is this, except the last, which is the GPU's index. */
#define UUID_FILLER 0xab
#define UUID_FORMAT "abababab-abab-abab-abab-ababababab%02x"

/* streams.c */
cudaError_t submit_work(void);
cudaError_t launch_kernel(void);
void wait_for_copy(void);

#pragma GCC visibility pop
