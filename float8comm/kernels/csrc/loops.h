/* The inner loops, written once over the primitives that each loops_*.c defines:
 *
 *   vf, vu        LANES floats, and as many uint32
 *   vh, vwide     LANES int16, and twice as many
 *   load_bytes    LANES bytes, sign-extended to vh
 *   widen_bf16, widen_f16, narrow_f16, store_high_halves, store_low_bytes
 *   max_u32, max_i16, reduce_max
 *
 * Type arguments of INLINE functions are constants, so each switch on them folds away.
 */
#include <math.h>

#define PREFETCH_BYTES 4096
#define SMALLEST_NORMAL 0x1p-126f

typedef struct {
  int mantissa, bias, fnuz;
  float max;
} Float8;

INLINE Float8 float8(int type) {
  switch (type) {
    case E4M3: return (Float8){3, 7, 0, 448.f};
    case E5M2: return (Float8){2, 15, 0, 57344.f};
    case E4M3_FNUZ: return (Float8){3, 8, 1, 240.f};
    default: return (Float8){2, 16, 1, 57344.f};
  }
}

#define LOAD(vector, from) ({ vector v_; memcpy(&v_, from, sizeof v_); v_; })
#define STORE(to, value) ({ __typeof__(value) v_ = value; memcpy(to, &v_, sizeof v_); })
#define SELECT(mask, yes, no) (((vu)(mask) & (vu)(yes)) | (~(vu)(mask) & (vu)(no)))

#define FOR_VALUE_TYPE(type, call) \
  switch (type) {                  \
    case F32: call(F32); break;    \
    case BF16: call(BF16); break;  \
    default: call(F16); break;     \
  }

#define FOR_CODE_TYPE(type, call)           \
  switch (type) {                           \
    case E4M3: call(E4M3); break;           \
    case E5M2: call(E5M2); break;           \
    case E4M3_FNUZ: call(E4M3_FNUZ); break; \
    default: call(E5M2_FNUZ); break;        \
  }

/* FP8 is read through fp16, whose bias differs: `load` gives the value divided by this. */
INLINE float load_divisor(int type) { return type == E4M3 ? 256.f : type == E4M3_FNUZ ? 128.f : 1.f; }

INLINE vf load(const char *from, int type) {
  if (type == F32) return LOAD(vf, from);
  if (type == BF16) return widen_bf16(LOAD(vh, from));
  if (type == F16) return widen_f16(LOAD(vh, from));
  vh codes = load_bytes(from);
  if (type == E5M2) return widen_f16(codes * 256);
  if (type == E5M2_FNUZ) {
    /* Its top exponent is finite, unlike fp16's: take that one down a step first. */
    vh top = (codes & 0x7c) == 0x7c;
    vh half = ((codes + top * 4) * 256) | ((codes == -128) & 0x7e00);
    return widen_f16(half) * widen_f16(0x3800 - top * 0x400);
  }
  vh half = (codes * 128) & (int16_t)0xbfff;
  if (type == E4M3) return widen_f16(half | ((half + 0x80) & 0x4000)); /* 0x7f carries to NaN */
  return widen_f16(half | ((codes == -128) & 0x7e00));
}

/* Rounding would carry out of a NaN whose payload is all ones. Only fp32 input can hold one. */
INLINE void store(char *to, int type, vf values, int any_payload) {
  if (type == F32) {
    STORE(to, values);
  } else if (type == ACCUMULATE) {
    STORE(to, LOAD(vf, to) + values);
  } else if (type == F16) {
    STORE(to, narrow_f16(values));
  } else {
    vu bits = (vu)values;
    bits += 0x7fff + ((bits >> 16) & 1);
    store_high_halves(to, any_payload ? SELECT(values != values, (vu){} + 0x7fc00000, bits) : bits);
  }
}

/* The nearest code, in each lane's low byte. Adding a power of two whose last place is the code's
 * lets the FPU round, ties to even, and treats subnormal codes like the rest. */
INLINE vu nearest_code(vf values, int type) {
  const Float8 format = float8(type);
  const int dropped = 23 - format.mantissa;
  const uint32_t lowest = 128 - format.bias;
  const uint32_t rebias = -(lowest << format.mantissa) & 0xff;
  vu bits = (vu)values;
  vu exponent = max_u32(bits & 0x7f800000, (vu){} + (lowest << 23));
  vf rounder = (vf)(exponent + ((dropped << 23) + rebias));
  vu code = ((vu)((vf)(bits & 0x7fffffff) + rounder) + (exponent >> dropped)) & 0x7f;
  vu sign = (bits >> 24) & 0x80;
  return code | (format.fnuz ? sign & (code + 0x7f) : sign); /* in fnuz, -0 would mean NaN */
}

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

INLINE float scale_of(uint32_t amax, int code_type) {
  if (amax >= 0x7f800000) return NAN;
  if (amax == 0) return 1.f;
  float scale = LOAD(float, &amax) / float8(code_type).max;
  return scale > SMALLEST_NORMAL ? scale : SMALLEST_NORMAL;
}

