/* Picks the loop for each type. It is compiled once for each instruction set. */
#pragma once
#include "delta_loops.h"
#include "groups.h"
#include "microscaling.h"

TARGET static uint32_t amax(const char *values, int type, int64_t count) {
#define CALL(T) return amax_of(values, T, count)
  FOR_VALUE_TYPE(type, CALL)
#undef CALL
}

TARGET static float scale_for(uint32_t largest, int code_type) { return scale_of(largest, code_type_of(code_type).max); }

#define WITH_CODES(T) { enum { C = T }; FOR_VALUE_TYPE(type, WITH_VALUES) }

TARGET static void cast(const char *values, int type, int64_t count, float scale, char *codes,
                        int code_type) {
#define WITH_VALUES(T) cast_span(values, T, count, scale, codes, C, DIRECT, 0)
  FOR_CODE_TYPE(code_type, WITH_CODES)
#undef WITH_VALUES
}

TARGET static void encode(const Segment *segment, const char *values, int type, char *codes,
                          char *scales, int64_t first, int64_t last, Rounding *rounding) {
  if (segment->type >= MXFP8) {
#define WITH_VALUES(T) encode_micro(C, segment, values, T, codes, scales, first, last)
    if (segment->type == MXFP8) WITH_CODES(MXFP8) else WITH_CODES(NVFP4)
#undef WITH_VALUES
  } else if (segment->rotate) {
#define CALL(T) encode_rotated(segment, values, type, codes, T, scales, first, last, rounding)
    FOR_CODE_TYPE(segment->type, CALL)
#undef CALL
  } else if (segment->stochastic || rounding->has_limits) {
#define WITH_VALUES(T) encode_adjusted(segment, values, T, codes, C, scales, first, last, rounding)
    FOR_CODE_TYPE(segment->type, WITH_CODES)
#undef WITH_VALUES
  } else {
#define WITH_VALUES(T) encode_direct(segment, values, T, codes, C, scales, first, last)
    FOR_CODE_TYPE(segment->type, WITH_CODES)
#undef WITH_VALUES
  }
}

INLINE void decode_to(const Segment *segment, const char *codes, const char *scales, int64_t first,
                      int64_t last, float factor, char *out, int out_type, int value_type) {
  if (!has_scales(segment)) {
#define CALL(T) convert_span(codes + first * type_size(T), T, last - first, factor, out, out_type)
    FOR_VALUE_TYPE(segment->type, CALL)
#undef CALL
  } else if (segment->type == MXFP8) {
    decode_micro(MXFP8, segment, codes, scales, first, last, factor, out, out_type, value_type);
  } else if (segment->type == NVFP4) {
    decode_micro(NVFP4, segment, codes, scales, first, last, factor, out, out_type, value_type);
  } else if (segment->rotate) {
#define CALL(T) decode_rotated(segment, T, codes, scales, first, last, factor, out, out_type, value_type)
    FOR_CODE_TYPE(segment->type, CALL)
#undef CALL
  } else {
#define CALL(T) decode_direct(segment, T, codes, scales, first, last, factor, out, out_type)
    FOR_CODE_TYPE(segment->type, CALL)
#undef CALL
  }
}

TARGET static void decode(const Segment *segment, const char *codes, const char *scales,
                          int64_t first, int64_t last, float factor, char *out, int out_type,
                          int value_type) {
#define CALL(T) decode_to(segment, codes, scales, first, last, factor, out, T, value_type)
  if (out_type == ACCUMULATE) {
    CALL(ACCUMULATE);
  } else if (out_type == NARROWED) {
    convert_span(codes + 4 * first, F32, last - first, factor, out, NARROWED);
  } else {
    FOR_VALUE_TYPE(out_type, CALL)
  }
#undef CALL
}

#define LOOPS(name, ...) \
  {name, amax, scale_for, cast, encode, decode, encode_block, apply_block, checksum, __VA_ARGS__}
