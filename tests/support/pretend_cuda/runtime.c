/* libcudart. */
#include "cards.h"

static __thread int current;

/* The fields of CUDA 12's cudaDeviceProp that TensorFlow reads, at their offsets. */
struct properties {
  char name[288];
  size_t memory, shared_memory;
  int registers, warp, pitch[2], threads, block[3], grid[3], clock, constants[2], major, minor;
  int alignments[5], multiprocessors, others[58], multiprocessor_threads, rest[101];
};

int cudaGetDeviceProperties_v2(struct properties *found) {
  *found = (struct properties){
      .name = "Pretend", .memory = CARD_BYTES, .shared_memory = ATTRIBUTES[8],
      .registers = ATTRIBUTES[12], .warp = 32, .threads = 1024, .block = {1024, 1024, 64},
      .grid = {65535, 65535, 65535}, .clock = ATTRIBUTES[13], .major = ATTRIBUTES[75],
      .multiprocessors = ATTRIBUTES[16], .multiprocessor_threads = ATTRIBUTES[39]};
  return 0;
}
int cudaGetDeviceProperties(struct properties *found) { return cudaGetDeviceProperties_v2(found); }
int cudaGetDeviceCount(int *count) { return count_cards(count); }
int cudaDeviceGetAttribute(int *value, int attribute) { *value = ATTRIBUTES[attribute]; return 0; }
int cudaGetDevice(int *ordinal) { *ordinal = current; return 0; }
int cudaSetDevice(int ordinal) { current = ordinal; return 0; }
int cudaDriverGetVersion(int *version) { *version = CUDA_VERSION; return 0; }
int cudaRuntimeGetVersion(int *version) { return cudaDriverGetVersion(version); }
const char *cudaGetErrorString(int error) { return "pretend"; }

/* Kernels register and are sized as usual. A failure here makes `<<< >>>` skip the launch. */
int __cudaPushCallConfiguration() { return 1; }
void *__cudaRegisterFatBinary(void *binary) { return malloc(8); }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { *blocks = 2; return 0; }

struct function { size_t memory[3]; int threads, registers, ptx_version, rest[5]; };
int cudaFuncGetAttributes(struct function *found) {
  *found = (struct function){.threads = 1024, .ptx_version = 80};
  return 0;
}
