#ifdef __x86_64__
#include <immintrin.h>

#define LANES 16
#define TARGET __attribute__((target("avx512f,avx512bw,avx512vl,avx512dq")))
#include "vectors.h"

INLINE vh load_bytes(const char *from) { return (vh)_mm256_cvtepi8_epi16(_mm_loadu_si128((void *)from)); }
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

#include "loops.h"

const Loops avx512_loops = LOOPS("avx512");
#endif
