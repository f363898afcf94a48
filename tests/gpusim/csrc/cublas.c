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

ALWAYS_SUCCEEDS(cublasDdot_v2)
ALWAYS_SUCCEEDS(cublasDgemm_v2)
ALWAYS_SUCCEEDS(cublasDgemmStridedBatched)
ALWAYS_SUCCEEDS(cublasDgemv_v2)
ALWAYS_SUCCEEDS(cublasDotEx)
ALWAYS_SUCCEEDS(cublasGemmEx)
ALWAYS_SUCCEEDS(cublasGemmStridedBatchedEx)
ALWAYS_SUCCEEDS(cublasSdot_v2)
ALWAYS_SUCCEEDS(cublasSgemm_v2)
ALWAYS_SUCCEEDS(cublasSgemmEx)
ALWAYS_SUCCEEDS(cublasSgemmStridedBatched)
ALWAYS_SUCCEEDS(cublasSgemv_v2)

CREATES_HANDLE(cublasLtMatmulDescCreate)
DESTROYS_HANDLE(cublasLtMatmulDescDestroy)
ALWAYS_SUCCEEDS(cublasLtMatmulDescSetAttribute)

CREATES_HANDLE(cublasLtMatmulPreferenceCreate)
DESTROYS_HANDLE(cublasLtMatmulPreferenceDestroy)
ALWAYS_SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)

CREATES_HANDLE(cublasLtMatrixLayoutCreate)
DESTROYS_HANDLE(cublasLtMatrixLayoutDestroy)
ALWAYS_SUCCEEDS(cublasLtMatrixLayoutSetAttribute)

ALWAYS_SUCCEEDS(cublasLtMatmul)

/* Torch gives up unless an algorithm is found. It has already zeroed the result. */
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *found) {
    *found = 1;
    return 0;
}
