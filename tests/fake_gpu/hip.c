// The fake libamdhip64: the calls of tilefarm's workers and of IREE's runtime, with the rules of
// hip_runtime_api.h and of ROCm's clr.
#include <stdio.h>
#include <string.h>

#include "card.h"

enum { INVALID_CONFIGURATION = 9 };
const char WEDGED_KNOB[] = "FAKE_HIP_WEDGED";

static char primary;  // Its address is the one context.

static const char *chip(void) { return text_knob("FAKE_HIP_CHIP", "gfx942"); }
static int wavefront(void) { return strncmp(chip(), "gfx9", 4) ? 32 : 64; }
static int most_shared(void) { return strcmp(chip(), "gfx950") ? 64 << 10 : 160 << 10; }
static int units(void) { return knob("FAKE_GPU_UNITS", 304); }

// HIP starts by itself, and its context lasts as long as the process.
static int device(int ordinal) {
  TRY(card_init("HIP_VISIBLE_DEVICES"));
  return card_device(ordinal);
}
#define ON_DEVICE(call) { TRY(device(0)); return call; }

API const char *hipGetErrorName(int code) {
#define NAME(number, name) case number: return "hipError" #name;
  switch (code) {
    NAME(1, InvalidValue) NAME(2, OutOfMemory) NAME(9, InvalidConfiguration) NAME(100, NoDevice)
    NAME(101, InvalidDevice) NAME(200, InvalidImage) NAME(209, NoBinaryForGpu)
    NAME(400, InvalidHandle) NAME(500, NotFound) NAME(600, NotReady) NAME(700, IllegalAddress)
    NAME(701, LaunchOutOfResources) NAME(712, HostMemoryAlreadyRegistered)
    NAME(713, HostMemoryNotRegistered) NAME(719, LaunchFailure) NAME(801, NotSupported)
    case OK: return "hipSuccess";
  }
  return "hipErrorUnknown";
}
API const char *hipGetErrorString(int code) { return hipGetErrorName(code); }
API int hipGetLastError(void) { return card_error(); }

// Devices and contexts

API int hipInit(unsigned flags) { return flags ? INVALID_VALUE : device(0); }
API int hipDriverGetVersion(int *out) { *out = knob("FAKE_HIP_VERSION", 70151831); return OK; }
API int hipRuntimeGetVersion(int *out) { return hipDriverGetVersion(out); }
API int hipGetDeviceCount(int *out) { *out = !device(0); return device(0); }
API int hipDeviceGet(int *out, int ordinal) { *out = ordinal; return device(ordinal); }
API int hipSetDevice(int ordinal) { return device(ordinal); }
API int hipDeviceReset(void) { return card_release(true); }
API int hipDeviceSynchronize(void) { return card_synchronize(NULL); }
API int hipDeviceGetName(char *out, int room, int ordinal) { TRY(device(ordinal)); return card_name(out, room, "AMD"); }

API int hipDeviceGetUuid(char *out, int ordinal) {
  TRY(device(ordinal));
  memset(out, 0, 16);
  out[15] = card_number();
  return OK;
}

API int hipDeviceGetPCIBusId(char *out, int room, int ordinal) {
  TRY(device(ordinal));
  snprintf(out, room, "0000:%02x:00.0", 0xc1 + card_number());
  return OK;
}

// The offsets of some fields, in each of the two layouts of hipDeviceProp_t.
typedef struct { int bytes, memory, shared, wavefront, units, architecture; } Layout;

static int properties(char *out, int ordinal, Layout at) {
  size_t available;
  TRY(device(ordinal));
  memset(out, 0, at.bytes);
  card_name(out, 256, "AMD");
  sprintf(out + at.architecture, "%s:sramecc+:xnack-", chip());
  *(size_t *)(out + at.shared) = most_shared();
  *(int *)(out + at.wavefront) = wavefront();
  *(int *)(out + at.units) = units();
  return card_memory(&available, (size_t *)(out + at.memory));
}
API int hipGetDeviceProperties(char *out, int ordinal) { return properties(out, ordinal, (Layout){792, 256, 264, 276, 336, 396}); }
API int hipGetDevicePropertiesR0600(char *out, int ordinal) { return properties(out, ordinal, (Layout){1472, 288, 296, 308, 388, 1160}); }

API int hipDeviceGetAttribute(int *out, int which, int ordinal) {
  TRY(device(ordinal));
  switch (which) {
    case 9: case 24: case 88: *out = 1; break;  // managed memory, pools
    case 19: *out = 4 << 20; break;  // L2
    case 26: case 27: case 28: case 56: *out = MOST_THREADS; break;
    case 29: *out = INT32_MAX; break;  // the grid
    case 30: case 31: *out = 65536; break;
    case 57: *out = 2048; break;  // threads per compute unit
    case 63: *out = units(); break;
    case 71: *out = REGISTERS; break;
    case 74: case 75: *out = most_shared(); break;
    case 87: *out = wavefront(); break;
    case 10013: *out = !knob("FAKE_GPU_REFUSE_WAIT", 0); break;
    default: *out = 0;
  }
  return OK;
}

