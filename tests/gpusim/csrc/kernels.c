/* Kernel registration and launches. No kernel runs, so most arguments are left undeclared. */
#include "gpusim.h"

/* Callers only check that a handle is not NULL. */
static void *placeholder;

void **__cudaRegisterFatBinary(void) {
    return &placeholder;
}

ALWAYS_SUCCEEDS(__cudaRegisterFatBinaryEnd)
ALWAYS_SUCCEEDS(__cudaRegisterFunction)
ALWAYS_SUCCEEDS(__cudaRegisterVar)
ALWAYS_SUCCEEDS(__cudaUnregisterFatBinary)

ALWAYS_SUCCEEDS(__cudaPushCallConfiguration)
ALWAYS_SUCCEEDS(__cudaPopCallConfiguration)
ALWAYS_SUCCEEDS(cudaFuncSetAttribute)

ALWAYS_SUCCEEDS(cuLogsRegisterCallback)
ALWAYS_SUCCEEDS(cuLogsUnregisterCallback)

LAUNCHES_NOTHING(__cudaLaunchKernel)
LAUNCHES_NOTHING(cudaLaunchKernel)
LAUNCHES_NOTHING(cudaLaunchKernelExC)
LAUNCHES_NOTHING(cuLaunchKernel)

static int give_placeholder(void **handle) {
    *handle = &placeholder;
    return cudaSuccess;
}

int __cudaGetKernel(void **kernel) {
    return give_placeholder(kernel);
}

int cuModuleLoadData(void **module) {
    return give_placeholder(module);
}

int cuModuleGetFunction(void **function) {
    return give_placeholder(function);
}

/* Torch divides by these figures when it chooses a launch's shape. */
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
    *attributes = (struct cudaFuncAttributes){
        .binaryVersion = 80,
        .ptxVersion = 80,
        .maxThreadsPerBlock = 1024,
        .numRegs = 32,
    };
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) {
    *blocks = 2;
    return cudaSuccess;
}
