/* The machine: PRETEND_GPUS cards of 16 GiB and compute capability 8.0. Every call returns 0, success. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CARD_BYTES (16ull << 30)
#define CUDA_VERSION 12080

/* The machine's number for the process's `ordinal`th card, or -1 past the last that it may see. */
static int card(int ordinal) {
  int cards = atoi(getenv("PRETEND_GPUS"));
  const char *rest = getenv("CUDA_VISIBLE_DEVICES");
  if (!rest) return ordinal < cards ? ordinal : -1;
  for (int number, length; sscanf(rest, "%d%n", &number, &length) == 1; ordinal--) {
    if (number < 0 || number >= cards) break;
    if (ordinal == 0) return number;
    rest += length + (rest[length] == ',');
  }
  return -1;
}

static int count_cards(int *count) {
  for (*count = 0; card(*count) >= 0; ++*count) {}
  return 0;
}

/* Indexed by CUdevice_attribute. */
static const int ATTRIBUTES[256] = {
    [1] = 1024,                                 /* threads a block */
    [2] = 1024, [3] = 1024, [4] = 64,           /* a block's sizes */
    [5] = INT32_MAX, [6] = 65535, [7] = 65535,  /* a grid's sizes */
    [8] = 48 << 10, [81] = 160000, [97] = 160000, /* shared memory */
    [10] = 32,                                  /* warp */
    [12] = 65536, [82] = 65536,                 /* registers */
    [13] = 1400000, [36] = 1200000, [37] = 5120, /* clocks and bus */
    [16] = 108, [39] = 2048, [106] = 32,        /* multiprocessors, and their threads and blocks */
    [38] = 4 << 20,                             /* L2 cache */
    [75] = 8,                                   /* compute capability */
    [41] = 1, [102] = 1, [103] = 1,             /* unified addresses, and virtual memory */
};
