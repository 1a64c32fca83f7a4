/* A stand-in for the CUDA 13 runtime and driver, so that the CUDA build of torch runs without a GPU.
 *
 * It is loaded with LD_PRELOAD, so torch's calls reach these functions instead of NVIDIA's. All of torch above them
 * is real: its allocators, its streams and events, its checks after a fork, and its sharing between processes.
 *
 * Modelled:
 *   - two GPUs, a current one for each thread, and a context on each GPU from its first use;
 *   - the driver, which starts at the first call and refuses every call in a process forked after that;
 *   - device memory, which the host cannot read through its pointer, and which another process can open;
 *   - pinned memory, as far as telling it from other memory goes;
 *   - copies, which move the bytes.
 *
 * Not modelled:
 *   - kernels. They do nothing, so only copies give a tensor on a GPU its values;
 *   - time. A copy is done when its call returns and every event is complete, so no race and no speed can be seen;
 *   - running out of memory, CUDA graphs, and libraries such as cuBLAS, cuDNN and NCCL.
 *
 * A function that is missing here goes to NVIDIA's runtime, which fails for want of a driver.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "driver_types.h"

#define GPU_COUNT 2
#define GPU_BYTES (8L << 30)
#define CUDA_VERSION 13000

/* ---- The driver and the contexts ---- */

static pid_t driver_owner; /* the process that started the driver, or 0 */
static bool has_context[GPU_COUNT];
static _Thread_local int current_gpu;

/* Starts the driver if need be. False in a child of the process that started it. */
static bool start_driver(void) {
    if (driver_owner == 0) {
        driver_owner = getpid();
    }
    return driver_owner == getpid();
}

/* Every call of the runtime begins with one of these two. The second also makes a context on the current GPU. */
#define REQUIRE_DRIVER()                         \
    do {                                         \
        if (!start_driver()) {                   \
            return cudaErrorInitializationError; \
        }                                        \
    } while (0)

#define REQUIRE_CONTEXT()                \
    do {                                 \
        REQUIRE_DRIVER();                \
        has_context[current_gpu] = true; \
    } while (0)

cudaError_t cudaDriverGetVersion(int *version) {
    *version = CUDA_VERSION;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) {
    *version = CUDA_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetLastError(void) {
    return cudaSuccess;
}

cudaError_t cudaPeekAtLastError(void) {
    return cudaSuccess;
}

/* ---- Devices ---- */

cudaError_t cudaGetDeviceCount(int *count) {
    REQUIRE_DRIVER();
    *count = GPU_COUNT;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *gpu) {
    REQUIRE_DRIVER();
    *gpu = current_gpu;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int gpu) {
    REQUIRE_DRIVER();
    if (gpu < 0 || gpu >= GPU_COUNT) {
        return cudaErrorInvalidDevice;
    }
    current_gpu = gpu;
    has_context[gpu] = true;
    return cudaSuccess;
}

/* The limits are those that torch reads to plan a kernel's launch. */
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int gpu) {
    REQUIRE_DRIVER();
    *properties = (struct cudaDeviceProp){
        .name = "Stand-in",
        .major = 9,
        .totalGlobalMem = GPU_BYTES,
        .warpSize = 32,
        .multiProcessorCount = 8,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048,
        .sharedMemPerBlock = 48 << 10,
        .maxGridSize = {65535, 65535, 65535},
        .maxThreadsDim = {1024, 1024, 1024},
    };
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can_access, int gpu, int peer) {
    REQUIRE_DRIVER();
    *can_access = 0;
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) {
    REQUIRE_CONTEXT();
    return cudaSuccess;
}

/* ---- Memory ---- */

#define MOST_BLOCKS 8192
#define PINNED_ON_HOST (-1)

/* One allocation. Its bytes lie in an anonymous file, so that another process can open them. */
struct block {
    char *_Atomic address; /* the pointer that the caller has, or NULL once the block is freed */
    char *bytes;           /* where the file is mapped. For pinned memory, this is the address */
    size_t size;
    int file;
    int gpu; /* or PINNED_ON_HOST */
};

/* Entries are never reused, so threads need no lock, and a fork can inherit none. */
static struct block blocks[MOST_BLOCKS];
static atomic_int block_count;

static struct block *find_block(const void *pointer) {
    const char *wanted = pointer;
    for (int index = 0; index < block_count && index < MOST_BLOCKS; index++) {
        const char *address = blocks[index].address;
        if (address != NULL && wanted >= address && wanted < address + blocks[index].size) {
            return &blocks[index];
        }
    }
    return NULL;
}

