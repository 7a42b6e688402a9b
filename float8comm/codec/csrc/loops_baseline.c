/* 128-bit vectors: NEON on Arm, and whatever the compiler has elsewhere. */
#define LANES 4
#define TARGET
#include "loops.h"

typedef int8_t vb __attribute__((vector_size(LANES)));

INLINE vh load_bytes(const char *from) {
  vb bytes;
  memcpy(&bytes, from, sizeof bytes);
  return __builtin_convertvector(bytes, vh);
}

typedef int8_t vbwide __attribute__((vector_size(2 * LANES)));

INLINE vwide load_wide_bytes(const char *from) { return __builtin_convertvector(LOAD(vbwide, from), vwide); }
INLINE void store_wide_bytes(char *to, vwide v) { STORE(to, __builtin_convertvector(v, vbwide)); }
INLINE vf widen_bf16(vh v) { return (vf)(__builtin_convertvector(v, vu) << 16); }

INLINE void store_high_halves(char *to, vu v) {
  vh halves = __builtin_convertvector(v >> 16, vh);
  memcpy(to, &halves, sizeof halves);
}

INLINE void store_low_bytes(char *to, vu v) {
  vb bytes = __builtin_convertvector(__builtin_convertvector(v, vh), vb);
  memcpy(to, &bytes, sizeof bytes);
}

INLINE vf min_f32(vf a, vf b) { return (vf)SELECT(a < b, a, b); }
INLINE vf max_f32(vf a, vf b) { return (vf)SELECT(a > b, a, b); }
INLINE vi load_ints(const char *from) { return __builtin_convertvector(load_bytes(from), vi); }

INLINE vi load_nibbles(const char *from) {
  return (vi)(((vu){} + LOAD(uint16_t, from)) << (28 - 4 * lane_numbers())) >> 28;
}

INLINE void store_nibbles(char *to, vu v) { to[0] = v[0] | v[1] << 4, to[1] = v[2] | v[3] << 4; }

INLINE vf swap_lanes(vf v, int distance) {
  return distance == 1 ? (vf){v[1], v[0], v[3], v[2]} : (vf){v[2], v[3], v[0], v[1]};
}

INLINE vf add_signed(vf a, vf b, vf signs) { return a + b * signs; }

INLINE unsigned lanes_set(vi v) { return (v[0] & 1) | (v[1] & 2) | (v[2] & 4) | (v[3] & 8); }

INLINE void store_chosen(uint32_t *to, vu v, unsigned lanes) {
  for (int lane = 0; lane < LANES; lane++) *to = v[lane], to += lanes >> lane & 1;
}

INLINE vu permuted(vu v, vu from) { return (vu){v[from[0] % 4], v[from[1] % 4], v[from[2] % 4], v[from[3] % 4]}; }
INLINE vu every_other(vu a, vu b, int first) { return (vu){a[first], a[first + 2], b[first], b[first + 2]}; }

#ifdef __aarch64__
#include <arm_neon.h>
#define NAME "neon"

INLINE vf widen_f16(vh v) { return (vf)vcvt_f32_f16((float16x4_t)v); }
INLINE vh narrow_f16(vf v) { return (vh)vcvt_f16_f32((float32x4_t)v); }
INLINE vu max_u32(vu a, vu b) { return (vu)vmaxq_u32((uint32x4_t)a, (uint32x4_t)b); }
INLINE vwide max_i16(vwide a, vwide b) { return (vwide)vmaxq_s16((int16x8_t)a, (int16x8_t)b); }
INLINE uint32_t reduce_max(vu v) { return vmaxvq_u32((uint32x4_t)v); }

#else
#define NAME "portable"

INLINE vu choose(vi mask, vu yes, vu no) { return ((vu)mask & yes) | (~(vu)mask & no); }
INLINE vu max_u32(vu a, vu b) { return choose(a > b, a, b); }
INLINE vwide max_i16(vwide a, vwide b) { return (vwide)choose((vi)(a > b), (vu)a, (vu)b); }

INLINE uint32_t reduce_max(vu v) {
  v = max_u32(v, (vu){v[2], v[3], v[0], v[1]});
  return v[0] > v[1] ? v[0] : v[1];
}

INLINE vf widen_f16(vh v) {
  vu bits = __builtin_convertvector(v, vu), magnitude = bits & 0x7fff;
  vu normal = (magnitude << 13) + (112 << 23);
  vu subnormal = (vu)(__builtin_convertvector((vi)magnitude, vf) * 0x1p-24f);
  vu special = choose(magnitude >= 0x7c00, normal | 0x7f800000, normal);
  return (vf)(choose(magnitude < 0x400, subnormal, special) | (bits & 0x80000000));
}

INLINE vh narrow_f16(vf v) {
  vu bits = (vu)v, magnitude = bits & 0x7fffffff;
  vu normal = (magnitude - (112 << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  vu subnormal = (vu)((vf)magnitude + 0.5f) - 0x3f000000;
  vu half = choose(magnitude < (113 << 23), subnormal, normal);
  half = choose(magnitude >= (143 << 23), 0x7c00 | ((vu)(v != v) & 0x200), half);
  return __builtin_convertvector(half | ((bits >> 16) & 0x8000), vh);
}
#endif

const Loops baseline_loops = LOOPS(NAME);
