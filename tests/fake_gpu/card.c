// Memory, handles and one queue of work, which a thread of the card's own runs in order.
// One queue for all streams is an order that any program must allow for.
#define _GNU_SOURCE
#include "card.h"

#include <fcntl.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

enum { LARGE_BYTES = 128 << 20, QUEUE_DEPTH = 1024, DISABLE_TIMING = 2, COLD_FACTOR = 2 };
enum { FIRST_ZONE = 1024, ZONES = 4096 };
static const uint64_t ZONE_BYTES = 16ull << 30;
static const double BYTES_PER_US = 2e6;

typedef struct Allocation { struct Allocation *next; Block block; Memory memory; } Allocation;
typedef struct Work {
  struct Work *next;
  enum { COPY, FILL, FREE, RUN, RECORD, HOLD, CALL } action;
  bool held;  // It was queued behind a wait, so the card never waits for the host to send it.
  char *target;
  const char *source;
  void *owned, (*function)(void *);
  size_t size;
  uint32_t value, width;
  Handle *event;
} Work;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static pthread_t thread;
static Work *first, **last = &first;
static Allocation *allocations;
static uint64_t queued, done, versions, used;
static int number = -1, users, life = 1, holds, exclusive = -1;
static _Atomic int sticky;
static double clock_us;
static bool started, cold;

static int (*load_image)(const void *, const char *, long, int64_t *);
static int (*describe)(int64_t, const char *, Facts *);
static int (*execute)(Launch *);

API void fake_connect(void *loader, void *describer, void *executor) {
  load_image = loader, describe = describer, execute = executor;
}

const char *text_knob(const char *name, const char *otherwise) {
  const char *value = getenv(name);
  return value && *value ? value : otherwise;
}

long knob(const char *name, long otherwise) {
  const char *value = text_knob(name, NULL);
  return value ? atol(value) : otherwise;
}

// Allocations. These are called with the lock held.

static Allocation *find(const void *pointer) {
  uint64_t address = (uint64_t)pointer;
  for (Allocation *each = allocations; each; each = each->next)
    if (address - each->block.address < each->block.size) return each;
  return NULL;
}

// An argument may point before its allocation, and have the kernel add an offset. So each
// allocation lies in the middle of a zone of its own, which tells what an argument can reach.
static Block reached_by(uint64_t argument) {
  Allocation *found = find((void *)argument);
  for (Allocation *each = allocations; each && !found; each = each->next)
    if (each->block.address / ZONE_BYTES == argument / ZONE_BYTES) found = each;
  return found ? found->block : (Block){0};
}

static void *map_in_a_free_zone(size_t size) {
  static _Atomic uint64_t zone;
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE;
  void *address = MAP_FAILED;
  for (int tries = 0; tries < ZONES && address == MAP_FAILED; tries++) {
    uint64_t start = (FIRST_ZONE + zone++ % ZONES) * ZONE_BYTES;
    address = mmap((void *)(start + ZONE_BYTES / 2), size, PROT_READ | PROT_WRITE, flags, -1, 0);
  }
  return address;
}

static void discard(Allocation *gone) {
  Allocation **link = &allocations;
  while (*link != gone) link = &(*link)->next;
  *link = gone->next;
  if (gone->memory == DEVICE) used -= gone->block.size;
  if (gone->memory != REGISTERED) munmap((void *)gone->block.address, gone->block.size);
  free(gone);
}

static void add(void *address, size_t size, Memory memory) {
  Allocation *made = malloc(sizeof *made);
  *made = (Allocation){allocations, {(uint64_t)address, size, memory == DEVICE ? ++versions : 0}, memory};
  allocations = made;
}

static Block block_at(const void *address, bool written) {
  pthread_mutex_lock(&lock);
  Allocation *found = find(address);
  if (found && written && found->block.version) found->block.version = ++versions;
  Block block = found ? found->block : (Block){0};
  pthread_mutex_unlock(&lock);
  return block;
}

// The card's thread

static void fill(Work *work) {
  if (work->size >= LARGE_BYTES && !work->value && !((uint64_t)work->target % 4096))
    if (work->size % 4096 == 0 && !madvise(work->target, work->size, MADV_DONTNEED)) return;
  for (size_t at = 0; at < work->size; at += work->width)
    memcpy(work->target + at, &work->value, work->width);
}

