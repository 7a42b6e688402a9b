/* The Hadamard rotation of one group. `size` is a power of two, and may be less than LANES. */
#pragma once
#include "conversions.h"

#define COMMON_ROTATION 128 /* compiled on its own, so that the group stays in registers */

INLINE void hadamard(vf *group, int64_t size) {
  const int64_t vectors = (size + LANES - 1) / LANES;
#pragma GCC unroll 4
  for (int distance = 1; distance < LANES; distance *= 2) {
    if (distance >= size) break;
    const vf signs = (vf)((vu)((vf){} + 1.f) | ((vu)((lane_numbers() & distance) != 0) << 31));
#pragma GCC unroll 8
    for (int64_t i = 0; i < vectors; i++)
      group[i] = add_signed(swap_lanes(group[i], distance), group[i], signs);
  }
#pragma GCC unroll 4
  for (int64_t distance = 1; distance < vectors; distance *= 2) {
#pragma GCC unroll 4
    for (int64_t pair = 0; pair < vectors / 2; pair++) {
      const int64_t i = pair + (pair & -distance);
      const vf a = group[i], b = group[i + distance];
      group[i] = a + b, group[i + distance] = a - b;
    }
  }
}

INLINE vf load_padded(const char *from, int type, int64_t first, int64_t count) {
  if (first + LANES <= count) return load(from + bytes_of(type, first), type);
  char in[sizeof(vf)] = {};
  if (first < count) memcpy(in, from + bytes_of(type, first), bytes_of(type, count - first));
  return load(in, type);
}

INLINE uint32_t rotate_into(const char *values, int type, int64_t count, int64_t size, vf *work,
                            vf *out) {
#pragma GCC unroll 8
  for (int64_t i = 0; i < size; i += LANES) {
    __builtin_prefetch(values + i * type_size(type) + 8192);
    work[i / LANES] = load_padded(values, type, i, count) * (1.f / size) * LOAD(vf, rotation_signs + i);
  }
  hadamard(work, size);
  vu largest = {};
#pragma GCC unroll 8
  for (int64_t i = 0; i < size; i += LANES) {
    largest = max_u32(largest, (vu)work[i / LANES] & 0x7fffffff);
    out[i / LANES] = work[i / LANES];
  }
  return reduce_max(largest);
}

/* Pads `count` values to `size` and rotates them. Returns the largest magnitude, as fp32 bits. */
TARGET __attribute__((noinline)) static uint32_t rotate(const char *values, int type, int64_t count,
                                                        int64_t size, vf *out) {
  if (count == COMMON_ROTATION && size == COMMON_ROTATION) {
    vf registers[COMMON_ROTATION / LANES];
#define CALL(T) return rotate_into(values, T, COMMON_ROTATION, COMMON_ROTATION, registers, out)
    FOR_VALUE_TYPE(type, CALL)
#undef CALL
  }
  return rotate_into(values, type, count, size, out, out);
}

TARGET __attribute__((noinline)) static void any_hadamard(vf *group, int64_t size) {
  hadamard(group, size);
}

/* Sums of 128 int8 codes fit in 16 bits, so their transform is exact there, on half as many vectors. */
INLINE void hadamard_of_int8(const char *codes, vf *out) {
  enum { VECTORS = COMMON_ROTATION / LANES / 2 };
  vwide group[VECTORS];
#pragma GCC unroll 16
  for (int i = 0; i < VECTORS; i++) {
    group[i] = load_wide_bytes(codes + 2 * LANES * i);
    const vwide swapped = (vwide)((vu)group[i] << 16 | (vu)group[i] >> 16);
    group[i] = swapped + group[i] * (vwide)((vu){} + 0xffff0001);
#pragma GCC unroll 4
    for (int distance = 1; distance < LANES; distance *= 2)
      group[i] = (vwide)swap_lanes((vf)group[i], distance) + group[i] * ((vwide)((lane_numbers() & distance) != 0) | 1);
  }
#pragma GCC unroll 4
  for (int distance = 1; distance < VECTORS; distance *= 2) {
#pragma GCC unroll 8
    for (int pair = 0; pair < VECTORS / 2; pair++) {
      const int i = pair + (pair & -distance);
      const vwide a = group[i], b = group[i + distance];
      group[i] = a + b, group[i + distance] = a - b;
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < 2 * VECTORS; i++)
    out[i] = __builtin_convertvector((vi)widen_bf16(LOAD(vh, (char *)group + i * sizeof(vh))) >> 16, vf);
}

INLINE void rotate_back(const char *codes, int type, int64_t size, float scale, float largest, vf *out) {
  __builtin_prefetch(codes + 2048), __builtin_prefetch(codes + 2048 + 64);
  if (__builtin_constant_p(size) && type == INT8) {
    hadamard_of_int8(codes, out);
  } else {
#pragma GCC unroll 8
    for (int64_t i = 0; i < size; i += LANES) out[i / LANES] = load_padded(codes, type, i, size) * load_divisor(type);
    /* Ints are the types worth rotating, and a copy for each type would slow the build. */
    if (__builtin_constant_p(size) && type == INT4) hadamard(out, size);
    else any_hadamard(out, size);
  }
#pragma GCC unroll 8
  for (int64_t i = 0; i < size; i += LANES) out[i / LANES] *= LOAD(vf, rotation_signs + i) * scale;
  /* No integer code can come near the limit under any usual scale. */
  if ((type == INT8 || type == INT4) && __builtin_fabsf(scale) * (128 * size) < largest) return;
#pragma GCC unroll 8
  for (int64_t i = 0; i < size; i += LANES) out[i / LANES] = clamp(out[i / LANES], largest);
}
