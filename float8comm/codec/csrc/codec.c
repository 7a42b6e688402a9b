/* Walks the parts and segments of a layout, and shares each segment among the threads. */
#include "codec.h"

#include <stdlib.h>
#include <string.h>

#define SUM_TILE 2048 /* fp32 partial sums that stay in the L1 cache */

float rotation_signs[LARGEST_ROTATION];

void fill_rotation_signs(void) {
  for (int i = 0; i < LARGEST_ROTATION; i++) rotation_signs[i] = __builtin_parity(i & i >> 1) ? -1 : 1;
}

static int64_t group_count(const Segment *segment) {
  return segment->numel / segment->row * groups_per_row(segment);
}

/* The first element of a group. */
static int64_t start_of(const Segment *segment, int64_t index) {
  const int64_t per_row = groups_per_row(segment);
  return index / per_row * segment->row + index % per_row * segment->group;
}

static char *values_of(Values values, int64_t part, const Segment *segment) {
  return values.data + part * values.pitch + segment->start * type_size(values.type);
}

static int64_t row_of(const Job *job, int64_t part) { return job->rows ? job->rows[part] : part; }

/* One row's values of a segment. Past the end of a partitioned piece, `data` is a padded copy. */
typedef struct {
  char *data, *original;
  int64_t present; /* bytes of the original, if there is a copy */
  int is_copy;
} Span;

static int open_span(Span *span, Values values, int64_t row, const Segment *segment) {
  *span = (Span){0};
  if (!values.data) return 1;
  if (!segment->extent) return span->data = values_of(values, row, segment), 1;
  const int64_t size = type_size(values.type), before = min64(row * segment->numel, segment->extent);
  span->data = span->original = values.data + (segment->source + before) * size;
  if (before + segment->numel <= segment->extent) return 1;
  span->is_copy = 1, span->present = (segment->extent - before) * size;
  if (!(span->data = calloc(segment->numel, size))) return 0;
  memcpy(span->data, span->original, span->present);
  return 1;
}

static void close_span(Span span, int was_written) {
  if (!span.is_copy) return;
  if (was_written) memcpy(span.original, span.data, span.present);
  free(span.data);
}

static Encoded encoded_of(Encoded encoded, int64_t offset, const Segment *segment) {
  return (Encoded){encoded.codes + offset + segment->codes_at,
                   encoded.scales + offset + segment->scales_at, 0};
}

/* Where threads start, so that each gets whole vectors. */
static int64_t rounded_down(int64_t element, const Segment *segment) {
  return element == segment->numel ? element : element & -64;
}

static void decode_segment(const Job *job, const Segment *segment, Encoded from, char *out, int type) {
  const int threads = threads_for(job->threads, segment->numel);
  const int64_t size = type_size(type);
  const Terms alone = {.first = from, .count = 1, .own_at = -1, .factor = 1.f};
  SHARE(threads, segment->numel, , {
    int64_t at = rounded_down(first, segment);
    const int64_t end = rounded_down(last, segment);
    if (job->loops->quick_decode) at = job->loops->quick_decode(segment, &alone, at, end, out + at * size, type);
    if (segment->type == type)
      memcpy(out + at * size, from.codes + at * size, (end - at) * size);
    else if (at < end)
      job->loops->decode(segment, from.codes, from.scales, at, end, 1.f, out + at * size, type, type);
  })
}

/* Scale groups [first, last). `values` starts at the first. */
static void encode_groups(const Job *job, const Segment *segment, const char *values, int type,
                          Encoded to, int64_t first, int64_t last, Rounding *rounding) {
  int64_t done = first;
  if (job->loops->quick_encode && !segment->stochastic && !rounding->has_limits)
    done = job->loops->quick_encode(segment, values, type, to.codes, to.scales, first, last);
  values += (done - first) * segment->group * type_size(type);
  if (done < last) job->loops->encode(segment, values, type, to.codes, to.scales, done, last, rounding);
}

