/* The codec's interface. codec/reference.py defines every result; this matches it bit for bit. */
#pragma once

#include <stdint.h>

/* In the order of TYPE_IDS in codec/layout.py. ACCUMULATE is an fp32 destination to add to.
 * NARROWED is a bf16 destination for fp32 values, in which a finite one never becomes Inf. */
enum { F32, BF16, F16, E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ, INT8, INT4, MXFP8, NVFP4, ACCUMULATE, NARROWED };

#define LARGEST_ROTATION 4096

static inline int64_t type_size(int type) {
  return type == F32 || type == ACCUMULATE ? 4 : type == BF16 || type == F16 || type == NARROWED ? 2 : 1;
}

static inline int64_t bytes_of(int type, int64_t count) {
  return type == INT4 || type == NVFP4 ? (count + 1) / 2 : count * type_size(type);
}

static inline float largest_value(int type) {
  return type == F16 ? 65504.f : type == BF16 ? 0x1.fep127f : 0x1.fffffep127f;
}

static inline int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }

/* With fewer than 32768 elements each, waking a thread costs more than it saves. */
static inline int threads_for(int most, int64_t elements) { return (int)min64(most, elements / 32768 + 1); }

#define PRAGMA(text) _Pragma(#text)

/* Runs a body on `threads` even shares [first, last) of `count` items. */
#define SHARE(threads, count, clauses, ...)                                    \
  PRAGMA(omp parallel for num_threads(threads) if (threads > 1) clauses)       \
  for (int share = 0; share < threads; share++) {                              \
    const int64_t first = (count) * share / threads;                           \
    const int64_t last = (count) * (share + 1) / threads;                      \
    if (first < last) __VA_ARGS__                                              \
  }

/* SLOT in codec/layout.py. `group` is 0 for an uncompressed segment, and divides a tile for MXFP8 and NVFP4. */
typedef struct {
  int64_t type, numel, row, group, rotate, stochastic, key, offset, height, row_bytes;
  int64_t start;               /* first element, among the values */
  int64_t codes_at, scales_at; /* byte offsets */
  int64_t source, extent;      /* in a partitioned tensor: the piece whose parts have this form */
} Segment;

static inline int has_scales(const Segment *segment) { return segment->type > F16; }

static inline int64_t groups_per_row(const Segment *segment) {
  return (segment->row + segment->group - 1) / segment->group;
}

/* The options for one segment of one part, and what its encoding saw. */
typedef struct {
  uint32_t stream; /* of noise */
  int has_limits;
  float limit;
  uint32_t amax; /* fp32 bits */
  int64_t saturated;
} Rounding;

#define SCRAMBLE(x) \
  ({ __typeof__(x) x_ = x; x_ = (x_ ^ x_ >> 16) * 0x7feb352du; x_ = (x_ ^ x_ >> 15) * 0x846ca68bu; x_ ^ x_ >> 16; })

extern float rotation_signs[LARGEST_ROTATION];
void fill_rotation_signs(void);

typedef struct Terms Terms;

/* These do what they can of scale groups, or of elements, [first, last), and say where they got to. */
typedef int64_t QuickEncode(const Segment *, const char *values, int type, char *codes, char *scales,
                            int64_t first, int64_t last);
typedef int64_t QuickSum(const Segment *, const Terms *, int64_t first, int64_t last, char *out, int type);

QuickEncode e4m3_avx2_encode;
QuickSum e4m3_avx2_sum;

/* As in codec/delta_reference.py. */
#define DELTA_BLOCK 4096
#define DELTA_ESCAPE 8
#define CHECKSUM_STRIDE 0x9e3779b9u

/* All that the delta code knows of a dtype. */
typedef struct {
  int size, mantissa_bits;
} Element;

static inline int words_of(Element element, int length) { return (length * element.size + 3) / 4; }

/* The loops of one instruction set. Pointers need no alignment. */
typedef struct {
  const char *name;
  /* The largest magnitude as fp32 bits, which order NaN above Inf above all else. */
  uint32_t (*amax)(const char *values, int type, int64_t count);
  float (*scale_for)(uint32_t amax, int code_type);
  void (*cast)(const char *values, int type, int64_t count, float scale, char *codes, int code_type);
  /* Encodes scale groups [first, last). `values` starts at the first; the rest is the segment's. */
  void (*encode)(const Segment *, const char *values, int type, char *codes, char *scales,
                 int64_t first, int64_t last, Rounding *);
  /* Writes `factor` times elements [first, last) of a segment to the start of `out`. A rotated
   * segment saturates at the largest number of `value_type`. */
  void (*decode)(const Segment *, const char *codes, const char *scales, int64_t first,
                 int64_t last, float factor, char *out, int out_type, int value_type);
  /* Returns the words of the block's code. */
  int (*encode_block)(Element, const char *values, const char *base, int length, char *out);
  /* The code has at least one word, and no more than the block's elements fill. False if it is malformed. */
  int (*apply_block)(Element, const char *code, int words, char *base, int length);
  uint32_t (*checksum)(const char *words, int64_t first, int64_t last);
  QuickEncode *quick_encode; /* these three are optional */
  QuickSum *quick_decode, *quick_sum;
} Loops;

extern const Loops baseline_loops, avx2_loops, avx512_loops;

/* Equal parts of a tensor, `pitch` bytes apart. */
typedef struct {
  char *data;
  int64_t pitch;
  int type;
} Values;

/* Their encoded form. In a message the codes and the scales share one buffer. */
typedef struct {
  char *codes, *scales;
  int64_t pitch;
} Encoded;

typedef struct {
  const Loops *loops;
  const Segment *segments;
  int64_t segment_count, parts;
  int threads;
  const int64_t *rows; /* of the values, for each part; negative to skip it. Null: in order. */
} Job;

/* The terms of a sum: messages `pitch` bytes apart, with `own` in place of number `own_at`, if any. */
struct Terms {
  Encoded first;
  int64_t count, pitch;
  Values own;
  int64_t own_at;
  float factor;
};

/* `Rounding` in codec/rounding.py. Without limits their three columns are null. */
typedef struct {
  uint32_t seed;
  const float *limit;
  uint32_t *amax;
  int64_t *saturated;
} Options;

/* Each returns 0 if it runs out of memory. */
int encode_parts(const Job *, Values, Encoded, const Options *);
int decode_parts(const Job *, Encoded, Values);
int sum_parts(const Job *, const Terms *, Values);
int sum_and_encode_parts(const Job *, const Terms *, Encoded, const Options *);

/* `length` counts a message's words, or a base's elements. */
typedef struct {
  char *data;
  int64_t pitch, length;
} Rows;

void encode_delta(const Loops *, int threads, Element, const char *values, const char *base, int64_t numel, char *out);
/* Each message has at least a word for each block. False if one is malformed. */
int apply_deltas(const Loops *, int threads, Element, Rows messages, Rows bases, int64_t rows);
uint32_t checksum_words(const Loops *, int threads, const char *words, int64_t count);