/* Makes a block of the file, and takes the file over. */
static cudaError_t add_block(void **pointer, int file, size_t size, int gpu) {
    int index = block_count++;
    char *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    char *address = bytes;
    if (gpu != PINNED_ON_HOST) {
        /* As with a GPU, the host crashes if it reads through this pointer. */
        address = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    }
    if (index >= MOST_BLOCKS || bytes == MAP_FAILED || address == MAP_FAILED) {
        fprintf(stderr, "The CUDA stand-in cannot make block %d, of %zu bytes.\n", index, size);
        abort();
    }
    blocks[index].bytes = bytes;
    blocks[index].size = size;
    blocks[index].file = file;
    blocks[index].gpu = gpu;
    blocks[index].address = address; /* last, since other threads can find the block from now on */
    *pointer = address;
    return cudaSuccess;
}

static cudaError_t allocate(void **pointer, size_t size, int gpu) {
    int file = memfd_create("cuda-stand-in", MFD_CLOEXEC);
    if (file < 0 || ftruncate(file, size) != 0) {
        return cudaErrorMemoryAllocation;
    }
    return add_block(pointer, file, size, gpu);
}

static cudaError_t release(void *pointer) {
    struct block *block = find_block(pointer);
    if (block == NULL) {
        return pointer == NULL ? cudaSuccess : cudaErrorInvalidValue;
    }
    block->address = NULL;
    munmap(block->bytes, block->size);
    if (block->gpu != PINNED_ON_HOST) {
        munmap(pointer, block->size);
    }
    close(block->file);
    return cudaSuccess;
}

/* Where the host can reach the bytes behind a pointer of any kind. */
static void *bytes_at(const void *pointer) {
    struct block *block = find_block(pointer);
    if (block == NULL) {
        return (void *)pointer;
    }
    return block->bytes + ((const char *)pointer - block->address);
}

cudaError_t cudaMalloc(void **pointer, size_t size) {
    REQUIRE_CONTEXT();
    return allocate(pointer, size, current_gpu);
}

cudaError_t cudaFree(void *pointer) {
    REQUIRE_CONTEXT();
    return release(pointer);
}

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) {
    REQUIRE_CONTEXT();
    return allocate(pointer, size, PINNED_ON_HOST);
}

cudaError_t cudaFreeHost(void *pointer) {
    REQUIRE_DRIVER();
    return release(pointer);
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    REQUIRE_CONTEXT();
    *free_bytes = GPU_BYTES;
    *total_bytes = GPU_BYTES;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
    REQUIRE_DRIVER();
    struct block *block = find_block(pointer);
    memset(attributes, 0, sizeof *attributes);
    if (block == NULL) {
        attributes->type = cudaMemoryTypeUnregistered;
    } else if (block->gpu == PINNED_ON_HOST) {
        attributes->type = cudaMemoryTypeHost;
    } else {
        attributes->type = cudaMemoryTypeDevice;
        attributes->device = block->gpu;
    }
    return cudaSuccess;
}

/* ---- Copies: each is done at once, whatever its stream ---- */

cudaError_t cudaMemcpy(void *target, const void *source, size_t size, enum cudaMemcpyKind kind) {
    REQUIRE_CONTEXT();
    memmove(bytes_at(target), bytes_at(source), size);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    return cudaMemcpy(target, source, size, kind);
}

cudaError_t cudaMemcpyPeerAsync(void *target, int target_gpu, const void *source, int source_gpu, size_t size,
                                cudaStream_t stream) {
    return cudaMemcpy(target, source, size, cudaMemcpyDeviceToDevice);
}

cudaError_t cudaMemsetAsync(void *target, int value, size_t size, cudaStream_t stream) {
    REQUIRE_CONTEXT();
    memset(bytes_at(target), value, size);
    return cudaSuccess;
}

/* ---- Streams: each is only an address of its own, and is always idle ---- */

/* torch tells its own streams from others by the low bits of their addresses, which must be zero. */
#define STREAM_ALIGNMENT 64

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    REQUIRE_DRIVER();
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    REQUIRE_CONTEXT();
    *stream = aligned_alloc(STREAM_ALIGNMENT, STREAM_ALIGNMENT);
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    REQUIRE_CONTEXT();
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    REQUIRE_CONTEXT();
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    REQUIRE_CONTEXT();
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    REQUIRE_CONTEXT();
    *status = cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

