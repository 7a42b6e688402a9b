/* Vector types of LANES elements, for functions compiled for TARGET. Define both first. */
#pragma once
#include <string.h>

#include "codec.h"

#define INLINE TARGET static inline __attribute__((always_inline))

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef int16_t vh __attribute__((vector_size(2 * LANES)));
typedef int16_t vwide __attribute__((vector_size(4 * LANES)));
typedef uint16_t vuwide __attribute__((vector_size(4 * LANES)));

#define LOAD(vector, from) ({ vector loaded_; memcpy(&loaded_, from, sizeof loaded_); loaded_; })
#define STORE(to, value) ({ __typeof__(value) v_ = value; memcpy(to, &v_, sizeof v_); })
#define SELECT(mask, yes, no) (((vu)(mask) & (vu)(yes)) | (~(vu)(mask) & (vu)(no)))

INLINE vu lane_numbers(void) {
  static const uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return LOAD(vu, numbers);
}
