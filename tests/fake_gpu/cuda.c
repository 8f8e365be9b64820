// The fake libcuda: the calls of tilefarm's workers and of IREE's runtime, with cuda.h's rules.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "card.h"

enum { DEFAULT_SHARED = 48 << 10, CONTEXT_IS_DESTROYED = 709 };
const char WEDGED_KNOB[] = "FAKE_CUDA_WEDGED";

static char primary;  // Its address is the one context.
static __thread void *stack[16];
static __thread int depth;

static const char *chip(void) { return text_knob("FAKE_CUDA_CHIP", "sm_90"); }
static int capability(void) { return atoi(chip() + strlen("sm_")); }
static int version(void) { return knob("FAKE_CUDA_VERSION", 13000); }

// From the table of compute capabilities in the CUDA programming guide.
static int most_shared(void) {
  switch (capability()) {
    case 75: return 64 << 10;
    case 80: case 87: return 163 << 10;
    case 90: case 100: case 103: case 110: return 227 << 10;
  }
  return 99 << 10;
}

static int context(void) {
  TRY(card_device(0));
  REQUIRE(stack[depth], INVALID_CONTEXT);
  return card_active() ? OK : CONTEXT_IS_DESTROYED;
}
#define IN_CONTEXT(call) { TRY(context()); return call; }

API int cuGetErrorName(int code, const char **out) {
#define NAME(number, name) case number: *out = "CUDA_ERROR_" #name; return OK;
  switch (code) {
    NAME(1, INVALID_VALUE) NAME(2, OUT_OF_MEMORY) NAME(3, NOT_INITIALIZED)
    NAME(46, DEVICE_UNAVAILABLE) NAME(100, NO_DEVICE) NAME(101, INVALID_DEVICE)
    NAME(200, INVALID_IMAGE) NAME(201, INVALID_CONTEXT) NAME(209, NO_BINARY_FOR_GPU)
    NAME(218, INVALID_PTX) NAME(222, UNSUPPORTED_PTX_VERSION) NAME(400, INVALID_HANDLE)
    NAME(500, NOT_FOUND) NAME(600, NOT_READY) NAME(700, ILLEGAL_ADDRESS)
    NAME(701, LAUNCH_OUT_OF_RESOURCES) NAME(709, CONTEXT_IS_DESTROYED)
    NAME(712, HOST_MEMORY_ALREADY_REGISTERED) NAME(713, HOST_MEMORY_NOT_REGISTERED)
    NAME(716, MISALIGNED_ADDRESS) NAME(719, LAUNCH_FAILED) NAME(801, NOT_SUPPORTED)
    NAME(912, INVALID_CLUSTER_SIZE) NAME(999, UNKNOWN)
    case OK: *out = "CUDA_SUCCESS"; return OK;
  }
  *out = NULL;
  return INVALID_VALUE;
}
API int cuGetErrorString(int code, const char **out) { return cuGetErrorName(code, out); }

// Devices and contexts

API int cuInit(unsigned flags) { return flags ? INVALID_VALUE : card_init("CUDA_VISIBLE_DEVICES"); }
API int cuDriverGetVersion(int *out) { *out = version(); return OK; }
API int cuDeviceGetCount(int *out) { *out = 1; return card_device(0); }
API int cuDeviceGet(int *out, int ordinal) { *out = ordinal; return card_device(ordinal); }

API int cuDeviceGetName(char *out, int room, int device) {
  TRY(card_device(device));
  return card_name(out, room, "NVIDIA");
}

API int cuDeviceGetUuid_v2(char *out, int device) {
  memset(out, 0, 16);
  out[15] = card_number();
  return card_device(device);
}

API int cuDeviceTotalMem_v2(size_t *out, int device) {
  size_t available;
  TRY(card_device(device));
  return card_memory(&available, out);
}