/* Its further arguments describe a capture, and there never is one. */
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    return cudaSuccess;
}

/* ---- Events: each is only an address of its own, and is always complete ---- */

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    REQUIRE_CONTEXT();
    *event = malloc(1);
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    REQUIRE_DRIVER();
    free(event);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    REQUIRE_CONTEXT();
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    REQUIRE_DRIVER();
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    REQUIRE_DRIVER();
    return cudaSuccess;
}

/* ---- Kernels: a launch succeeds and does nothing, so its arguments are left out ---- */

cudaError_t cudaLaunchKernel(void) {
    REQUIRE_CONTEXT();
    return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(void) {
    return cudaLaunchKernel();
}

/* The CUDA compiler turns the <<<...>>> of a launch into calls of the next four. */

cudaError_t __cudaPushCallConfiguration(void) {
    return cudaSuccess;
}

cudaError_t __cudaPopCallConfiguration(void) {
    return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void **kernel, const void *function) {
    *kernel = function;
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(void) {
    return cudaLaunchKernel();
}

/* ---- Sharing with another process ---- */

/* What the 64 opaque bytes of a cudaIpcMemHandle_t hold here. */
struct shared_block {
    size_t size;
    pid_t process;
    int file;
};

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *pointer) {
    REQUIRE_CONTEXT();
    struct block *block = find_block(pointer);
    if (block == NULL) {
        return cudaErrorInvalidValue;
    }
    struct shared_block shared = {.size = block->size, .process = getpid(), .file = block->file};
    memset(handle, 0, sizeof *handle);
    memcpy(handle, &shared, sizeof shared);
    return cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void **pointer, cudaIpcMemHandle_t handle, unsigned flags) {
    REQUIRE_CONTEXT();
    struct shared_block shared;
    memcpy(&shared, &handle, sizeof shared);
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", shared.process, shared.file);
    int file = open(path, O_RDWR | O_CLOEXEC);
    if (file < 0) {
        return cudaErrorInvalidResourceHandle;
    }
    return add_block(pointer, file, shared.size, current_gpu);
}

cudaError_t cudaIpcCloseMemHandle(void *pointer) {
    REQUIRE_DRIVER();
    return release(pointer);
}

cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t *handle, cudaEvent_t event) {
    REQUIRE_CONTEXT();
    memset(handle, 0, sizeof *handle);
    return cudaSuccess;
}

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t *event, cudaIpcEventHandle_t handle) {
    return cudaEventCreateWithFlags(event, 0);
}

/* ---- The driver's own interface, libcuda.so.1. Of these, only cuInit starts the driver ---- */

enum driver_result {
    DRIVER_SUCCESS = 0,
    DRIVER_NOT_INITIALIZED = 3,
    DRIVER_NOT_SUPPORTED = 801,
};

enum driver_result cuInit(unsigned flags) {
    return start_driver() ? DRIVER_SUCCESS : DRIVER_NOT_INITIALIZED;
}

enum driver_result cuDeviceGetCount(int *count) {
    if (driver_owner != getpid()) {
        return DRIVER_NOT_INITIALIZED;
    }
    *count = GPU_COUNT;
    return DRIVER_SUCCESS;
}

enum driver_result cuDevicePrimaryCtxGetState(int gpu, unsigned *flags, int *is_active) {
    *flags = 0;
    *is_active = driver_owner == getpid() && has_context[gpu];
    return DRIVER_SUCCESS;
}

enum driver_result cuCtxGetCurrent(void **context) {
    *context = has_context[current_gpu] ? &has_context[current_gpu] : NULL;
    return DRIVER_SUCCESS;
}

static enum driver_result not_supported(void) {
    return DRIVER_NOT_SUPPORTED;
}

/* torch looks up many of the driver's functions at once, and fails unless it finds them all. */
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *result) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (*function == NULL) {
        *function = not_supported;
    }
    if (result != NULL) {
        *result = cudaDriverEntryPointSuccess;
    }
    return cudaSuccess;
}

/* ---- NVML, libnvidia-ml.so.1, with which torch counts GPUs without starting the driver ---- */

#define NVML_SUCCESS 0

int nvmlInit(void) {
    return NVML_SUCCESS;
}

int nvmlInit_v2(void) {
    return NVML_SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = GPU_COUNT;
    return NVML_SUCCESS;
}
