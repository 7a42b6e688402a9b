#ifdef __x86_64__
#include <immintrin.h>

#define LANES 16
#define TARGET __attribute__((target("avx512f,avx512bw,avx512vl,avx512dq,bmi,bmi2")))
#include "loops.h"

INLINE vh load_bytes(const char *from) { return (vh)_mm256_cvtepi8_epi16(_mm_loadu_si128((void *)from)); }
INLINE vwide load_wide_bytes(const char *from) { return (vwide)_mm512_cvtepi8_epi16(LOAD(__m256i, from)); }
INLINE void store_wide_bytes(char *to, vwide v) { STORE(to, _mm512_cvtepi16_epi8((__m512i)v)); }
INLINE vf widen_bf16(vh v) { return (vf)((vu)_mm512_cvtepu16_epi32((__m256i)v) << 16); }
INLINE vf widen_f16(vh v) { return _mm512_cvtph_ps((__m256i)v); }
INLINE vh narrow_f16(vf v) { return (vh)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
INLINE vu max_u32(vu a, vu b) { return (vu)_mm512_max_epu32((__m512i)a, (__m512i)b); }
INLINE vwide max_i16(vwide a, vwide b) { return (vwide)_mm512_max_epi16((__m512i)a, (__m512i)b); }
INLINE uint32_t reduce_max(vu v) { return _mm512_reduce_max_epu32((__m512i)v); }

INLINE void store_high_halves(char *to, vu v) {
  const vwide odd = {1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
  __m512i halves = _mm512_permutexvar_epi16((__m512i)odd, (__m512i)v);
  _mm256_storeu_si256((void *)to, _mm512_castsi512_si256(halves));
}

INLINE void store_low_bytes(char *to, vu v) {
  _mm_storeu_si128((void *)to, _mm512_cvtepi32_epi8((__m512i)v));
}

INLINE vf min_f32(vf a, vf b) { return _mm512_min_ps(a, b); }
INLINE vf max_f32(vf a, vf b) { return _mm512_max_ps(a, b); }
INLINE vi load_ints(const char *from) { return (vi)_mm512_cvtepi8_epi32(_mm_loadu_si128((void *)from)); }

INLINE vi load_nibbles(const char *from) {
  __m512i bytes = _mm512_cvtepu8_epi64(_mm_loadl_epi64((void *)from));
  return (vi)_mm512_or_si512(_mm512_slli_epi64(bytes, 28), _mm512_slli_epi64(bytes, 56)) >> 28;
}

INLINE void store_nibbles(char *to, vu v) {
  __m512i pairs = _mm512_or_si512((__m512i)v, _mm512_srli_epi64((__m512i)v, 28));
  _mm_storel_epi64((void *)to, _mm512_cvtepi64_epi8(pairs));
}

INLINE vf swap_lanes(vf v, int distance) {
  if (distance == 1) return _mm512_permute_ps(v, 0xb1);
  if (distance == 2) return _mm512_permute_ps(v, 0x4e);
  return distance == 4 ? _mm512_shuffle_f32x4(v, v, 0xb1) : _mm512_shuffle_f32x4(v, v, 0x4e);
}

INLINE vf add_signed(vf a, vf b, vf signs) { return _mm512_fmadd_ps(b, signs, a); }

INLINE unsigned lanes_set(vi v) { return _mm512_movepi32_mask((__m512i)v); }

INLINE void store_chosen(uint32_t *to, vu v, unsigned lanes) {
  STORE(to, _mm512_mask_compress_epi32((__m512i)v, lanes, (__m512i)v));
}

INLINE vu permuted(vu v, vu from) { return (vu)_mm512_permutexvar_epi32((__m512i)from, (__m512i)v); }

INLINE vu every_other(vu a, vu b, int first) {
  return (vu)_mm512_permutex2var_epi32((__m512i)a, (__m512i)(2 * lane_numbers() + first), (__m512i)b);
}

/* With twice the lanes, the general loops take no more instructions, except for a sum. */
const Loops avx512_loops = LOOPS("avx512", .quick_sum = e4m3_avx2_sum);
#endif
