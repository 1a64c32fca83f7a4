/* NVIDIA's driver_types.h includes a header of this name, which comes with the CUDA compiler and not with torch.
 * These are the markers that it needs from there. Only the alignments mean anything to a C compiler. */
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __attribute__((aligned(n)))
#define __cudart_builtin__
#define __device__
#define __device_builtin__
#define __device_builtin_surface_type__
#define __device_builtin_texture_type__
#define __host__
#define CUDARTAPI
