/* Prints a hash of what the baseline kernels give for each type, to compare two processors. */
#include <stdio.h>
#include <string.h>

#include "codec.h"

enum { COUNT = 65536 };
static char values[4 * COUNT], message[2 * COUNT], summed[2 * COUNT], decoded[4 * COUNT];

static uint32_t hash(uint32_t seed, const char *bytes, int64_t count) {
  for (int64_t i = 0; i < count; i++) seed = SCRAMBLE(seed + (uint8_t)bytes[i] + 1);
  return seed;
}

int main(void) {
  fill_rotation_signs();
  puts(baseline_loops.name);
  for (int type = F32; type <= F16; type++) {
    /* Every finite 16-bit value. Processors differ in the NaNs that they make. */
    for (uint32_t i = 0; i < COUNT; i++) {
      const uint16_t infinity = type == F16 ? 0x7c00 : 0x7f80, half = (i & infinity) == infinity ? 0 : i;
      const uint32_t word = (uint32_t)half << 16 | SCRAMBLE(i) >> 16;
      if (type == F32) memcpy(values + 4 * i, &word, 4);
      else memcpy(values + 2 * i, &half, 2);
    }
    for (int code = E4M3; code <= NVFP4; code++) {
      for (int variant = 0; variant < (code < MXFP8 ? 3 : 1); variant++) {
        const int64_t row_bytes = bytes_of(code, COUNT);
        const Segment segment = {code, COUNT, COUNT, code < MXFP8 ? 128 : 2048, variant == 1, variant == 2,
                                 .row_bytes = row_bytes, .scales_at = row_bytes};
        const Job job = {&baseline_loops, &segment, 1, 1, 1};
        const Values in = {values, 0, type};
        const Encoded encoded = {message, message, 0};
        const Options options = {7};
        encode_parts(&job, in, encoded, &options);
        decode_parts(&job, encoded, (Values){decoded, 0, type});
        sum_and_encode_parts(&job, &(Terms){encoded, 2, 0, in, 0, .25f}, (Encoded){summed, summed, 0}, &options);
        printf("%08x\n", hash(hash(hash(0, message, sizeof message), summed, sizeof summed), decoded, sizeof decoded));
      }
    }
    const Element element = {type_size(type), type == F32 ? 23 : type == BF16 ? 7 : 10};
    memcpy(decoded, values, sizeof values);
    for (uint32_t i = 0; i < COUNT; i += 1 + SCRAMBLE(i) % (1 + i / 2048)) decoded[i * element.size] += i % 7;
    encode_delta(&baseline_loops, 1, element, decoded, values, COUNT, message);
    if (!apply_deltas(&baseline_loops, 1, element, (Rows){message, 0, COUNT / 2}, (Rows){values, 0, COUNT}, 1) ||
        memcmp(values, decoded, sizeof values))
      return 1;
    printf("%08x\n", checksum_words(&baseline_loops, 1, message, COUNT / 2));
  }
}
