/* Encodes and decodes a run of scale groups, each with an fp32 scale. */
#pragma once
#include <float.h>
#include <math.h>

#include "conversions.h"
#include "rotation.h"
#include "scales.h"

#define PREFETCH_BYTES 4096

INLINE uint32_t amax_of(const char *values, int type, int64_t count) {
  const int64_t bytes = count * type_size(type), whole = bytes & -(int64_t)sizeof(vu);
  vu largest = {};
#define TAKE(from) \
  largest = type == F32 ? max_u32(largest, LOAD(vu, from) & 0x7fffffff) \
                        : (vu)max_i16((vwide)largest, LOAD(vwide, from) & 0x7fff)
  for (int64_t i = 0; i < whole; i += sizeof(vu)) TAKE(values + i);
  if (whole < bytes) {
    char tail[sizeof(vu)] = {};
    memcpy(tail, values + whole, bytes - whole);
    TAKE(tail);
  }
#undef TAKE
  if (type == F32) return reduce_max(largest);
  uint32_t bits = reduce_max(max_u32(largest, largest << 16)) & 0xffff0000;
  return type == BF16 ? bits : ((vu)widen_f16((vh){} + (int16_t)(bits >> 16)))[0];
}

/* Walks the scale groups of a segment. */
typedef struct {
  int64_t index, column; /* of the group: among the scales, and in its row */
  int64_t at, count;     /* its elements */
  int64_t codes_at;
} Cursor;

INLINE Cursor cursor_at(const Segment *segment, int code_type, int64_t index) {
  const int64_t row = index / groups_per_row(segment), in_row = index % groups_per_row(segment);
  const int64_t column = in_row * segment->group;
  return (Cursor){index, column, row * segment->row + column,
                  min64(segment->group, segment->row - column),
                  row * segment->row_bytes + in_row * bytes_of(code_type, segment->group)};
}

INLINE Cursor next_of(const Segment *segment, int code_type, int rotate, Cursor group) {
  const int64_t column = group.column + group.count == segment->row ? 0 : group.column + group.count;
  return (Cursor){group.index + 1, column, group.at + group.count,
                  min64(segment->group, segment->row - column),
                  group.codes_at + bytes_of(code_type, rotate ? segment->group : group.count)};
}

/* What a cast may do before it rounds to nearest. */
enum { DIRECT, SATURATING, STOCHASTIC };

INLINE void cast_vector(const char *from, int type, float inverse, char *to, int code_type, int mode,
                        uint32_t counter) {
  vf scaled = load(from, type) * inverse;
  if (mode != DIRECT) scaled = clamp(scaled, code_type_of(code_type).max);
  if (mode == STOCHASTIC) scaled = random_neighbour(scaled, code_type, lane_numbers() + counter);
  store_codes(to, code_type, scaled);
}

INLINE void cast_span(const char *values, int type, int64_t count, float scale, char *codes,
                      int code_type, int mode, uint32_t counter) {
  if (scale != scale) {
    memset(codes, 0, bytes_of(code_type, count));
    return;
  }
  const float inverse = 1.f / scale;
  const int64_t size = type_size(type);
  for (; count >= LANES; count -= LANES, counter += LANES) {
    __builtin_prefetch(values + 2 * PREFETCH_BYTES);
    __builtin_prefetch(codes + PREFETCH_BYTES / 2);
    cast_vector(values, type, inverse, codes, code_type, mode, counter);
    values += LANES * size, codes += bytes_of(code_type, LANES);
  }
  if (count) {
    char in[sizeof(vf)] = {}, out[LANES];
    memcpy(in, values, count * size);
    cast_vector(in, type, inverse, out, code_type, mode, counter);
    memcpy(codes, out, bytes_of(code_type, count));
  }
}