API int hipDevicePrimaryCtxRetain(void **out, int ordinal) { *out = &primary; return device(ordinal); }
API int hipDevicePrimaryCtxRelease(int ordinal) { return device(ordinal); }
API int hipCtxSetCurrent(void *wanted) { return !wanted || wanted == &primary ? OK : INVALID_CONTEXT; }
API int hipCtxPushCurrent(void *wanted) { return wanted == &primary ? OK : INVALID_CONTEXT; }
API int hipCtxGetCurrent(void **out) { *out = &primary; return OK; }
API int hipCtxPopCurrent(void **out) { return out ? hipCtxGetCurrent(out) : OK; }

// Memory

static int allocate(void **out, size_t size, Memory memory) {
  *out = NULL;
  return size ? card_allocate(out, size, memory) : OK;
}

API int hipMemGetInfo(size_t *available, size_t *total) ON_DEVICE(card_memory(available, total))
API int hipMalloc(void **out, size_t size) ON_DEVICE(allocate(out, size, DEVICE))
API int hipMallocAsync(void **out, size_t size, Handle *stream) { return hipMalloc(out, size); }
API int hipMallocManaged(void **out, size_t size, unsigned flags) ON_DEVICE(card_allocate(out, size, MANAGED))
API int hipHostMalloc(void **out, size_t size, unsigned flags) ON_DEVICE(allocate(out, size, PINNED))
API int hipFree(void *address) { return card_free(address, true); }
API int hipHostFree(void *address) { return card_free(address, true); }
API int hipFreeAsync(void *address, Handle *stream) { return card_free(address, false); }
API int hipHostRegister(void *address, size_t size, unsigned flags) { return card_register(address, size); }
API int hipHostUnregister(void *address) { return card_unregister(address); }
API int hipHostGetDevicePointer(void **out, void *host, unsigned flags) { return card_mapped(out, host); }
API int hipMemPrefetchAsync(void *address, size_t size, int ordinal, Handle *stream) { return card_within(address, size); }

API int hipExtMallocWithFlags(void **out, size_t size, unsigned flags) {
  enum { SIGNAL_MEMORY = 2 };
  REQUIRE(flags != SIGNAL_MEMORY || size == 8, INVALID_VALUE);
  return allocate(out, size, flags == SIGNAL_MEMORY ? PINNED : DEVICE);
}

API int hipMemPoolCreate(Handle **out, void *properties) { return card_create(out, POOL, 0); }
API int hipMemPoolDestroy(Handle *pool) { return card_destroy(pool, POOL); }
API int hipMemPoolSetAttribute(Handle *pool, int which, void *value) { return card_check(pool, POOL); }
API int hipMemPoolGetAttribute(Handle *pool, int which, uint64_t *out) { *out = 0; return card_check(pool, POOL); }
API int hipMemPoolTrimTo(Handle *pool, size_t kept) { return card_check(pool, POOL); }
API int hipMallocFromPoolAsync(void **out, size_t size, Handle *pool, Handle *stream) {
  TRY(card_check(pool, POOL));
  return hipMalloc(out, size);
}

API int hipMemcpyAsync(void *to, void *from, size_t size, int kind, Handle *stream) { return card_copy(to, from, size, stream); }
API int hipMemcpy(void *to, void *from, size_t size, int kind) {
  TRY(card_copy(to, from, size, NULL));
  return card_synchronize(NULL);
}
API int hipMemcpyHtoDAsync(void *to, void *from, size_t size, Handle *stream) {
  if (size) TRY(card_within(to, size));
  return card_copy(to, from, size, stream);
}
API int hipMemcpyDtoDAsync(void *to, void *from, size_t size, Handle *stream) {
  if (size) TRY(card_within(from, size));
  return hipMemcpyHtoDAsync(to, from, size, stream);
}
API int hipMemcpyHtoD(void *to, void *from, size_t size) {
  TRY(hipMemcpyHtoDAsync(to, from, size, NULL));
  return card_synchronize(NULL);
}
API int hipMemcpyDtoH(void *to, void *from, size_t size) {
  if (size) TRY(card_within(from, size));
  return hipMemcpy(to, from, size, 0);
}
API int hipMemset(void *to, int value, size_t n) { return card_fill(to, value, 1, n, NULL); }
API int hipMemsetAsync(void *to, int value, size_t n, Handle *stream) { return card_fill(to, value, 1, n, stream); }
API int hipMemsetD8Async(void *to, uint8_t value, size_t n, Handle *stream) { return card_fill(to, value, 1, n, stream); }
API int hipMemsetD16Async(void *to, uint16_t value, size_t n, Handle *stream) { return card_fill(to, value, 2, n, stream); }
API int hipMemsetD32Async(void *to, uint32_t value, size_t n, Handle *stream) { return card_fill(to, value, 4, n, stream); }

// Modules and launches

