/* MXFP8 and NVFP4, a tile at a time. codec/microscaling.py defines the results. Groups are short,
 * so the maxima and scales of LANES of them are found together. */
#pragma once
#include "groups.h"

#define MICRO_TILE 2048
#define SMALLEST_OUTER 0x1p-117f

INLINE int micro_group(int format) { return format == MXFP8 ? 32 : 16; }
INLINE int micro_codes(int format) { return format == MXFP8 ? E4M3 : NVFP4; }
INLINE int outer_bytes(int format) { return format == MXFP8 ? 0 : 4; }

/* The bytes of the scales of so many elements, from the start of a segment's group to no further than its end. */
INLINE int64_t scale_bytes(int format, int64_t count) {
  return outer_bytes(format) + (count + micro_group(format) - 1) / micro_group(format);
}

/* The largest magnitude in each of LANES groups, as fp32 bits. */
INLINE vu group_maxima(const char *values, const int type, const int group) {
  const int vectors = group * type_size(type) / 4;
  vu largest[32];
#pragma GCC unroll 32
  for (int i = 0; i < vectors; i++)
    largest[i] = LOAD(vu, values + i * sizeof(vu)) & (type == F32 ? 0x7fffffff : 0x7fff7fff);
#pragma GCC unroll 5
  for (int left = vectors / 2; left; left /= 2) {
#pragma GCC unroll 16
    for (int i = 0; i < left; i++) {
      const vu even = every_other(largest[2 * i], largest[2 * i + 1], 0);
      const vu odd = every_other(largest[2 * i], largest[2 * i + 1], 1);
      largest[i] = type == F32 ? max_u32(even, odd) : (vu)max_i16((vwide)even, (vwide)odd);
    }
  }
  if (type == F32) return largest[0];
  const vu high = max_u32(largest[0], largest[0] << 16) & 0xffff0000;
  if (type == BF16) return high;
  char halves[sizeof(vh)];
  store_high_halves(halves, high);
  return (vu)load(halves, F16);
}

/* Each of these stores the scales, and turns the maxima into what the values are multiplied by. That
 * is NaN where the codes are to be zero. */
INLINE void mx_scales(uint32_t *maxima, char *scales) {
  for (int at = 0; at < MICRO_TILE / 32; at += LANES) {
    const vu amax = LOAD(vu, maxima + at), is_finite = (vu)(amax < INFINITY_BITS);
    const vu exponent = max_u32((amax + 0x1fffff) >> 23, (vu){} + 8) - 8;
    store_low_bytes(scales + at, SELECT(is_finite, exponent, (vu){} + 255));
    STORE(maxima + at, SELECT(exponent == 0, (vu){} + 127, 254 - exponent) << 23 | ~is_finite);
  }
}

/* Each `span` elements have an outer scale. */
INLINE void nvfp4_scales(uint32_t *maxima, char *scales, int span) {
  const int count = span / 16;
  float outers[MICRO_TILE / 16];
  char inners[MICRO_TILE / 16];
  for (int first = 0; first < MICRO_TILE / 16; first += count) {
    const uint32_t largest = amax_of((char *)(maxima + first), F32, count);
    const float outer = largest ? scale_of(largest, 6 * 448.f) : 0;
    for (int at = first; at < first + count; at++) outers[at] = outer < SMALLEST_OUTER ? SMALLEST_OUTER : outer;
  }
  for (int at = 0; at < MICRO_TILE / 16; at += LANES) {
    const vf outer = LOAD(vf, outers + at), ratio = LOAD(vf, maxima + at) * (1.f / outer) * (1.f / 6);
    const vf inner = max_f32(min_f32(ratio, (vf){} + 448.f), (vf){} + 0x1p-9f);
    store_codes(inners + at, E4M3, (vf)SELECT(outer == outer, inner, (vf){}));
    STORE(maxima + at, 1.f / (load(inners + at, E4M3) * load_divisor(E4M3) * outer));
  }
  for (int first = 0; first < MICRO_TILE / 16; first += count, scales += 4 + count) {
    STORE(scales, outers[first]);
    memcpy(scales + 4, inners + first, count);
  }
}

/* A scale that is a power of two only moves an exponent, so between bf16 and MXFP8 these work on the bits, in
 * lanes of 16. Each returns false, for the general code to take over, if the group has a subnormal code. */
INLINE int is_ordinary(int exponent) { return exponent > 10 && exponent < 247; }

