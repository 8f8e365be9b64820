// The fake card behind both drivers. Its calls return the codes that CUDA and HIP have in common.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define API __attribute__((visibility("default")))
#define REQUIRE(condition, code) do { if (!(condition)) return (code); } while (0)
#define TRY(call) do { int status_ = (call); if (status_) return status_; } while (0)

enum {
  OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, DEVICE_UNAVAILABLE = 46,
  NO_DEVICE = 100, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, INVALID_HANDLE = 400,
  NOT_FOUND = 500, NOT_READY = 600, OUT_OF_RESOURCES = 701, ALREADY_REGISTERED = 712,
  NOT_REGISTERED = 713, LAUNCH_FAILED = 719, NOT_SUPPORTED = 801, INVALID_CLUSTER_SIZE = 912,
};
enum { MOST_ARGUMENTS = 128, MOST_THREADS = 1024, REGISTERS = 65536 };
typedef enum { DEVICE, MANAGED, PINNED, REGISTERED } Memory;
typedef enum { STREAM = 0x5eed01, EVENT, MODULE, FUNCTION, POOL } Kind;

// What fake_images.py reads from an image about one kernel. fake_driver.py repeats these layouts.
typedef struct {
  int64_t number, registers, static_shared, local_bytes, most_threads, refused_threads;
  int64_t required[3], cluster[3], arguments, widths[MOST_ARGUMENTS];
} Facts;
// An allocation. A copy changes its version, which is 0 if the host can write to it unseen.
typedef struct { uint64_t address, size, version; } Block;
typedef struct {
  int64_t kernel, grid[3], size[3], shared, arguments;
  uint64_t words[MOST_ARGUMENTS];
  Block blocks[MOST_ARGUMENTS];  // the one that each argument can reach, or zeros
  int64_t flushes;  // The last two are filled in as it runs.
  double time_us;
} Launch;

// A stream, an event, a module, a function or a pool. None is ever freed, so a stale one is known.
typedef struct Handle {
  Kind kind;
  int life;  // of the context that made it
  bool destroyed;
  struct Handle *module;
  int64_t image, dynamic_limit;
  Facts *facts;
  unsigned flags;
  uint64_t ticket;  // an event's place in the queue
  double stamp_us;
} Handle;

long knob(const char *name, long otherwise);
const char *text_knob(const char *name, const char *otherwise);
extern const char WEDGED_KNOB[];  // Each driver names its own.

int card_init(const char *visible);
int card_device(int ordinal);
int card_number(void);
int card_name(char *out, int room, const char *vendor);
int card_retain(void);
int card_release(bool wholly);
bool card_active(void);
int card_error(void);
int card_memory(size_t *available, size_t *total);

int card_create(Handle **out, Kind kind, unsigned flags);
int card_check(Handle *handle, Kind kind);
int card_destroy(Handle *handle, Kind kind);

int card_allocate(void **out, size_t size, Memory memory);
int card_free(void *address, bool wait);
int card_register(void *address, size_t size);
int card_unregister(void *address);
int card_mapped(void **out, void *host);
int card_within(const void *address, size_t size);
int card_copy(void *target, const void *source, size_t size, Handle *stream);
int card_fill(void *target, uint32_t value, int width, size_t count, Handle *stream);

int card_load(Handle **out, const void *image, const char *chip, long version);
int card_function(Handle **out, Handle *module, const char *name);
int card_function_attribute(int *out, int which, Handle *function);
int card_launch(Handle *function, const unsigned grid[3], const unsigned size[3], unsigned shared,
                Handle *stream, void **parameters, bool blocking);

int card_record(Handle *event, Handle *stream);
int card_query(Handle *event);
int card_await(Handle *event);
int card_elapsed(float *milliseconds, Handle *start, Handle *stop);
int card_hold(Handle *stream, void *address, uint32_t value, bool exactly);
int card_call(Handle *stream, void (*function)(void *), void *data);
int card_idle(Handle *stream);
int card_synchronize(Handle *stream);