API int cuDeviceGetAttribute(int *out, int which, int device) {
  TRY(card_device(device));
  switch (which) {
    case 1: case 2: case 3: *out = MOST_THREADS; break;  // per block, and along x and y
    case 4: *out = 64; break;
    case 5: *out = INT32_MAX; break;  // the grid
    case 6: case 7: *out = 65535; break;
    case 8: *out = DEFAULT_SHARED; break;
    case 10: *out = 32; break;  // the warp
    case 12: case 82: *out = REGISTERS; break;
    case 16: *out = knob("FAKE_GPU_UNITS", 132); break;
    case 20: *out = text_knob("FAKE_GPU_EXCLUSIVE", NULL) ? 3 : 0; break;  // the compute mode
    case 38: *out = 50 << 20; break;  // L2
    case 39: *out = 2048; break;  // threads per multiprocessor
    case 75: *out = capability() / 10; break;
    case 76: *out = capability() % 10; break;
    case 81: *out = most_shared() + 1024; break;  // per multiprocessor
    case 97: *out = most_shared(); break;
    case 19: case 41: case 83: case 89: case 115: *out = 1; break;  // mapped, managed, pools
    case 120: *out = capability() >= 90; break;  // clusters
    default: *out = 0; return which > 0 && which < 150 ? OK : INVALID_VALUE;
  }
  return OK;
}

API int cuDevicePrimaryCtxRetain(void **out, int device) {
  TRY(card_device(device));
  *out = &primary;
  return card_retain();
}
API int cuDevicePrimaryCtxRelease_v2(int device) { TRY(card_device(device)); return card_release(false); }
API int cuDevicePrimaryCtxReset_v2(int device) { TRY(card_device(device)); return card_release(true); }

API int cuCtxSetCurrent(void *wanted) {
  REQUIRE(!wanted || wanted == &primary, INVALID_CONTEXT);
  stack[depth] = wanted;
  return OK;
}
API int cuCtxGetCurrent(void **out) { *out = stack[depth]; return OK; }
API int cuCtxPushCurrent_v2(void *wanted) { REQUIRE(depth < 15, INVALID_VALUE); depth++; return cuCtxSetCurrent(wanted); }
API int cuCtxPopCurrent_v2(void **out) {
  REQUIRE(depth, INVALID_CONTEXT);
  if (out) *out = stack[depth];
  depth--;
  return OK;
}
API int cuCtxSynchronize(void) IN_CONTEXT(card_synchronize(NULL))

// Memory

API int cuMemGetInfo_v2(size_t *available, size_t *total) IN_CONTEXT(card_memory(available, total))
API int cuMemAlloc_v2(void **out, size_t size) IN_CONTEXT(card_allocate(out, size, DEVICE))
API int cuMemAllocManaged(void **out, size_t size, unsigned flags) IN_CONTEXT(card_allocate(out, size, MANAGED))
API int cuMemHostAlloc(void **out, size_t size, unsigned flags) IN_CONTEXT(card_allocate(out, size, PINNED))
API int cuMemFree_v2(void *address) { return card_free(address, true); }
API int cuMemFreeHost(void *address) { return card_free(address, true); }
API int cuMemHostRegister_v2(void *address, size_t size, unsigned flags) IN_CONTEXT(card_register(address, size))
API int cuMemHostUnregister(void *address) { return card_unregister(address); }
API int cuMemHostGetDevicePointer_v2(void **out, void *host, unsigned flags) IN_CONTEXT(card_mapped(out, host))
API int cuMemPrefetchAsync(void *address, size_t size, int device, Handle *stream) { return card_within(address, size); }

