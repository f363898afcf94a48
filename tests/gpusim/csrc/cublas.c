/* cuBLAS and cuBLASLt. Torch allocates their workspaces itself, so doing nothing loses no memory. */
#include "gpusim.h"

#include <stdlib.h>

/* Handles must differ, because torch keeps one workspace for each. */
#define CREATES_HANDLE(name)  \
    int name(void **handle) { \
        *handle = malloc(1);  \
        return 0;             \
    }

#define DESTROYS_HANDLE(name) \
    int name(void *handle) {  \
        free(handle);         \
        return 0;             \
    }

#define READS_DEFAULT_MODE(name)        \
    int name(void *handle, int *mode) { \
        *mode = 0;                      \
        return 0;                       \
    }

CREATES_HANDLE(cublasCreate_v2)
DESTROYS_HANDLE(cublasDestroy_v2)
READS_DEFAULT_MODE(cublasGetMathMode)
READS_DEFAULT_MODE(cublasGetPointerMode_v2)
ALWAYS_SUCCEEDS(cublasSetMathMode)
ALWAYS_SUCCEEDS(cublasSetPointerMode_v2)
ALWAYS_SUCCEEDS(cublasSetSmCountTarget)
ALWAYS_SUCCEEDS(cublasSetStream_v2)
ALWAYS_SUCCEEDS(cublasSetWorkspace_v2)

LAUNCHES_NOTHING(cublasDdot_v2)
LAUNCHES_NOTHING(cublasDgemm_v2)
LAUNCHES_NOTHING(cublasDgemmStridedBatched)
LAUNCHES_NOTHING(cublasDgemv_v2)
LAUNCHES_NOTHING(cublasDotEx)
LAUNCHES_NOTHING(cublasGemmEx)
LAUNCHES_NOTHING(cublasGemmStridedBatchedEx)
LAUNCHES_NOTHING(cublasSdot_v2)
LAUNCHES_NOTHING(cublasSgemm_v2)
LAUNCHES_NOTHING(cublasSgemmEx)
LAUNCHES_NOTHING(cublasSgemmStridedBatched)
LAUNCHES_NOTHING(cublasSgemv_v2)

CREATES_HANDLE(cublasLtMatmulDescCreate)
DESTROYS_HANDLE(cublasLtMatmulDescDestroy)
ALWAYS_SUCCEEDS(cublasLtMatmulDescSetAttribute)

CREATES_HANDLE(cublasLtMatmulPreferenceCreate)
DESTROYS_HANDLE(cublasLtMatmulPreferenceDestroy)
ALWAYS_SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)

CREATES_HANDLE(cublasLtMatrixLayoutCreate)
DESTROYS_HANDLE(cublasLtMatrixLayoutDestroy)
ALWAYS_SUCCEEDS(cublasLtMatrixLayoutSetAttribute)

LAUNCHES_NOTHING(cublasLtMatmul)

/* Torch gives up unless an algorithm is found. It has already zeroed the result. */
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *found) {
    *found = 1;
    return 0;
}