INLINE int mx_from_bf16(const char *values, int exponent, char *codes) {
  vwide is_subnormal = {};
#pragma GCC unroll 4
  for (int at = 0; at < 32; at += 2 * LANES) {
    const vwide bits = LOAD(vwide, values + 2 * at), moved = (bits & 0x7fff) - (int16_t)((exponent - 7) * 128);
    is_subnormal |= (vuwide)(moved + 3 * 128) < 4 * 128;
    const vwide code = max_i16((moved + 7 + (moved >> 4 & 1)) >> 4, (vwide){});
    store_wide_bytes(codes + at, code | (bits >> 8 & 0x80));
  }
  return !lanes_set((vi)is_subnormal != 0);
}

INLINE int bf16_from_mx(const char *codes, int exponent, char *out) {
  vwide is_special = {};
#pragma GCC unroll 4
  for (int at = 0; at < 32; at += 2 * LANES) {
    const vwide code = load_wide_bytes(codes + at), magnitude = code & 0x7f, is_nonzero = magnitude > 0;
    is_special |= ((vuwide)(magnitude - 8) > 0x7e - 8) & is_nonzero;
    STORE(out + 2 * at, ((magnitude * 16 + (int16_t)((exponent - 7) * 128)) & is_nonzero) | (code & (int16_t)0x8000));
  }
  return !lanes_set((vi)is_special != 0);
}

INLINE void encode_tile(const int format, const char *values, const int type, char *codes, char *scales, int span) {
  const int group = micro_group(format), code_type = micro_codes(format), size = type_size(type);
  uint32_t maxima[MICRO_TILE / 16];
  for (int at = 0; at < MICRO_TILE; at += LANES * group)
    STORE(maxima + at / group, group_maxima(values + at * size, type, group));
  format == MXFP8 ? mx_scales(maxima, scales) : nvfp4_scales(maxima, scales, span);
  for (int index = 0; index < MICRO_TILE / group; index++) {
    const float inverse = LOAD(float, maxima + index);
    char *const to = codes + bytes_of(code_type, index * group);
    if (__builtin_expect(inverse != inverse, 0)) {
      memset(to, 0, bytes_of(code_type, group));
      continue;
    }
    for (int at = 0; at < group * size; at += 64)
      __builtin_prefetch(values + (index * group + 2 * MICRO_TILE) * size + at);
    __builtin_prefetch(to + PREFETCH_BYTES / 2);
    const int exponent = (uint8_t)scales[index];
    if (format == MXFP8 && type == BF16 && is_ordinary(exponent) && mx_from_bf16(values + 64 * index, exponent, to))
      continue;
#pragma GCC unroll 8
    for (int at = 0; at < group; at += LANES)
      cast_vector(values + (index * group + at) * size, type, inverse, to + bytes_of(code_type, at), code_type,
                  format == MXFP8 ? DIRECT : SATURATING, 0);
  }
}

/* The segment's groups [first, last), as many at a time as fill a tile. `values` starts at the first. */
INLINE void encode_micro(const int format, const Segment *segment, const char *values, const int type, char *codes,
                         char *scales, int64_t first, int64_t last) {
  _Alignas(64) char padded[4 * MICRO_TILE], own_codes[MICRO_TILE], own_scales[MICRO_TILE / 8];
  const int code_type = micro_codes(format), size = type_size(type), span = segment->group;
  for (int64_t index = first; index < last; index += MICRO_TILE / span) {
    const int groups = min64(MICRO_TILE / span, last - index);
    const Cursor start = cursor_at(segment, code_type, index);
    const int64_t count = cursor_at(segment, code_type, index + groups).at - start.at;
    const int has_gaps = count < MICRO_TILE;
    char *const scales_to = scales + index * scale_bytes(format, span);
#define FOR_EACH_GROUP                                                       \
  for (Cursor group = start; has_gaps && group.index < index + groups; \
       group = next_of(segment, code_type, 0, group))
    if (has_gaps) memset(padded, 0, MICRO_TILE * size);
    FOR_EACH_GROUP
      memcpy(padded + (group.index - index) * span * size, values + (group.at - start.at) * size, group.count * size);
    encode_tile(format, has_gaps ? padded : values, type, has_gaps ? own_codes : codes + start.codes_at,
                has_gaps ? own_scales : scales_to, span);
    FOR_EACH_GROUP
      memcpy(codes + group.codes_at, own_codes + bytes_of(code_type, (group.index - index) * span),
             bytes_of(code_type, group.count));
#undef FOR_EACH_GROUP
    if (has_gaps) memcpy(scales_to, own_scales, groups * scale_bytes(format, span == MICRO_TILE ? count : span));
    values += count * size;
  }
}