API int cuMemPoolCreate(Handle **out, void *properties) { return card_create(out, POOL, 0); }
API int cuMemPoolDestroy(Handle *pool) { return card_destroy(pool, POOL); }
API int cuMemPoolSetAttribute(Handle *pool, int which, void *value) { return card_check(pool, POOL); }
API int cuMemPoolGetAttribute(Handle *pool, int which, uint64_t *out) { *out = 0; return card_check(pool, POOL); }
API int cuMemPoolTrimTo(Handle *pool, size_t kept) { return card_check(pool, POOL); }
API int cuMemFreeAsync(void *address, Handle *stream) { return card_free(address, false); }
API int cuMemAllocFromPoolAsync(void **out, size_t size, Handle *pool, Handle *stream) {
  TRY(card_check(pool, POOL));
  return card_allocate(out, size, DEVICE);
}

API int cuMemcpyAsync(void *to, void *from, size_t size, Handle *stream) { return card_copy(to, from, size, stream); }
API int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t size, Handle *stream) {
  if (size) TRY(card_within(to, size));
  return card_copy(to, from, size, stream);
}
API int cuMemcpyDtoDAsync_v2(void *to, void *from, size_t size, Handle *stream) {
  if (size) TRY(card_within(from, size));
  return cuMemcpyHtoDAsync_v2(to, from, size, stream);
}
API int cuMemcpyHtoD_v2(void *to, void *from, size_t size) {
  TRY(context());
  TRY(card_synchronize(NULL));
  return cuMemcpyHtoDAsync_v2(to, from, size, NULL);
}
API int cuMemcpyDtoH_v2(void *to, void *from, size_t size) {
  TRY(context());
  if (size) TRY(card_within(from, size));
  TRY(card_copy(to, from, size, NULL));
  return card_synchronize(NULL);
}
API int cuMemsetD8Async(void *to, uint8_t value, size_t n, Handle *stream) { return card_fill(to, value, 1, n, stream); }
API int cuMemsetD16Async(void *to, uint16_t value, size_t n, Handle *stream) { return card_fill(to, value, 2, n, stream); }
API int cuMemsetD32Async(void *to, uint32_t value, size_t n, Handle *stream) { return card_fill(to, value, 4, n, stream); }

// Modules and launches

API int cuModuleLoadData(Handle **out, void *image) IN_CONTEXT(card_load(out, image, chip(), version()))
API int cuModuleUnload(Handle *module) { return card_destroy(module, MODULE); }

API int cuModuleLoadDataEx(Handle **out, void *image, unsigned count, int *options, void **values) {
  enum { INFO_LOG = 3, ERROR_LOG = 5, ERROR_LOG_BYTES = 6 };
  char *log = NULL;
  size_t room = 0;
  REQUIRE(!count || (options && values), INVALID_VALUE);
  for (unsigned i = 0; i < count; i++) {
    if (options[i] == INFO_LOG) *(char *)values[i] = 0;
    if (options[i] == ERROR_LOG) log = values[i];
    if (options[i] == ERROR_LOG_BYTES) room = (unsigned)(size_t)values[i];
  }
  int status = cuModuleLoadData(out, image);
  if (log) snprintf(log, room, "%s", status ? "the fake driver refuses this image" : "");
  return status;
}

API int cuModuleGetFunction(Handle **out, Handle *module, const char *name) {
  TRY(card_function(out, module, name));
  (*out)->dynamic_limit = DEFAULT_SHARED - (*out)->facts->static_shared;
  return OK;
}

API int cuModuleGetGlobal_v2(void **out, size_t *size, Handle *module, const char *name) { return NOT_FOUND; }
API int cuFuncGetAttribute(int *out, int which, Handle *function) { return card_function_attribute(out, which, function); }

API int cuFuncSetAttribute(Handle *function, int which, int value) {
  enum { MAX_DYNAMIC_SHARED = 8, CARVEOUT = 9 };
  TRY(card_check(function, FUNCTION));
  if (which == CARVEOUT) return OK;
  REQUIRE(which == MAX_DYNAMIC_SHARED && value >= 0, INVALID_VALUE);
  REQUIRE(value + function->facts->static_shared <= most_shared(), INVALID_VALUE);
  function->dynamic_limit = value;
  return OK;
}

