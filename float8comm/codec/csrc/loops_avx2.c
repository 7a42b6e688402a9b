#ifdef __x86_64__
#include <immintrin.h>

#define LANES 8
#define TARGET __attribute__((target("avx2,f16c,bmi,bmi2")))
#include "loops.h"

INLINE vh load_bytes(const char *from) { return (vh)_mm_cvtepi8_epi16(_mm_loadl_epi64((void *)from)); }
INLINE vwide load_wide_bytes(const char *from) { return (vwide)_mm256_cvtepi8_epi16(LOAD(__m128i, from)); }
INLINE vf widen_bf16(vh v) { return (vf)((vu)_mm256_cvtepu16_epi32((__m128i)v) << 16); }
INLINE vf widen_f16(vh v) { return _mm256_cvtph_ps((__m128i)v); }
INLINE vh narrow_f16(vf v) { return (vh)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
INLINE vu max_u32(vu a, vu b) { return (vu)_mm256_max_epu32((__m256i)a, (__m256i)b); }
INLINE vwide max_i16(vwide a, vwide b) { return (vwide)_mm256_max_epi16((__m256i)a, (__m256i)b); }

INLINE uint32_t reduce_max(vu v) {
  __m128i m = _mm_max_epu32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
  m = _mm_max_epu32(m, _mm_shuffle_epi32(m, 0x4e));
  return _mm_cvtsi128_si32(_mm_max_epu32(m, _mm_shuffle_epi32(m, 0xb1)));
}

INLINE __m128i pack_halves(vu v) {
  return _mm_packus_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
}

INLINE void store_wide_bytes(char *to, vwide v) {
  STORE(to, _mm_packus_epi16(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1)));
}

INLINE void store_high_halves(char *to, vu v) { _mm_storeu_si128((void *)to, pack_halves(v >> 16)); }

INLINE void store_low_bytes(char *to, vu v) {
  __m128i halves = pack_halves(v);
  _mm_storel_epi64((void *)to, _mm_packus_epi16(halves, halves));
}

INLINE vf min_f32(vf a, vf b) { return _mm256_min_ps(a, b); }
INLINE vf max_f32(vf a, vf b) { return _mm256_max_ps(a, b); }
INLINE vi load_ints(const char *from) { return (vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64((void *)from)); }

INLINE vi load_nibbles(const char *from) {
  return (vi)(((vu){} + LOAD(uint32_t, from)) << (28 - 4 * lane_numbers())) >> 28;
}

INLINE void store_nibbles(char *to, vu v) {
  __m128i pairs = _mm_madd_epi16(pack_halves(v), _mm_set1_epi32(0x100001));
  STORE(to, _mm_cvtsi128_si32(_mm_shuffle_epi8(pairs, _mm_set1_epi32(0x0c080400))));
}

INLINE vf swap_lanes(vf v, int distance) {
  if (distance == 1) return _mm256_permute_ps(v, 0xb1);
  return distance == 2 ? _mm256_permute_ps(v, 0x4e) : _mm256_permute2f128_ps(v, v, 1);
}

INLINE vf add_signed(vf a, vf b, vf signs) { return a + b * signs; }

INLINE unsigned lanes_set(vi v) { return _mm256_movemask_ps((__m256)v); }
INLINE vu permuted(vu v, vu from) { return (vu)_mm256_permutevar8x32_epi32((__m256i)v, (__m256i)from); }

/* For each choice of lanes, their numbers in order, 4 bits each. */
#define PLACED(lanes, i) ((((lanes) >> i & 1u) * i) << 4 * __builtin_popcount((lanes) & ((1 << i) - 1)))
#define ORDER(n) \
  (PLACED(n, 1) | PLACED(n, 2) | PLACED(n, 3) | PLACED(n, 4) | PLACED(n, 5) | PLACED(n, 6) | PLACED(n, 7))
#define ORDERS_4(n) ORDER(n), ORDER(n + 1), ORDER(n + 2), ORDER(n + 3)
#define ORDERS_16(n) ORDERS_4(n), ORDERS_4(n + 4), ORDERS_4(n + 8), ORDERS_4(n + 12)
#define ORDERS_64(n) ORDERS_16(n), ORDERS_16(n + 16), ORDERS_16(n + 32), ORDERS_16(n + 48)
static const uint32_t orders[256] = {ORDERS_64(0), ORDERS_64(64), ORDERS_64(128), ORDERS_64(192)};

INLINE void store_chosen(uint32_t *to, vu v, unsigned lanes) {
  STORE(to, permuted(v, ((vu){} + orders[lanes]) >> 4 * lane_numbers()));
}

INLINE vu every_other(vu a, vu b, int first) {
  const __m256 in_halves = first ? _mm256_shuffle_ps((__m256)a, (__m256)b, 0xdd)
                                 : _mm256_shuffle_ps((__m256)a, (__m256)b, 0x88);
  return (vu)_mm256_permute4x64_pd((__m256d)in_halves, 0xd8);
}

const Loops avx2_loops = LOOPS("avx2", e4m3_avx2_encode, e4m3_avx2_sum, e4m3_avx2_sum);
#endif