INLINE void encode_direct(const Segment *shared, const char *values, int type, char *codes,
                          int code_type, char *scales, int64_t first, int64_t last) {
  const Segment segment = *shared; /* a copy, which the stores below cannot alias */
  const int64_t size = type_size(type);
  Cursor group = cursor_at(&segment, code_type, first);
  float scale = scale_of(amax_of(values, type, group.count), code_type_of(code_type).max);
  while (group.index < last) {
    /* The next scale is found first, so that its latency hides behind this group's cast. */
    const Cursor next = next_of(&segment, code_type, 0, group);
    const uint32_t amax = amax_of(values + group.count * size, type, next.index < last ? next.count : 0);
    STORE(scales + 4 * group.index, scale);
    cast_span(values, type, group.count, scale, codes + group.codes_at, code_type, DIRECT, 0);
    values += group.count * size, group = next, scale = scale_of(amax, code_type_of(code_type).max);
  }
}

INLINE int64_t count_beyond(const char *values, int type, int64_t count, float limit) {
  vi found = {};
  int64_t total = 0;
  for (int64_t i = 0; i < count; i += LANES) {
    char in[sizeof(vf)] = {};
    memcpy(in, values + i * type_size(type), min64(LANES, count - i) * type_size(type));
    found -= (vf)((vu)load(in, type) & 0x7fffffff) > limit;
  }
  for (int lane = 0; lane < LANES; lane++) total += found[lane];
  return total;
}

/* One group, with limits or stochastic rounding. */
INLINE float encode_group(const Segment *segment, const char *values, int type, int64_t count,
                          int64_t at, char *codes, int code_type, Rounding *rounding) {
  uint32_t amax = amax_of(values, type, count);
  if (rounding->has_limits && amax < INFINITY_BITS) {
    const uint32_t limit = LOAD(uint32_t, &rounding->limit);
    if (amax > rounding->amax) rounding->amax = amax;
    if (rounding->limit > 0) {
      if (amax > limit) rounding->saturated += count_beyond(values, type, count, rounding->limit);
      amax = limit;
    }
  }
  const float scale = scale_of(amax, code_type_of(code_type).max);
  const uint32_t counter = rounding->stream + (uint32_t)(segment->offset + at);
  if (segment->stochastic) cast_span(values, type, count, scale, codes, code_type, STOCHASTIC, counter);
  else cast_span(values, type, count, scale, codes, code_type, SATURATING, 0);
  return scale;
}

INLINE void encode_adjusted(const Segment *segment, const char *values, int type, char *codes,
                            int code_type, char *scales, int64_t first, int64_t last,
                            Rounding *rounding) {
  for (Cursor group = cursor_at(segment, code_type, first); group.index < last;
       values += group.count * type_size(type), group = next_of(segment, code_type, 0, group))
    STORE(scales + 4 * group.index,
          encode_group(segment, values, type, group.count, group.at, codes + group.codes_at, code_type, rounding));
}

INLINE void encode_rotated(const Segment *shared, const char *values, int type, char *codes,
                           int code_type, char *scales, int64_t first, int64_t last,
                           Rounding *rounding) {
  const Segment segment = *shared;
  const int is_direct = !segment.stochastic && !rounding->has_limits;
  vf buffers[2][LARGEST_ROTATION / LANES];
  Cursor group = cursor_at(&segment, code_type, first);
  uint32_t amax = rotate(values, type, group.count, segment.group, buffers[first & 1]);
  while (group.index < last) {
    float scale = scale_of(amax, code_type_of(code_type).max);
    const Cursor next = next_of(&segment, code_type, 1, group);
    values += group.count * type_size(type);
    if (next.index < last) amax = rotate(values, type, next.count, segment.group, buffers[next.index & 1]);
    const char *rotated = (const char *)buffers[group.index & 1];
    char *to = codes + group.codes_at;
    if (is_direct && segment.group == COMMON_ROTATION)
      cast_span(rotated, F32, COMMON_ROTATION, scale, to, code_type, DIRECT, 0);
    else if (is_direct) cast_span(rotated, F32, segment.group, scale, to, code_type, DIRECT, 0);
    else scale = encode_group(&segment, rotated, F32, segment.group, group.at, to, code_type, rounding);
    STORE(scales + 4 * group.index, scale);
    group = next;
  }
}

