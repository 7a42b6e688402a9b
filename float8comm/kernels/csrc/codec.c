/* Walks the parts and segments of a layout, and shares each segment among the threads. */
#include "codec.h"

#include <string.h>

#define ELEMENTS_PER_THREAD 32768 /* below this, waking a thread costs more than it saves */
#define SUM_TILE 2048             /* fp32 partial sums that stay in the L1 cache */

#define PRAGMA(text) _Pragma(#text)

/* Runs `body` on `threads` even shares [first, last) of `count` items. */
#define SHARE(threads, count, clauses, body)                                   \
  PRAGMA(omp parallel for num_threads(threads) if (threads > 1) clauses)       \
  for (int share = 0; share < threads; share++) {                              \
    const int64_t first = (count) * share / threads;                           \
    const int64_t last = (count) * (share + 1) / threads;                      \
    if (first < last) body                                                     \
  }

float rotation_signs[LARGEST_ROTATION];

void fill_rotation_signs(void) {
  for (int i = 0; i < LARGEST_ROTATION; i++) rotation_signs[i] = __builtin_parity(i & i >> 1) ? -1 : 1;
}

static int threads_for(const Job *job, int64_t elements) {
  return (int)min64(job->threads, elements / ELEMENTS_PER_THREAD + 1);
}

static char *values_of(Values values, int64_t part, const Segment *segment) {
  return values.data + part * values.pitch + segment->start * type_size(values.type);
}

static Encoded encoded_of(Encoded encoded, int64_t offset, const Segment *segment) {
  return (Encoded){encoded.codes + offset + segment->codes_at,
                   encoded.scales + offset + segment->scales_at, 0};
}

static void decode_segment(const Job *job, const Segment *segment, Encoded from, char *out, int type) {
  const int threads = threads_for(job, segment->numel);
  const int64_t size = type_size(type);
  SHARE(threads, segment->numel, , {
    if (segment->type == type && !segment->group)
      memcpy(out + first * size, from.codes + first * size, (last - first) * size);
    else
      job->loops->decode(segment, from.codes, from.scales, first, last, 1.f, out + first * size,
                         type, type);
  })
}

/* For a scale group too large to leave to one thread. */
static void encode_shared_group(const Job *job, const char *values, int type, int64_t count,
                                char *codes, int code_type, char *scale_out) {
  const int threads = threads_for(job, count);
  const int64_t size = type_size(type);
  uint32_t largest = 0;
  SHARE(threads, count, reduction(max : largest), {
    const uint32_t found = job->loops->amax(values + first * size, type, last - first);
    if (found > largest) largest = found;
  })
  const float scale = job->loops->scale_for(largest, code_type);
  memcpy(scale_out, &scale, sizeof scale);
  SHARE(threads, count, , {
    job->loops->cast(values + first * size, type, last - first, scale, codes + first, code_type);
  })
}

static void encode_segment(const Job *job, const Segment *segment, char *values, int type,
                           Encoded to, Rounding *rounding) {
  if (!segment->group) {
    const Segment plain = {.type = type, .numel = segment->numel};
    decode_segment(job, &plain, (Encoded){values, NULL, 0}, to.codes, segment->type);
    return;
  }
  const int threads = threads_for(job, segment->numel);
  const int64_t per_row = groups_per_row(segment), groups = segment->numel / segment->row * per_row;
  const int can_split_groups =
      !segment->rotate && !segment->stochastic && !rounding->has_limits && segment->type != INT4;
  if (groups >= threads || !can_split_groups) {
    uint32_t largest = 0;
    int64_t saturated = 0;
    SHARE(threads, groups, reduction(max : largest) reduction(+ : saturated), {
      Rounding own = *rounding;
      job->loops->encode(segment, values, type, to.codes, to.scales, first, last, &own);
      if (own.amax > largest) largest = own.amax;
      saturated += own.saturated;
    })
    rounding->amax = largest, rounding->saturated = saturated;
    return;
  }
  for (int64_t index = 0; index < groups; index++) {
    const int64_t column = index % per_row * segment->group;
    const int64_t at = index / per_row * segment->row + column;
    encode_shared_group(job, values + at * type_size(type), type,
                        min64(segment->group, segment->row - column), to.codes + at, segment->type,
                        to.scales + 4 * index);
  }
}

static void sum_tile(const Job *job, const Segment *segment, const Terms *terms, int64_t part,
                     int64_t first, int64_t last, Values out) {
  _Alignas(64) char sums[4 * SUM_TILE];
  int into = F32; /* the first term is stored, the rest are added */
  for (int64_t term = 0; term <= terms->count; term++) {
    if (term == terms->own_at) {
      const Segment own = {.type = terms->own.type};
      job->loops->decode(&own, values_of(terms->own, part, segment), NULL, first, last,
                         terms->factor, sums, into, F32);
      into = ACCUMULATE;
    }
    if (term < terms->count) {
      const Encoded from =
          encoded_of(terms->first, term * terms->pitch + part * terms->first.pitch, segment);
      job->loops->decode(segment, from.codes, from.scales, first, last, terms->factor, sums, into,
                         terms->own.type);
      into = ACCUMULATE;
    }
  }
  const Segment total = {.type = F32};
  job->loops->decode(&total, sums, NULL, 0, last - first, 1.f,
                     values_of(out, part, segment) + first * type_size(out.type), out.type, F32);
}

#define FOR_EACH_SEGMENT(job)                   \
  for (int64_t part = 0; part < job->parts; part++) \
    for (const Segment *segment = job->segments; segment < job->segments + job->segment_count; segment++)

void encode_parts(const Job *job, Values values, Encoded out, int64_t skip, uint32_t seed,
                  Limits limits) {
  FOR_EACH_SEGMENT(job) {
    const int64_t source = skip >= 0 && part >= skip ? part + 1 : part;
    const int64_t key = segment->key;
    const uint32_t of_segment = SCRAMBLE((uint32_t)(seed + key));
    Rounding rounding = {.stream = SCRAMBLE((uint32_t)(of_segment + part))};
    if (limits.limit) rounding.has_limits = 1, rounding.limit = limits.limit[key];
    encode_segment(job, segment, values_of(values, source, segment), values.type,
                   encoded_of(out, part * out.pitch, segment), &rounding);
    if (limits.limit) {
      if (rounding.amax > limits.amax[key]) limits.amax[key] = rounding.amax;
      limits.saturated[key] += rounding.saturated;
    }
  }
}

void decode_parts(const Job *job, Encoded encoded, Values out) {
  FOR_EACH_SEGMENT(job) {
    decode_segment(job, segment, encoded_of(encoded, part * encoded.pitch, segment),
                   values_of(out, part, segment), out.type);
  }
}

void sum_parts(const Job *job, const Terms *terms, Values out) {
  FOR_EACH_SEGMENT(job) {
    const int threads = threads_for(job, segment->numel);
    SHARE(threads, segment->numel, , {
      for (int64_t at = first; at < last; at += SUM_TILE)
        sum_tile(job, segment, terms, part, at, min64(at + SUM_TILE, last), out);
    })
  }
}