static void run(Launch *launch) {
  pthread_mutex_lock(&lock);
  for (int i = 0; i < launch->arguments; i++) launch->blocks[i] = reached_by(launch->words[i]);
  pthread_mutex_unlock(&lock);
  sticky = execute(launch);
  clock_us += launch->time_us * (cold && !launch->flushes ? COLD_FACTOR : 1);
  clock_us += atof(text_knob("FAKE_GPU_LAUNCH_US", "0"));
  cold = launch->flushes;
}

static void perform(Work *work) {
  double tick_us = atof(text_knob("FAKE_GPU_TICK_US", "0"));
  volatile uint32_t *word = (uint32_t *)work->target;
  switch (work->action) {
    case COPY:
    case FILL:
      if (sticky) break;
      if (work->action == COPY) memmove(work->target, work->source, work->size);
      else fill(work);
      block_at(work->target, true);
      clock_us += work->size / BYTES_PER_US;
      cold |= work->size >= LARGE_BYTES;
      break;
    case FREE:
      pthread_mutex_lock(&lock);
      if (find(work->target)) discard(find(work->target));
      pthread_mutex_unlock(&lock);
      break;
    case RUN:
      if (!work->held) clock_us += knob("FAKE_GPU_HOST_US", 10);
      if (!sticky) run(work->owned);
      break;
    case RECORD:
      clock_us += atof(text_knob("FAKE_GPU_EVENT_US", "0"));
      work->event->stamp_us = tick_us ? floor(clock_us / tick_us) * tick_us : clock_us;
      break;
    case HOLD:
      while (work->width ? *word != work->value : (int32_t)(*word - work->value) < 0) usleep(20);
      break;
    case CALL:
      work->function(work->target);
  }
}

static void *serve(void *unused) {
  pthread_mutex_lock(&lock);
  for (;;) {
    while (!first) pthread_cond_wait(&changed, &lock);
    Work *work = first;
    if (!(first = work->next)) last = &first;
    pthread_mutex_unlock(&lock);
    while (!access(text_knob(WEDGED_KNOB, ""), F_OK)) usleep(100000);
    perform(work);
    pthread_mutex_lock(&lock);
    holds -= work->action == HOLD;
    done++;
    free(work->owned), free(work);
    pthread_cond_broadcast(&changed);
  }
}

// The host's side of the queue

__attribute__((weak)) int PyGILState_Check(void);
__attribute__((weak)) void *PyEval_SaveThread(void);
__attribute__((weak)) void PyEval_RestoreThread(void *);

// A launch needs Python's lock, so a caller that has it gives it up while it waits.
static int wait_until(uint64_t ticket) {
  if (started && pthread_equal(pthread_self(), thread)) return OK;  // a finalizer, during a launch
  void *python = PyGILState_Check && PyGILState_Check() ? PyEval_SaveThread() : NULL;
  pthread_mutex_lock(&lock);
  while (done < ticket) pthread_cond_wait(&changed, &lock);
  pthread_mutex_unlock(&lock);
  if (python) PyEval_RestoreThread(python);
  return sticky;
}

static int check_stream(Handle *stream) {
  TRY(card_error());
  return (uintptr_t)stream <= 2 ? OK : card_check(stream, STREAM);  // the default streams
}

static void submit(Work work) {
  if (queued - done >= QUEUE_DEPTH) wait_until(queued - QUEUE_DEPTH + 1);
  Work *made = malloc(sizeof *made);
  pthread_mutex_lock(&lock);
  if (!started) started = !pthread_create(&thread, NULL, serve, NULL);
  *made = work;
  made->held = holds > 0;
  holds += work.action == HOLD;
  *last = made, last = &made->next;
  queued++;
  if (work.action == RECORD) work.event->ticket = queued;
  pthread_cond_broadcast(&changed);
  pthread_mutex_unlock(&lock);
}

int card_synchronize(Handle *stream) {
  TRY(check_stream(stream));
  return wait_until(queued);
}

int card_idle(Handle *stream) {
  TRY(check_stream(stream));
  return done == queued ? OK : NOT_READY;
}

// The device and its context

int card_init(const char *visible) {
  const char *listed = getenv(visible);
  REQUIRE(!listed || (*listed && *listed != '-'), NO_DEVICE);
  number = listed ? atoi(listed) : 0;
  return OK;
}

int card_device(int ordinal) {
  REQUIRE(number >= 0, NOT_INITIALIZED);
  return ordinal == 0 ? OK : INVALID_DEVICE;
}

int card_number(void) { return number; }
bool card_active(void) { return users > 0; }
int card_error(void) { return sticky; }

