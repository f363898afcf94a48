/* The CUDA runtime's headers include this file, but only the compiler's package ships it.
 * Its annotations matter to nvcc alone, except for alignment. */
#pragma once

#define CUDARTAPI
#define __cudart_builtin__
#define __device__
#define __device_builtin__
#define __host__

#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_align__(bytes) __align__(bytes)
