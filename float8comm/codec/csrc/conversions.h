/* One vector at a time, between fp32 and each type.
 *
 * Type arguments of INLINE functions are constants, so each switch on them folds away. */
#pragma once
#include "primitives.h"

typedef struct {
  int mantissa, bias, fnuz;
  float max;
} CodeType;

INLINE CodeType code_type_of(int type) {
  switch (type) {
    case E4M3: return (CodeType){3, 7, 0, 448.f};
    case E5M2: return (CodeType){2, 15, 0, 57344.f};
    case E4M3_FNUZ: return (CodeType){3, 8, 1, 240.f};
    case INT8: return (CodeType){.max = 127.f};
    case INT4: return (CodeType){.max = 7.f};
    case NVFP4: return (CodeType){1, 1, 0, 6.f};
    default: return (CodeType){2, 16, 1, 57344.f};
  }
}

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
    case INT8: call(INT8); break;           \
    case INT4: call(INT4); break;           \
    default: call(E5M2_FNUZ); break;        \
  }

/* FP8 is read through fp16, whose bias differs: `load` gives the value divided by this. */
INLINE float load_divisor(int type) { return type == E4M3 ? 256.f : type == E4M3_FNUZ ? 128.f : 1.f; }

INLINE vf load(const char *from, int type) {
  if (type == F32) return LOAD(vf, from);
  if (type == BF16) return widen_bf16(LOAD(vh, from));
  if (type == F16) return widen_f16(LOAD(vh, from));
  if (type == INT8) return __builtin_convertvector(load_ints(from), vf);
  if (type == INT4) return __builtin_convertvector(load_nibbles(from), vf);
  if (type == NVFP4) {
    const vu nibbles = (vu)load_nibbles(from), magnitude = nibbles & 7;
    const float values[16] = {0, .5f, 1, 1.5f, 2, 3, 4, 6, -0.f, -.5f, -1, -1.5f, -2, -3, -4, -6};
    if (LANES == 16) return (vf)permuted(LOAD(vu, values), nibbles);
    const vu bits = LANES == 8 ? permuted(LOAD(vu, values), nibbles)
                               : SELECT(magnitude < 2, -magnitude & 0x3f000000, (magnitude << 22) + 0x3f000000);
    return (vf)(bits | (nibbles & 0x80000000));
  }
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
    if (type == NARROWED) bits &= ~((vu)((bits & 0x7fff0000) == 0x7f7f0000) >> 16);
    bits += 0x7fff + ((bits >> 16) & 1);
    store_high_halves(to, any_payload ? SELECT(values != values, (vu){} + 0x7fc00000, bits) : bits);
  }
}

/* The nearest code, in each lane's low byte. Adding a power of two whose last place is the code's
 * lets the FPU round, ties to even, and treats subnormal codes like the rest. */
INLINE vu nearest_code(vf values, int type) {
  if (type == INT8 || type == INT4) return (vu)(values + 0x1.8p23f) & (type == INT8 ? 0xff : 0xf);
  const CodeType format = code_type_of(type);
  const int dropped = 23 - format.mantissa;
  const uint32_t lowest = 128 - format.bias;
  const uint32_t rebias = -(lowest << format.mantissa) & 0xff;
  vu bits = (vu)values, magnitude = bits & 0x7fffffff;
  /* See LARGEST_ZERO in codec/microscaling.py. */
  if (type == NVFP4) magnitude = max_u32(magnitude, (vu)((vf)magnitude > 3.f / 16) & 0x3f000000);
  vu exponent = max_u32(bits & 0x7f800000, (vu){} + (lowest << 23));
  vf rounder = (vf)(exponent + ((dropped << 23) + rebias));
  vu code = ((vu)((vf)magnitude + rounder) + (exponent >> dropped)) & 0x7f;
  vu sign = type == NVFP4 ? (bits >> 28) & 8 : (bits >> 24) & 0x80;
  return code | (format.fnuz ? sign & (code + 0x7f) : sign); /* in fnuz, -0 would mean NaN */
}

INLINE void store_codes(char *to, int type, vf scaled) {
  if (type == INT4 || type == NVFP4) store_nibbles(to, nearest_code(scaled, type));
  else store_low_bytes(to, nearest_code(scaled, type));
}

INLINE vf clamp(vf values, float largest) {
  return max_f32((vf){} - largest, min_f32((vf){} + largest, values));
}

/* One of the two codes around each value, the nearer one the likelier. */
INLINE vf random_neighbour(vf values, int type, vu counters) {
  const CodeType format = code_type_of(type);
  const vf noise = (__builtin_convertvector((vi)(SCRAMBLE(counters) >> 16), vf) + 0.5f) * 0x1p-16f;
  vu step = (vu){} + (127 << 23);
  if (format.mantissa)
    step = max_u32((vu)values & 0x7f800000, (vu){} + ((128 - format.bias) << 23)) - (format.mantissa << 23);
  vf steps = (vf)((vu)values & 0x7fffffff) * (vf)((254u << 23) - step) + noise;
  steps = __builtin_convertvector(__builtin_convertvector(steps, vi), vf);
  return (vf)((vu)min_f32(steps * (vf)step, (vf){} + format.max) | ((vu)values & 0x80000000));
}