INLINE void convert_span(const char *from, int type, int64_t count, float scale, char *to,
                         int to_type) {
  const int64_t to_size = type_size(to_type);
  const float multiplier = scale == scale ? scale * load_divisor(type) : NAN;
#pragma GCC unroll 2
  for (; count >= LANES; count -= LANES, from += bytes_of(type, LANES), to += LANES * to_size) {
    __builtin_prefetch(from + PREFETCH_BYTES / 2);
    if (to_type != ACCUMULATE) __builtin_prefetch(to + PREFETCH_BYTES);
    store(to, to_type, load(from, type) * multiplier, type == F32);
  }
  if (count) {
    char in[sizeof(vf)] = {}, out[sizeof(vf)] = {};
    memcpy(in, from, bytes_of(type, count));
    if (to_type == ACCUMULATE) memcpy(out, to, count * to_size);
    store(out, to_type, load(in, type) * multiplier, type == F32);
    memcpy(to, out, count * to_size);
  }
}

INLINE Cursor cursor_holding(const Segment *segment, int code_type, int64_t element) {
  const int64_t in_row = element % segment->row / segment->group;
  return cursor_at(segment, code_type, element / segment->row * groups_per_row(segment) + in_row);
}

INLINE void decode_direct(const Segment *shared, int type, const char *codes, const char *scales,
                          int64_t first, int64_t last, float factor, char *out, int out_type) {
  const Segment segment = *shared;
  Cursor group = cursor_holding(&segment, type, first);
  if (type == INT4 && (first - group.at) % 2) { /* the range starts in the middle of a byte */
    const char high = (uint8_t)codes[group.codes_at + (first - group.at) / 2] >> 4;
    convert_span(&high, type, 1, LOAD(float, scales + 4 * group.index) * factor, out, out_type);
    first++, out += type_size(out_type);
  }
  for (; first < last; group = next_of(&segment, type, 0, group)) {
    const int64_t count = min64(group.at + group.count, last) - first;
    convert_span(codes + group.codes_at + bytes_of(type, first - group.at), type, count,
                 LOAD(float, scales + 4 * group.index) * factor, out, out_type);
    first += count, out += count * type_size(out_type);
  }
}

INLINE void decode_rotated(const Segment *shared, int type, const char *codes, const char *scales,
                           int64_t first, int64_t last, float factor, char *out, int out_type,
                           int value_type) {
  const Segment segment = *shared;
  const float largest = largest_value(value_type);
  vf buffer[LARGEST_ROTATION / LANES];
  for (Cursor group = cursor_holding(&segment, type, first); first < last;
       group = next_of(&segment, type, 1, group)) {
    const int64_t count = min64(group.at + group.count, last) - first;
    const float stored = LOAD(float, scales + 4 * group.index), scale = stored == stored ? stored : NAN;
    if (count == COMMON_ROTATION && segment.group == COMMON_ROTATION) {
      vf registers[COMMON_ROTATION / LANES];
      rotate_back(codes + group.codes_at, type, COMMON_ROTATION, scale, largest, registers);
#pragma GCC unroll 8
      for (int i = 0; i < COMMON_ROTATION / LANES; i++) {
        char *to = out + i * LANES * type_size(out_type);
        if (out_type != ACCUMULATE) __builtin_prefetch(to + PREFETCH_BYTES);
        store(to, out_type, registers[i] * factor, 0);
      }
    } else {
      rotate_back(codes + group.codes_at, type, segment.group, scale, largest, buffer);
      convert_span((const char *)buffer + 4 * (first - group.at), F32, count, factor, out, out_type);
    }
    first += count, out += count * type_size(out_type);
  }
}
