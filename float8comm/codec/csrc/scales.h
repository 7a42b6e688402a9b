/* A group's scale, from its largest magnitude as fp32 bits. */
#pragma once
#include <math.h>

#include "vectors.h"

#define SMALLEST_NORMAL 0x1p-126f
#define LARGEST_AMAX 0x1.fffffap127f
#define INFINITY_BITS 0x7f800000

INLINE float scale_of(uint32_t amax, float largest_code) {
  if (amax >= INFINITY_BITS) return NAN;
  if (amax == 0) return 1.f;
  const float largest = LOAD(float, &amax);
  const float scale = (largest < LARGEST_AMAX ? largest : LARGEST_AMAX) / largest_code;
  return scale > SMALLEST_NORMAL ? scale : SMALLEST_NORMAL;
}