int card_name(char *out, int room, const char *vendor) {
  REQUIRE(out && room > 0, INVALID_VALUE);
  snprintf(out, room, "Fake %s", vendor);
  return OK;
}

int card_retain(void) {
  const char *path = text_knob("FAKE_GPU_EXCLUSIVE", NULL);
  if (path && !users) {
    exclusive = open(path, O_CREAT | O_RDWR | O_CLOEXEC, 0600);
    if (flock(exclusive, LOCK_EX | LOCK_NB)) {
      close(exclusive), exclusive = -1;
      return DEVICE_UNAVAILABLE;
    }
  }
  __atomic_add_fetch(&users, 1, __ATOMIC_SEQ_CST);
  return OK;
}

// With its last user, a context loses its memory, its handles and its error.
int card_release(bool wholly) {
  REQUIRE(users || wholly, INVALID_CONTEXT);
  if (!wholly && __atomic_sub_fetch(&users, 1, __ATOMIC_SEQ_CST)) return OK;
  wait_until(queued);
  pthread_mutex_lock(&lock);
  while (allocations) discard(allocations);
  life++, users = sticky = 0;
  if (exclusive >= 0) close(exclusive), exclusive = -1;
  pthread_mutex_unlock(&lock);
  return OK;
}

int card_create(Handle **out, Kind kind, unsigned flags) {
  REQUIRE(out, INVALID_VALUE);
  TRY(card_error());
  *out = malloc(sizeof **out);
  **out = (Handle){.kind = kind, .life = life, .flags = flags};
  return OK;
}

int card_check(Handle *handle, Kind kind) {
  REQUIRE(handle && handle->kind == kind, INVALID_HANDLE);
  REQUIRE(handle->life == life && !handle->destroyed, INVALID_HANDLE);
  return handle->module ? card_check(handle->module, MODULE) : OK;
}

int card_destroy(Handle *handle, Kind kind) {
  TRY(card_check(handle, kind));
  handle->destroyed = true;
  return OK;
}

// Memory

int card_memory(size_t *available, size_t *total) {
  *total = (size_t)knob("FAKE_GPU_MEMORY_MIB", 80 << 10) << 20;
  *available = *total - used;
  return card_error();
}

int card_allocate(void **out, size_t size, Memory memory) {
  size_t available, total;
  TRY(card_memory(&available, &total));
  REQUIRE(out && size, INVALID_VALUE);
  REQUIRE(memory != DEVICE || size <= available, OUT_OF_MEMORY);
  void *address = map_in_a_free_zone(size);
  REQUIRE(address != MAP_FAILED, OUT_OF_MEMORY);
  if (size < LARGE_BYTES) memset(address, 0xFF, size);  // What nobody wrote reads as NaN.
  pthread_mutex_lock(&lock);
  add(address, size, memory);
  if (memory == DEVICE) used += size;
  pthread_mutex_unlock(&lock);
  *out = address;
  return OK;
}

int card_free(void *address, bool wait) {
  if (!address) return OK;
  REQUIRE(block_at(address, false).address == (uint64_t)address, INVALID_VALUE);
  submit((Work){.action = FREE, .target = address});
  return wait ? wait_until(queued) : OK;
}

int card_register(void *address, size_t size) {
  REQUIRE(address && size, INVALID_VALUE);
  REQUIRE(card_within(address, 1), ALREADY_REGISTERED);
  pthread_mutex_lock(&lock);
  add(address, size, REGISTERED);
  pthread_mutex_unlock(&lock);
  return OK;
}

int card_unregister(void *address) { return card_free(address, true) ? NOT_REGISTERED : OK; }

int card_within(const void *address, size_t size) {
  Block block = block_at(address, false);
  return block.size && (uint64_t)address + size <= block.address + block.size ? OK : INVALID_VALUE;
}

int card_mapped(void **out, void *host) {
  TRY(card_within(host, 1));
  REQUIRE(!block_at(host, false).version, INVALID_VALUE);
  *out = host;
  return OK;
}

// As on a card, pageable memory is staged at once, and a copy into it has ended on return.
int card_copy(void *target, const void *source, size_t size, Handle *stream) {
  TRY(check_stream(stream));
  if (!size) return OK;
  bool from_card = !card_within(source, 1), to_card = !card_within(target, 1);
  if (from_card) TRY(card_within(source, size));
  if (to_card) TRY(card_within(target, size));
  bool staged = !from_card && size < LARGE_BYTES;
  void *copy = staged ? memcpy(malloc(size), source, size) : NULL;
  submit((Work){.action = COPY, .target = target, .source = staged ? copy : source, .size = size, .owned = copy});
  return to_card && (from_card || staged) ? OK : wait_until(queued);
}

