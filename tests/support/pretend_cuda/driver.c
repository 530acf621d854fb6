/* libcuda. It appends "PID CARD BYTES" to PRETEND_LOG for each context (0 bytes) and allocation. */
#include <sys/mman.h>
#include <unistd.h>

#include "cards.h"

#define GRANULE (2 << 20)

/* A context is its device's ordinal plus 1, so that none is null. */
static __thread intptr_t context;

static int record(int ordinal, size_t bytes) {
  FILE *log = fopen(getenv("PRETEND_LOG"), "a");
  fprintf(log, "%d %d %zu\n", getpid(), card(ordinal), bytes);
  return fclose(log);
}

/* Address space that costs nothing until it is written. */
static int map(void **start, size_t bytes) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  uintptr_t found = (uintptr_t)mmap(NULL, bytes + GRANULE, PROT_READ | PROT_WRITE, flags, -1, 0);
  *start = (void *)((found + GRANULE - 1) / GRANULE * GRANULE);
  return 0;
}

#define GIVES(name, type, value, ...) int name(type *answer, ##__VA_ARGS__) { *answer = value; return 0; }
#define MAKES_HANDLE(name) GIVES(name, void *, malloc(1))
#define COPIES(name) int name(void *to, void *from, size_t bytes) { memcpy(to, from, bytes); return 0; }

/* Devices */
int cuDeviceGetCount(int *count) { return count_cards(count); }
GIVES(cuDriverGetVersion, int, CUDA_VERSION)
GIVES(cuDeviceGet, int, ordinal, int ordinal)
GIVES(cuDeviceGetAttribute, int, ATTRIBUTES[attribute], int attribute)
GIVES(cuDeviceTotalMem_v2, size_t, CARD_BYTES)
GIVES(cuDeviceCanAccessPeer, int, 0)
int cuDeviceGetName(char *name) { return !strcpy(name, "Pretend"); }
int cuDeviceGetPCIBusId(char *id, int size, int ordinal) {
  return snprintf(id, size, "0000:%02d:00.0", card(ordinal)) < 0;
}

/* Contexts */
int cuDevicePrimaryCtxGetState(int ordinal, int *flags, int *active) { return *flags = *active = 0; }
int cuDevicePrimaryCtxRetain(intptr_t *made, int ordinal) {
  *made = ordinal + 1;
  return record(ordinal, 0);
}
int cuCtxSetCurrent(intptr_t given) { context = given; return 0; }
GIVES(cuCtxGetCurrent, intptr_t, context)
GIVES(cuCtxGetDevice, int, context ? context - 1 : 0)

/* Memory */
struct allocation { int type, handle_types, location_type, ordinal; };
int cuMemGetInfo_v2(size_t *free, size_t *total) { *free = *total = CARD_BYTES; return 0; }
int cuMemAlloc_v2(void **start, size_t bytes) { return map(start, bytes) || record(context - 1, bytes); }
int cuMemCreate(void **handle, size_t bytes, struct allocation *wanted) {
  *handle = malloc(1);
  return record(wanted->ordinal, bytes);
}
int cuMemAddressReserve(void **start, size_t bytes) { return map(start, bytes); }
int cuMemHostAlloc(void **start, size_t bytes) { return map(start, bytes); }
GIVES(cuMemGetAllocationGranularity, size_t, GRANULE)
COPIES(cuMemcpyHtoDAsync_v2)
COPIES(cuMemcpyDtoHAsync_v2)
COPIES(cuMemcpyDtoDAsync_v2)

/* Streams, on which everything has always finished */
MAKES_HANDLE(cuStreamCreate)
MAKES_HANDLE(cuStreamCreateWithPriority)
MAKES_HANDLE(cuEventCreate)
MAKES_HANDLE(cuModuleLoadData)
MAKES_HANDLE(cuModuleGetFunction)
int cuStreamIsCapturing(void *stream, int *status) { return *status = 0; }
int cuLaunchHostFunc(void *stream, void (*function)(void *), void *data) { function(data); return 0; }
int cuGetErrorName(int error, const char **text) { *text = "pretend"; return 0; }
int cuGetErrorString(int error, const char **text) { return cuGetErrorName(error, text); }