INLINE void cast_span(const char *values, int type, int64_t count, float scale, char *codes,
                      int code_type) {
  if (scale != scale) {
    memset(codes, 0, count);
    return;
  }
  const float inverse = 1.f / scale;
  const int64_t size = type_size(type);
  int64_t i = 0;
#pragma GCC unroll 4
  for (; i + LANES <= count; i += LANES) {
    __builtin_prefetch(values + i * size + 2 * PREFETCH_BYTES);
    __builtin_prefetch(codes + i + PREFETCH_BYTES / 2);
    store_low_bytes(codes + i, nearest_code(load(values + i * size, type) * inverse, code_type));
  }
  if (i < count) {
    char in[sizeof(vf)] = {}, out[LANES];
    memcpy(in, values + i * size, (count - i) * size);
    store_low_bytes(out, nearest_code(load(in, type) * inverse, code_type));
    memcpy(codes + i, out, count - i);
  }
}

INLINE void encode_groups(const Segment *segment, const char *values, int type, char *codes,
                          int code_type, char *scales, int64_t first, int64_t last) {
  const int64_t row = segment->row, group = segment->group, size = type_size(type);
  int64_t column = first % groups_per_row(segment) * group;
  int64_t at = first / groups_per_row(segment) * row + column;
  int64_t count = min64(group, row - column);
  float scale = scale_of(amax_of(values + at * size, type, count), code_type);
  for (int64_t index = first; index < last; index++) {
    /* The next scale is found first, so that its latency hides behind this group's cast. */
    column = column + count == row ? 0 : column + count;
    const int64_t next_count = index + 1 < last ? min64(group, row - column) : 0;
    const float next = scale_of(amax_of(values + (at + count) * size, type, next_count), code_type);
    STORE(scales + 4 * index, scale);
    cast_span(values + at * size, type, count, scale, codes + at, code_type);
    at += count, count = next_count, scale = next;
  }
}

INLINE void convert_span(const char *from, int type, int64_t count, float scale, char *to,
                         int to_type) {
  const int64_t size = type_size(type), to_size = type_size(to_type);
  const float multiplier = scale == scale ? scale * load_divisor(type) : NAN;
  int64_t i = 0;
#pragma GCC unroll 4
  for (; i + LANES <= count; i += LANES) {
    __builtin_prefetch(from + i * size + PREFETCH_BYTES / 2);
    if (to_type != ACCUMULATE) __builtin_prefetch(to + i * to_size + PREFETCH_BYTES);
    store(to + i * to_size, to_type, load(from + i * size, type) * multiplier, type == F32);
  }
  if (i < count) {
    char in[sizeof(vf)] = {}, out[sizeof(vf)] = {};
    memcpy(in, from + i * size, (count - i) * size);
    if (to_type == ACCUMULATE) memcpy(out, to + i * to_size, (count - i) * to_size);
    store(out, to_type, load(in, type) * multiplier, type == F32);
    memcpy(to + i * to_size, out, (count - i) * to_size);
  }
}

INLINE void decode_range(const Segment *segment, int type, const char *codes, const char *scales,
                         int64_t first, int64_t last, float factor, char *out, int out_type) {
  if (type_size(type) > 1) {
    convert_span(codes + first * type_size(type), type, last - first, factor, out, out_type);
    return;
  }
  const int64_t row = segment->row, group = segment->group;
  int64_t column = first % row;
  int64_t index = first / row * groups_per_row(segment) + column / group;
  int64_t count = min64(group - column % group, row - column);
  while (first < last) {
    count = min64(count, last - first);
    convert_span(codes + first, type, count, LOAD(float, scales + 4 * index) * factor, out, out_type);
    first += count, out += count * type_size(out_type), index++;
    column = column + count == row ? 0 : column + count;
    count = min64(group, row - column);
  }
}

TARGET static uint32_t amax(const char *values, int type, int64_t count) {
#define CALL(T) return amax_of(values, T, count)
  FOR_VALUE_TYPE(type, CALL)
#undef CALL
}

TARGET static float scale_for(uint32_t largest, int code_type) { return scale_of(largest, code_type); }

TARGET static void cast(const char *values, int type, int64_t count, float scale, char *codes,
                        int code_type) {
#define WITH_VALUES(T) cast_span(values, T, count, scale, codes, C)
#define WITH_CODES(T) { enum { C = T }; FOR_VALUE_TYPE(type, WITH_VALUES) }
  FOR_CODE_TYPE(code_type, WITH_CODES)
#undef WITH_VALUES
}

TARGET static void encode(const Segment *segment, const char *values, int type, char *codes,
                          char *scales, int64_t first, int64_t last) {
#define WITH_VALUES(T) encode_groups(segment, values, T, codes, C, scales, first, last)
  FOR_CODE_TYPE(segment->type, WITH_CODES)
#undef WITH_VALUES
#undef WITH_CODES
}

INLINE void decode_to(const Segment *segment, const char *codes, const char *scales, int64_t first,
                      int64_t last, float factor, char *out, int out_type) {
#define CALL(T) decode_range(segment, T, codes, scales, first, last, factor, out, out_type)
  if (segment->group) {
    FOR_CODE_TYPE(segment->type, CALL)
  } else {
    FOR_VALUE_TYPE(segment->type, CALL)
  }
#undef CALL
}

TARGET static void decode(const Segment *segment, const char *codes, const char *scales,
                          int64_t first, int64_t last, float factor, char *out, int out_type) {
#define CALL(T) decode_to(segment, codes, scales, first, last, factor, out, T)
  if (out_type == ACCUMULATE) {
    CALL(ACCUMULATE);
  } else {
    FOR_VALUE_TYPE(out_type, CALL)
  }
#undef CALL
}

#define LOOPS(name) {name, amax, scale_for, cast, encode, decode}