/* For a scale group too large to leave to one thread. */
static void encode_shared_group(const Job *job, const char *values, int type, int64_t count,
                                char *codes, int code_type, char *scale_out) {
  const int threads = threads_for(job->threads, count);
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

/* How a segment with no scales stores values of this type. */
static int stored_type(const Segment *segment, int type) {
  return segment->group && type == F32 ? NARROWED : segment->type;
}

static void encode_segment(const Job *job, const Segment *segment, char *values, int type,
                           Encoded to, Rounding *rounding) {
  if (!has_scales(segment)) {
    const Segment plain = {.type = type, .numel = segment->numel};
    decode_segment(job, &plain, (Encoded){values, NULL, 0}, to.codes, stored_type(segment, type));
    return;
  }
  const int threads = threads_for(job->threads, segment->numel);
  const int64_t groups = group_count(segment);
  const int can_split_groups =
      !segment->rotate && !segment->stochastic && !rounding->has_limits && segment->type < INT4;
  if (groups >= threads || !can_split_groups) {
    uint32_t largest = 0;
    int64_t saturated = 0;
    SHARE(threads, groups, reduction(max : largest) reduction(+ : saturated), {
      Rounding own = *rounding;
      encode_groups(job, segment, values + start_of(segment, first) * type_size(type), type, to, first,
                    last, &own);
      if (own.amax > largest) largest = own.amax;
      saturated += own.saturated;
    })
    rounding->amax = largest, rounding->saturated = saturated;
    return;
  }
  for (int64_t index = 0; index < groups; index++) {
    const int64_t at = start_of(segment, index), count = start_of(segment, index + 1) - at;
    encode_shared_group(job, values + at * type_size(type), type, count, to.codes + at, segment->type,
                        to.scales + 4 * index);
  }
}

static void sum_tile(const Job *job, const Segment *segment, const Terms *terms,
                     int64_t first, int64_t last, char *sums) {
  const Segment own = {.type = terms->own.type};
  if (job->loops->quick_sum) {
    const int64_t done = job->loops->quick_sum(segment, terms, first, last, sums, F32);
    sums += 4 * (done - first), first = done;
  }
  for (int64_t term = 0; term < terms->count && first < last; term++) {
    const int into = term ? ACCUMULATE : F32;
    const char *codes = terms->first.codes + term * terms->pitch;
    const char *scales = terms->first.scales + term * terms->pitch;
    if (term == terms->own_at)
      job->loops->decode(&own, terms->own.data, NULL, first, last, terms->factor, sums, into, F32);
    else
      job->loops->decode(segment, codes, scales, first, last, terms->factor, sums, into, own.type);
  }
}

static void sum_segment(const Job *job, const Segment *segment, const Terms *terms,
                        char *out, int type) {
  const int threads = threads_for(job->threads, segment->numel);
  const Segment total = {.type = F32};
  SHARE(threads, segment->numel, , {
    _Alignas(64) char sums[4 * SUM_TILE];
    int64_t at = rounded_down(first, segment);
    const int64_t end = rounded_down(last, segment);
    if (job->loops->quick_sum) at = job->loops->quick_sum(segment, terms, at, end, out + at * type_size(type), type);
    for (; at < end; at += SUM_TILE) {
      const int64_t count = min64(SUM_TILE, end - at);
      sum_tile(job, segment, terms, at, at + count, sums);
      job->loops->decode(&total, sums, NULL, 0, count, 1.f, out + at * type_size(type), type, F32);
    }
  })
}

/* Sums and encodes groups [first, last), as many at a time as fit a tile. False if out of memory. */
static int encode_sums(const Job *job, const Segment *segment, const Terms *terms,
                       int64_t first, int64_t last, Encoded to, Rounding *rounding) {
  const int64_t step = segment->group < SUM_TILE ? SUM_TILE / segment->group : 1;
  char *sums = aligned_alloc(64, (4 * step * segment->group + 63) & -64);
  for (int64_t index = first; sums && index < last; index += step) {
    const int64_t end = min64(index + step, last);
    const int64_t start = start_of(segment, index), stop = start_of(segment, end);
    for (int64_t at = start; at < stop; at += SUM_TILE)
      sum_tile(job, segment, terms, at, min64(at + SUM_TILE, stop), sums + 4 * (at - start));
    encode_groups(job, segment, sums, F32, to, index, end, rounding);
  }
  const int done = sums != NULL;
  free(sums);
  return done;
}

static int encode_sum_of_segment(const Job *job, const Segment *segment, const Terms *terms,
                                 Encoded to, Rounding *rounding) {
  if (!has_scales(segment)) {
    sum_segment(job, segment, terms, to.codes, stored_type(segment, F32));
    return 1;
  }
  const int threads = threads_for(job->threads, segment->numel);
  uint32_t largest = 0;
  int64_t saturated = 0, failures = 0;
  SHARE(threads, group_count(segment), reduction(max : largest) reduction(+ : saturated, failures), {
    Rounding own = *rounding;
    failures += !encode_sums(job, segment, terms, first, last, to, &own);
    if (own.amax > largest) largest = own.amax;
    saturated += own.saturated;
  })
  rounding->amax = largest, rounding->saturated = saturated;
  return !failures;
}

/* The blocks that share these rows. Each maximum waits in the place of its scale. */
static void encode_band(const Job *job, const Segment *segment, const char *values, int type,
                        int64_t count, char *codes, char *scales) {
  const int64_t size = type_size(type), per_row = groups_per_row(segment);
  uint32_t amax;
  float scale;
#define FOR_EACH_GROUP(body)                                                                      \
  for (int64_t row_at = 0; row_at < count; row_at += segment->row)                                \
    for (int64_t index = 0; index < per_row; index++) {                                           \
      const int64_t column = index * segment->group, at = row_at + column;                        \
      const int64_t width = min64(segment->group, segment->row - column);                         \
      body                                                                                        \
    }
  memset(scales, 0, 4 * per_row);
  FOR_EACH_GROUP({
    const uint32_t found = job->loops->amax(values + at * size, type, width);
    memcpy(&amax, scales + 4 * index, 4);
    if (found > amax) memcpy(scales + 4 * index, &found, 4);
  })
  for (int64_t index = 0; index < per_row; index++) {
    memcpy(&amax, scales + 4 * index, 4);
    scale = job->loops->scale_for(amax, segment->type);
    memcpy(scales + 4 * index, &scale, 4);
  }
  FOR_EACH_GROUP({
    memcpy(&scale, scales + 4 * index, 4);
    job->loops->cast(values + at * size, type, width, scale, codes + at, segment->type);
  })
#undef FOR_EACH_GROUP
}

static void encode_blocks(const Job *job, const Segment *segment, const char *values, int type, Encoded to) {
  const int threads = threads_for(job->threads, segment->numel);
  const int64_t band = segment->height * segment->row;
  SHARE(threads, (segment->numel + band - 1) / band, , {
    for (int64_t index = first; index < last; index++) {
      const int64_t at = index * band;
      encode_band(job, segment, values + at * type_size(type), type, min64(band, segment->numel - at),
                  to.codes + at, to.scales + 4 * index * groups_per_row(segment));
    }
  })
}

/* Each row is a segment of its own, with its band's scales. */
static void decode_blocks(const Job *job, const Segment *segment, Encoded from, char *out, int type) {
  const int threads = threads_for(job->threads, segment->numel);
  Segment row = *segment;
  Job alone = *job;
  row.numel = row.row, row.height = 0, alone.threads = 1;
  SHARE(threads, segment->numel / segment->row, , {
    for (int64_t index = first; index < last; index++) {
      const int64_t at = index * row.row;
      const Encoded own = {from.codes + at, from.scales + index / segment->height * 4 * groups_per_row(&row), 0};
      decode_segment(&alone, &row, own, out + at * type_size(type), type);
    }
  })
}

static Rounding rounding_of(const Options *options, const Segment *segment, int64_t part) {
  const uint32_t of_segment = SCRAMBLE((uint32_t)(options->seed + segment->key));
  Rounding rounding = {.stream = SCRAMBLE((uint32_t)(of_segment + part))};
  if (options->limit) rounding.has_limits = 1, rounding.limit = options->limit[segment->key];
  return rounding;
}

static void record(const Options *options, const Segment *segment, Rounding seen) {
  if (!options->limit) return;
  if (seen.amax > options->amax[segment->key]) options->amax[segment->key] = seen.amax;
  options->saturated[segment->key] += seen.saturated;
}

/* The terms, pointing at one segment of one part. */
static Terms terms_of(Terms terms, int64_t part, const Segment *segment, Span own) {
  terms.first = encoded_of(terms.first, part * terms.first.pitch, segment);
  terms.own.data = own.data;
  return terms;
}

/* Runs `body` with `part`, `segment`, and the `span` of `values` that belongs to them. */
#define FOR_EACH_SEGMENT(job, values, writes, body)                                          \
  for (int64_t part = 0; part < job->parts; part++) {                                        \
    for (int64_t index = 0; index < job->segment_count && row_of(job, part) >= 0; index++) { \
      const Segment *segment = job->segments + index;                                        \
      Span span;                                                                             \
      if (!open_span(&span, values, row_of(job, part), segment)) return 0;                   \
      body                                                                                   \
      close_span(span, writes);                                                              \
    }                                                                                        \
  }

int encode_parts(const Job *job, Values values, Encoded out, const Options *options) {
  FOR_EACH_SEGMENT(job, values, 0, {
    Rounding rounding = rounding_of(options, segment, part);
    const Encoded to = encoded_of(out, part * out.pitch, segment);
    if (segment->height) encode_blocks(job, segment, span.data, values.type, to);
    else encode_segment(job, segment, span.data, values.type, to, &rounding);
    record(options, segment, rounding);
  })
  return 1;
}

int decode_parts(const Job *job, Encoded encoded, Values out) {
  FOR_EACH_SEGMENT(job, out, 1, {
    const Encoded from = encoded_of(encoded, part * encoded.pitch, segment);
    (segment->height ? decode_blocks : decode_segment)(job, segment, from, span.data, out.type);
  })
  return 1;
}

int sum_parts(const Job *job, const Terms *every, Values out) {
  FOR_EACH_SEGMENT(job, every->own, 0, {
    const Terms terms = terms_of(*every, part, segment, span);
    sum_segment(job, segment, &terms, values_of(out, part, segment), out.type);
  })
  return 1;
}

int sum_and_encode_parts(const Job *job, const Terms *every, Encoded out, const Options *options) {
  int done = 1;
  FOR_EACH_SEGMENT(job, every->own, 0, {
    const Terms terms = terms_of(*every, part, segment, span);
    Rounding rounding = rounding_of(options, segment, part);
    done &= encode_sum_of_segment(job, segment, &terms, encoded_of(out, part * out.pitch, segment), &rounding);
    record(options, segment, rounding);
  })
  return done;
}
