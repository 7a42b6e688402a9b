/* The default format, 32 or 64 elements at a time. It takes under half the instructions of the
 * general loops, by working on 16-bit lanes where it can and by summing all terms in registers. */
#ifdef __x86_64__
#include <immintrin.h>

#define LANES 8
#define TARGET __attribute__((target("avx2,f16c")))
#include "scales.h"
#include "vectors.h"

#define BLOCK 64
#define BATCH_ELEMENTS 1024 /* whose scales are found together, so that their divisions overlap */
#define AHEAD 2048          /* elements to prefetch */

#define SET16 _mm256_set1_epi16
#define SET32 _mm256_set1_epi32
#define UNROLLED(i, count) _Pragma("GCC unroll 8") for (int i = 0; i < (count); i++)

static int fits(const Segment *segment, int type) {
  return segment->type == E4M3 && !segment->rotate && segment->row == segment->numel &&
         segment->group % BLOCK == 0 && type != F16;
}

INLINE __m256i load(const char *from) { return _mm256_loadu_si256((const void *)from); }

INLINE uint32_t amax_of(const char *values, int type, int64_t count) {
  __m256i largest[2] = {};
  for (int64_t at = 0; at < count * type_size(type); at += 64) {
    UNROLLED(i, 2) {
      const __m256i bits = load(values + at + 32 * i);
      largest[i] = type == F32 ? _mm256_max_epu32(largest[i], bits & SET32(0x7fffffff))
                               : _mm256_max_epu16(largest[i], bits & SET16(0x7fff));
    }
  }
  __m256i both = type == F32 ? _mm256_max_epu32(largest[0], largest[1]) : _mm256_max_epu16(largest[0], largest[1]);
  __m128i low = _mm256_castsi256_si128(both), high = _mm256_extracti128_si256(both, 1);
  if (type == BF16) return (uint32_t)~_mm_cvtsi128_si32(_mm_minpos_epu16(~_mm_max_epu16(low, high))) << 16;
  low = _mm_max_epu32(low, high);
  low = _mm_max_epu32(low, _mm_shuffle_epi32(low, 0x4e));
  return _mm_cvtsi128_si32(_mm_max_epu32(low, _mm_shuffle_epi32(low, 0xb1)));
}

/* As nearest_code in conversions.h, for two vectors of magnitudes, packed into 16-bit lanes. */
INLINE __m256i nearest_codes(__m256i first, __m256i second, __m256 inverse) {
  __m256i both[2] = {first, second};
  UNROLLED(i, 2) {
    const __m256 scaled = (__m256)both[i] * inverse;
    const __m256i exponent = _mm256_max_epu32((__m256i)scaled & SET32(0x7f800000), SET32(121 << 23));
    const __m256 rounded = scaled + (__m256)_mm256_add_epi32(exponent, SET32(20 << 23));
    /* The low half counts steps, and the high half is the exponent times 128. */
    both[i] = _mm256_madd_epi16((__m256i)rounded, SET32(1 << 16 | 16));
  }
  return _mm256_sub_epi16(_mm256_srli_epi16(_mm256_packus_epi32(both[0], both[1]), 4), SET16(141 * 8));
}

INLINE void cast_32(const char *values, int type, __m256 inverse, char *codes) {
  __m256i magnitudes[2], signs[2];
  UNROLLED(i, 2) {
    if (type == BF16) {
      const __m256i bits = (signs[i] = load(values + 32 * i)) & SET16(0x7fff), zero = {};
      magnitudes[i] = nearest_codes(_mm256_unpacklo_epi16(zero, bits), _mm256_unpackhi_epi16(zero, bits), inverse);
    } else {
      const __m256i a = load(values + 64 * i), b = load(values + 64 * i + 32);
      magnitudes[i] = nearest_codes(a & SET32(0x7fffffff), b & SET32(0x7fffffff), inverse);
      signs[i] = _mm256_packs_epi32(a, b); /* saturating keeps the sign */
    }
  }
  const __m256i packed = _mm256_packus_epi16(magnitudes[0], magnitudes[1]) |
                         (_mm256_packs_epi16(signs[0], signs[1]) & _mm256_set1_epi8(-128));
  const __m256i order = type == BF16 ? _mm256_setr_epi32(0, 1, 4, 5, 2, 3, 6, 7) : _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  _mm256_storeu_si256((void *)codes, _mm256_permutevar8x32_epi32(packed, order));
}

