/* Walks the blocks of the delta code, and shares them among the threads. */
#include <string.h>

#include "codec.h"

static int64_t blocks_of(int64_t numel) { return (numel + DELTA_BLOCK - 1) / DELTA_BLOCK; }

static int length_of(int64_t block, int64_t numel) { return min64(DELTA_BLOCK, numel - block * DELTA_BLOCK); }

static int64_t end_of(const char *message, int64_t block) {
  uint32_t end = 0;
  if (block >= 0) memcpy(&end, message + 4 * block, 4);
  return end;
}

static void set_end(char *message, int64_t block, uint32_t end) { memcpy(message + 4 * block, &end, 4); }

void encode_delta(const Loops *loops, int most_threads, Element element, const char *values, const char *base,
                  int64_t numel, char *out) {
  const int threads = threads_for(most_threads, numel);
  const int64_t blocks = blocks_of(numel), pitch = DELTA_BLOCK * element.size;
  char *const codes = out + 4 * blocks;
  /* Each share starts where it would if all before it were whole, and moves up afterwards. */
  SHARE(threads, blocks, , {
    int64_t words = 0;
    for (int64_t block = first; block < last; block++) {
      words += loops->encode_block(element, values + block * pitch, base + block * pitch, length_of(block, numel),
                                   codes + first * pitch + 4 * words);
      set_end(out, block, words);
    }
  })
  for (int share = 1; share < threads; share++) {
    const int64_t first = blocks * share / threads, last = blocks * (share + 1) / threads;
    const int64_t before = end_of(out, first - 1);
    if (first < last) memmove(codes + 4 * before, codes + first * pitch, 4 * end_of(out, last - 1));
    for (int64_t block = first; block < last; block++) set_end(out, block, before + end_of(out, block));
  }
}

int apply_deltas(const Loops *loops, int most_threads, Element element, Rows messages, Rows bases, int64_t rows) {
  const int64_t numel = bases.length, blocks = blocks_of(numel);
  const int threads = threads_for(most_threads, rows * numel);
  int64_t failures = 0;
  SHARE(threads, rows * blocks, reduction(+ : failures), {
    for (int64_t index = first; index < last && !failures; index++) {
      const int64_t row = index / blocks, block = index % blocks;
      const char *const message = messages.data + row * messages.pitch;
      const int64_t start = end_of(message, block - 1), end = end_of(message, block);
      const int length = length_of(block, numel);
      if (end < start || end - start > words_of(element, length) || blocks + end > messages.length) failures++;
      else if (start < end)
        failures += !loops->apply_block(element, message + 4 * (blocks + start), end - start,
                                        bases.data + row * bases.pitch + block * DELTA_BLOCK * element.size, length);
    }
  })
  return !failures;
}

uint32_t checksum_words(const Loops *loops, int most_threads, const char *words, int64_t count) {
  const int threads = threads_for(most_threads, count);
  uint32_t sum = 0;
  SHARE(threads, count, reduction(+ : sum), { sum += loops->checksum(words, first, last); })
  return sum;
}