API int cuLaunchKernel(Handle *function, unsigned gx, unsigned gy, unsigned gz, unsigned x, unsigned y,
                       unsigned z, unsigned shared, Handle *stream, void **parameters, void **extra) {
  unsigned grid[] = {gx, gy, gz}, size[] = {x, y, z};
  int64_t threads = (int64_t)x * y * z;
  TRY(card_check(function, FUNCTION));
  Facts *facts = function->facts;
  REQUIRE(!extra, NOT_SUPPORTED);
  REQUIRE(gx && gy && gz && gx <= INT32_MAX && gy <= 65535 && gz <= 65535, INVALID_VALUE);
  REQUIRE(threads && threads <= MOST_THREADS && z <= 64, INVALID_VALUE);
  REQUIRE(shared <= function->dynamic_limit, INVALID_VALUE);
  REQUIRE(threads * facts->registers <= REGISTERS, OUT_OF_RESOURCES);
  REQUIRE(threads <= facts->most_threads, INVALID_VALUE);
  for (int axis = 0; axis < 3; axis++) {
    REQUIRE(!facts->required[axis] || facts->required[axis] == size[axis], INVALID_VALUE);
    REQUIRE(!facts->cluster[axis] || grid[axis] % facts->cluster[axis] == 0, INVALID_CLUSTER_SIZE);
  }
  return card_launch(function, grid, size, shared, stream, parameters, knob("CUDA_LAUNCH_BLOCKING", 0));
}

// Streams and events

API int cuStreamCreate(Handle **out, unsigned flags) IN_CONTEXT(card_create(out, STREAM, flags))
API int cuStreamDestroy_v2(Handle *stream) { return card_destroy(stream, STREAM); }
API int cuStreamSynchronize(Handle *stream) { return card_synchronize(stream); }
API int cuStreamQuery(Handle *stream) { return card_idle(stream); }
API int cuStreamWaitEvent(Handle *stream, Handle *event, unsigned flags) { return card_check(event, EVENT); }
API int cuLaunchHostFunc(Handle *stream, void (*function)(void *), void *data) { return card_call(stream, function, data); }
API int cuStreamWaitValue32_v2(Handle *stream, void *address, uint32_t value, unsigned flags) {
  REQUIRE(flags <= 1, NOT_SUPPORTED);
  return card_hold(stream, address, value, flags == 1);
}

API int cuEventCreate(Handle **out, unsigned flags) {
  TRY(context());
  REQUIRE(flags < 8, INVALID_VALUE);
  return card_create(out, EVENT, flags);
}
API int cuEventDestroy_v2(Handle *event) { return card_destroy(event, EVENT); }
API int cuEventRecord(Handle *event, Handle *stream) { return card_record(event, stream); }
API int cuEventQuery(Handle *event) { return card_query(event); }
API int cuEventSynchronize(Handle *event) { return card_await(event); }
API int cuEventElapsedTime(float *out, Handle *start, Handle *stop) { return card_elapsed(out, start, stop); }

// Both clients find every other call through this one.

static int unsupported(void) { return NOT_SUPPORTED; }

API int cuGetProcAddress(const char *name, void **out, int wanted, uint64_t flags) {
  Dl_info self;
  char second[128];
  *out = NULL;
  REQUIRE(wanted <= version(), INVALID_VALUE);
  dladdr(&primary, &self);
  void *library = dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  snprintf(second, sizeof second, "%s_v2", name);
  if (strcmp(name, "cuGetProcAddress") || wanted >= 12000) *out = dlsym(library, second);
  if (!*out) *out = dlsym(library, name);
  if (!*out) *out = unsupported;
  return OK;
}

API int cuGetProcAddress_v2(const char *name, void **out, int wanted, uint64_t flags, int *found) {
  if (found) *found = 0;
  return cuGetProcAddress(name, out, wanted, flags);
}