/* For a short group, or a scale near the top of the range. */
TARGET __attribute__((noinline)) static void decode_rare_mx(const char *codes, int exponent, int64_t count,
                                                            int value_type, float *out) {
  const float scale = exponent == 255 ? NAN : ((vf)((vu){} + (exponent ? exponent << 23 : 1 << 22)))[0];
  for (int at = 0; at < count; at += LANES) {
    const vf code = load_padded(codes, E4M3, at, count) * load_divisor(E4M3);
    const vi is_rounded_up = ((vf)((vu)code & 0x7fffffff) == 256.f) & -(exponent == (value_type == F16 ? 135 : 247));
    STORE(out + at, SELECT(is_rounded_up, code * 0x1p-8f * largest_value(value_type), code * scale));
  }
}

INLINE void decode_mx_group(const char *codes, int exponent, int64_t count, float factor, char *out,
                            const int out_type, int value_type) {
  if (__builtin_expect(count < 32 || exponent >= (value_type == F16 ? 135 : 247), 0)) {
    float values[32];
    decode_rare_mx(codes, exponent, count, value_type, values);
    return convert_span((char *)values, F32, count, factor, out, out_type);
  }
  const vf scale = (vf)((vu){} + ((exponent + 8) << 23)); /* with the load's divisor */
  __builtin_prefetch(codes + PREFETCH_BYTES / 2);
  if (out_type != ACCUMULATE) __builtin_prefetch(out + PREFETCH_BYTES);
  if (out_type == BF16 && factor == 1.f && is_ordinary(exponent) && bf16_from_mx(codes, exponent, out)) return;
#pragma GCC unroll 8
  for (int at = 0; at < 32; at += LANES)
    store(out + at * type_size(out_type), out_type, load(codes + at, E4M3) * scale * factor, 0);
}

/* Elements [first, last) of one of the segment's groups, where `first` is the first to have its scale. */
INLINE void decode_micro_span(const int format, const char *codes, const char *scales, int64_t first, int64_t last,
                              float factor, char *out, const int out_type, int value_type) {
  const int64_t size = type_size(out_type);
  if (format == MXFP8) {
    for (; first < last; first += 32, out += 32 * size)
      decode_mx_group(codes + first, (uint8_t)scales[first / 32], min64(32, last - first), factor, out, out_type,
                      value_type);
    return;
  }
  const int64_t count = last - first, groups = (count + 15) / 16;
  float products[MICRO_TILE / 16];
  for (int at = 0; at < groups; at += LANES) {
    const vf inner = load_padded(scales + 4 + first / 16, E4M3, at, groups) * load_divisor(E4M3);
    STORE(products + at, inner * LOAD(float, scales) * factor);
  }
  for (int index = 0; index < count / 16; index++)
    convert_span(codes + first / 2 + 8 * index, NVFP4, 16, products[index], out + 16 * index * size, out_type);
  if (count % 16)
    convert_span(codes + last / 16 * 8, NVFP4, count % 16, products[groups - 1], out + count / 16 * 16 * size,
                 out_type);
}

/* Elements [first, last) of the segment. */
INLINE void decode_micro(const int format, const Segment *shared, const char *codes, const char *scales,
                         int64_t first, int64_t last, float factor, char *out, const int out_type, int value_type) {
  const Segment segment = *shared;
  const int code_type = micro_codes(format);
  for (Cursor group = cursor_holding(&segment, code_type, first); first < last;
       group = next_of(&segment, code_type, 0, group)) {
    const char *const own_codes = codes + group.codes_at;
    const char *const own_scales = scales + group.index * scale_bytes(format, segment.group);
    const int64_t from = first - group.at, to = min64(group.count, last - group.at);
    if (__builtin_expect(from % micro_group(format), 0)) { /* among rows, a range may start anywhere */
      float values[MICRO_TILE];
      decode_micro_span(format, own_codes, own_scales, 0, to, factor, (char *)values, F32, value_type);
      convert_span((char *)(values + from), F32, to - from, 1.f, out, out_type);
    } else {
      decode_micro_span(format, own_codes, own_scales, from, to, factor, out, out_type, value_type);
    }
    first += to - from, out += (to - from) * type_size(out_type);
  }
}