INLINE void encode_groups(const char *values, int type, int64_t group, int64_t count, char *codes, char *scales) {
  const int64_t batch = group < BATCH_ELEMENTS ? BATCH_ELEMENTS / group : 1, size = type_size(type);
  for (; count > 0; count -= batch) {
    float found[BATCH_ELEMENTS / BLOCK], inverses[BATCH_ELEMENTS / BLOCK];
    const int64_t now = min64(batch, count);
    for (int64_t i = 0; i < now; i++)
      inverses[i] = 1.f / (found[i] = scale_of(amax_of(values + i * group * size, type, group), 448.f));
    for (int64_t i = 0; i < now; i++, values += group * size, codes += group, scales += 4) {
      STORE(scales, found[i]);
      if (found[i] != found[i]) {
        memset(codes, 0, group);
        continue;
      }
      const __m256 inverse = _mm256_set1_ps(inverses[i]);
      for (int64_t at = 0; at < group; at += BLOCK) {
        __builtin_prefetch(codes + at + AHEAD);
        UNROLLED(line, size) __builtin_prefetch(values + (at + AHEAD) * size + 64 * line);
        UNROLLED(half, 2) cast_32(values + (at + 32 * half) * size, type, inverse, codes + at + 32 * half);
      }
    }
  }
}

TARGET int64_t e4m3_avx2_encode(const Segment *segment, const char *values, int type, char *codes,
                                char *scales, int64_t first, int64_t last) {
  if (!fits(segment, type)) return first;
  last = min64(last, segment->numel / segment->group);
  codes += first * segment->group, scales += 4 * first;
  if (type == BF16) encode_groups(values, BF16, segment->group, last - first, codes, scales);
  else encode_groups(values, F32, segment->group, last - first, codes, scales);
  return last > first ? last : first;
}

/* 16 codes as fp16, which gives their values divided by 256. 0x7f carries into NaN. */
INLINE __m256i as_halves(const char *codes) {
  const __m256i bits = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)codes)), 7);
  return bits ^ (_mm256_add_epi16(bits, SET16(0x80)) & SET16(0x4000));
}

INLINE void add_term(__m256 *sums, const Terms *terms, int64_t term, int64_t at, int64_t group, int is_first) {
  __m256 multiplier = _mm256_set1_ps(terms->factor);
#define ADD(i, values)                                         \
  ({ const __m256 term_ = _mm256_mul_ps(values, multiplier); \
     sums[i] = is_first ? term_ : _mm256_add_ps(sums[i], term_); })
  if (term != terms->own_at) {
    const char *codes = terms->first.codes + term * terms->pitch + at;
    const float scale = LOAD(float, terms->first.scales + term * terms->pitch + 4 * group) * terms->factor;
    multiplier = _mm256_set1_ps(scale == scale ? scale * 256.f : NAN);
    __builtin_prefetch(codes + AHEAD);
    UNROLLED(i, BLOCK / 16) {
      const __m256i halves = as_halves(codes + 16 * i);
      ADD(2 * i, _mm256_cvtph_ps(_mm256_castsi256_si128(halves)));
      ADD(2 * i + 1, _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)));
    }
  } else if (terms->own.type == F32) {
    UNROLLED(i, BLOCK / 8) {
      const __m256 own = (__m256)load(terms->own.data + 4 * at + 32 * i);
      /* Rounding to bf16 would carry out of a NaN whose payload is all ones. */
      ADD(i, _mm256_blendv_ps(own, _mm256_set1_ps(NAN), _mm256_cmp_ps(own, own, _CMP_UNORD_Q)));
    }
  } else {
    UNROLLED(i, BLOCK / 8) {
      const __m128i own = _mm_loadu_si128((const void *)(terms->own.data + 2 * at + 16 * i));
      ADD(i, (__m256)_mm256_slli_epi32(_mm256_cvtepu16_epi32(own), 16));
    }
  }
#undef ADD
}

INLINE __m256i rounded_to_bf16(__m256 values) {
  const vu bits = (vu)values;
  return (__m256i)((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

TARGET int64_t e4m3_avx2_sum(const Segment *segment, const Terms *shared, int64_t first, int64_t last,
                             char *out, int type) {
  const Terms terms = *shared; /* a copy, which the stores below cannot alias */
  if (!fits(segment, type) || terms.own.type == F16 || first % BLOCK) return first;
  const int64_t width = segment->group;
  int64_t at = first, group = first / width, group_end = (group + 1) * width;
  for (; at + BLOCK <= last; at += BLOCK, out += BLOCK * type_size(type)) {
    __m256 sums[BLOCK / 8];
    if (at == group_end) group++, group_end += width;
    add_term(sums, &terms, 0, at, group, 1);
    for (int64_t term = 1; term < terms.count; term++) add_term(sums, &terms, term, at, group, 0);
    if (type == F32) {
      UNROLLED(i, BLOCK / 8) _mm256_storeu_ps((float *)out + 8 * i, sums[i]);
      continue;
    }
    UNROLLED(i, 2) __builtin_prefetch(out + 2 * AHEAD + 64 * i);
    UNROLLED(i, BLOCK / 16) {
      const __m256i packed = _mm256_packus_epi32(rounded_to_bf16(sums[2 * i]), rounded_to_bf16(sums[2 * i + 1]));
      _mm256_storeu_si256((__m256i *)out + i, _mm256_permute4x64_epi64(packed, 0xd8));
    }
  }
  return at;
}
#endif