int card_fill(void *target, uint32_t value, int width, size_t count, Handle *stream) {
  TRY(check_stream(stream));
  if (!count) return OK;
  TRY(card_within(target, count * width));
  REQUIRE((uint64_t)target % width == 0, INVALID_VALUE);
  submit((Work){.action = FILL, .target = target, .value = value, .width = width, .size = count * width});
  return OK;
}

// Modules and launches

int card_load(Handle **out, const void *image, const char *chip, long version) {
  int64_t found;
  REQUIRE(out && image, INVALID_VALUE);
  REQUIRE(load_image, NOT_SUPPORTED);  // The emulator needs a Python process.
  TRY(card_error());
  TRY(load_image(image, chip, version, &found));
  TRY(card_create(out, MODULE, 0));
  (*out)->image = found;
  return OK;
}

int card_function(Handle **out, Handle *module, const char *name) {
  Facts facts = {0};
  TRY(card_check(module, MODULE));
  TRY(describe(module->image, name, &facts));
  TRY(card_create(out, FUNCTION, 0));
  (*out)->module = module;
  (*out)->facts = memcpy(malloc(sizeof facts), &facts, sizeof facts);
  return OK;
}

// CUDA and HIP number these alike.
int card_function_attribute(int *out, int which, Handle *function) {
  TRY(card_check(function, FUNCTION));
  Facts *facts = function->facts;
  switch (which) {
    case 0: *out = facts->most_threads; return OK;
    case 1: *out = facts->static_shared; return OK;
    case 2: *out = 0; return OK;  // constant memory
    case 3: *out = facts->local_bytes; return OK;
    case 4: *out = facts->registers; return OK;
    case 8: *out = function->dynamic_limit; return OK;
  }
  return INVALID_VALUE;
}

int card_launch(Handle *function, const unsigned grid[3], const unsigned size[3], unsigned shared,
                Handle *stream, void **parameters, bool blocking) {
  TRY(check_stream(stream));
  Facts *facts = function->facts;
  REQUIRE(parameters || !facts->arguments, INVALID_VALUE);
  REQUIRE(size[0] != facts->refused_threads, OUT_OF_RESOURCES);
  Launch *launch = calloc(1, sizeof *launch);
  launch->kernel = facts->number, launch->shared = shared, launch->arguments = facts->arguments;
  for (int axis = 0; axis < 3; axis++) launch->grid[axis] = grid[axis], launch->size[axis] = size[axis];
  for (int i = 0; i < facts->arguments; i++) memcpy(&launch->words[i], parameters[i], facts->widths[i]);
  submit((Work){.action = RUN, .owned = launch});
  return blocking || knob("FAKE_GPU_BLOCKING", 0) ? wait_until(queued) : OK;
}

// Events and waits

int card_record(Handle *event, Handle *stream) {
  TRY(check_stream(stream));
  TRY(card_check(event, EVENT));
  submit((Work){.action = RECORD, .event = event});
  return OK;
}

int card_query(Handle *event) {
  TRY(card_error());
  TRY(card_check(event, EVENT));
  return done >= event->ticket ? OK : NOT_READY;
}

int card_await(Handle *event) {
  TRY(card_check(event, EVENT));
  return wait_until(event->ticket);
}

int card_elapsed(float *milliseconds, Handle *start, Handle *stop) {
  TRY(card_query(start));
  TRY(card_query(stop));
  REQUIRE(start->ticket && stop->ticket, INVALID_HANDLE);
  REQUIRE(!((start->flags | stop->flags) & DISABLE_TIMING), INVALID_HANDLE);
  *milliseconds = (stop->stamp_us - start->stamp_us) / 1000;
  return OK;
}

int card_hold(Handle *stream, void *address, uint32_t value, bool exactly) {
  TRY(check_stream(stream));
  TRY(knob("FAKE_GPU_REFUSE_WAIT", 0));
  TRY(card_within(address, sizeof value));
  submit((Work){.action = HOLD, .target = address, .value = value, .width = exactly});
  return OK;
}

int card_call(Handle *stream, void (*function)(void *), void *data) {
  TRY(check_stream(stream));
  submit((Work){.action = CALL, .function = function, .target = data});
  return OK;
}