API int hipModuleLoadData(Handle **out, void *image) ON_DEVICE(card_load(out, image, chip(), 0))
API int hipModuleLoadDataEx(Handle **out, void *image, unsigned count, int *options, void **values) { return hipModuleLoadData(out, image); }
API int hipModuleUnload(Handle *module) { return card_destroy(module, MODULE); }
API int hipModuleGetGlobal(void **out, size_t *size, Handle *module, const char *name) { return NOT_FOUND; }
API int hipFuncGetAttribute(int *out, int which, Handle *function) { return card_function_attribute(out, which, function); }
API int hipFuncSetAttribute(Handle *function, int which, int value) { return card_check(function, FUNCTION); }

API int hipModuleGetFunction(Handle **out, Handle *module, const char *name) {
  TRY(card_function(out, module, name));
  (*out)->dynamic_limit = most_shared() - (*out)->facts->static_shared;
  return OK;
}

API int hipModuleLaunchKernel(Handle *function, unsigned gx, unsigned gy, unsigned gz, unsigned x, unsigned y,
                              unsigned z, unsigned shared, Handle *stream, void **parameters, void **extra) {
  unsigned grid[] = {gx, gy, gz}, size[] = {x, y, z};
  int64_t threads = (int64_t)x * y * z;
  for (int axis = 0; axis < 3; axis++) REQUIRE((uint64_t)grid[axis] * size[axis] <= UINT32_MAX, INVALID_CONFIGURATION);
  TRY(card_check(function, FUNCTION));
  REQUIRE(!extra, NOT_SUPPORTED);
  REQUIRE(gx && gy && gz && threads && threads <= MOST_THREADS, INVALID_VALUE);
  REQUIRE(shared <= function->dynamic_limit, INVALID_VALUE);
  REQUIRE(threads <= function->facts->most_threads, LAUNCH_FAILED);
  bool blocking = knob("HIP_LAUNCH_BLOCKING", 0) || knob("AMD_SERIALIZE_KERNEL", 0);
  return card_launch(function, grid, size, shared, stream, parameters, blocking);
}

// Streams and events

API int hipStreamCreateWithFlags(Handle **out, unsigned flags) ON_DEVICE(card_create(out, STREAM, flags))
API int hipStreamCreate(Handle **out) { return hipStreamCreateWithFlags(out, 0); }
API int hipStreamDestroy(Handle *stream) { return card_destroy(stream, STREAM); }
API int hipStreamSynchronize(Handle *stream) { return card_synchronize(stream); }
API int hipStreamQuery(Handle *stream) { return card_idle(stream); }
API int hipStreamWaitEvent(Handle *stream, Handle *event, unsigned flags) { return card_check(event, EVENT); }
API int hipLaunchHostFunc(Handle *stream, void (*function)(void *), void *data) { return card_call(stream, function, data); }
API int hipStreamWaitValue32(Handle *stream, void *address, uint32_t value, unsigned flags, uint32_t mask) {
  REQUIRE(flags <= 1 && mask == UINT32_MAX, NOT_SUPPORTED);
  return card_hold(stream, address, value, flags == 1);
}

enum { DISABLE_SYSTEM_FENCE = 0x20000000 };

API int hipEventCreateWithFlags(Handle **out, unsigned flags) {
  unsigned scopes = flags & 0xE0000000;  // no fence, or a release to the device or to the system
  REQUIRE(flags - scopes < 8 && !(scopes & (scopes - 1)), INVALID_VALUE);
  return card_create(out, EVENT, flags);
}
API int hipEventCreate(Handle **out) { return hipEventCreateWithFlags(out, 0); }
API int hipEventDestroy(Handle *event) { return card_destroy(event, EVENT); }
API int hipEventRecord(Handle *event, Handle *stream) { return card_record(event, stream); }
API int hipEventQuery(Handle *event) { return card_query(event); }
API int hipEventSynchronize(Handle *event) { return card_await(event); }

// An event flushes the caches as it is recorded, unless it is told not to.
API int hipEventElapsedTime(float *out, Handle *start, Handle *stop) {
  TRY(card_elapsed(out, start, stop));
  if (!(stop->flags & DISABLE_SYSTEM_FENCE)) *out += knob("FAKE_HIP_FENCE_US", 0) / 1000.0;
  return OK;
}

// IREE needs these to exist, and does not call them with its default options.
#define UNSUPPORTED(name) API int name(void) { return NOT_SUPPORTED; }
UNSUPPORTED(hipDeviceCanAccessPeer) UNSUPPORTED(hipDeviceEnablePeerAccess)
UNSUPPORTED(hipGraphAddEmptyNode) UNSUPPORTED(hipGraphAddEventRecordNode)
UNSUPPORTED(hipGraphAddKernelNode) UNSUPPORTED(hipGraphAddMemsetNode) UNSUPPORTED(hipGraphCreate)
UNSUPPORTED(hipGraphDestroy) UNSUPPORTED(hipGraphExecDestroy) UNSUPPORTED(hipGraphInstantiate)
UNSUPPORTED(hipGraphLaunch) UNSUPPORTED(hipLaunchKernel)
