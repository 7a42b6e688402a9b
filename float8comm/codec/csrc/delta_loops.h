/* One block of the delta code, and the checksum. delta_reference.py describes the bytes. */
#pragma once
#include "conversions.h"

typedef uint64_t vq __attribute__((vector_size(4 * LANES)));

/* The changes of a block, with room for a vector past the last. */
typedef struct {
  int count;
  uint32_t places[2 + DELTA_BLOCK + LANES]; /* from entry 1: 256 * position + old exponent */
  uint32_t moves[DELTA_BLOCK + LANES];
} Changes;

/* A run of bit fields. */
typedef struct {
  uint32_t values[DELTA_BLOCK + LANES], widths[DELTA_BLOCK + LANES];
} Fields;

/* It stores 8 bytes at a time, with zeros after the last field. */
typedef struct {
  char *to;
  uint64_t held;
  unsigned filled;
} BitWriter;

/* At most 56 bits. */
INLINE void put_bits(BitWriter *writer, uint64_t value, unsigned width) {
  writer->held |= value << writer->filled;
  STORE(writer->to, writer->held);
  const unsigned filled = writer->filled + width;
  writer->to += filled >> 3, writer->held >>= filled & 56, writer->filled = filled & 7;
}

/* A field that is wider than 32 bits is zero beyond those. */
INLINE void put_field(BitWriter *writer, uint32_t value, unsigned width) {
  for (; width > 56; width -= 32, value = 0) put_bits(writer, value, 32);
  put_bits(writer, value, width);
}

/* Each field waits for the one before, so narrow ones are first joined in fours. */
INLINE void put_fields(BitWriter *writer, const Fields *fields, int count) {
  for (int at = 0; at < count; at += LANES) {
    const vq values = LOAD(vq, fields->values + at), widths = LOAD(vq, fields->widths + at);
    const vq pairs = (values & 0xffffffff) | (values >> 32) << (widths & 63);
    const vq pair_widths = (widths & 0xffffffff) + (widths >> 32);
    uint64_t pair[LANES / 2], width[LANES / 2];
    STORE(pair, pairs), STORE(width, pair_widths);
    for (int i = 0; i < LANES / 2; i += 2) {
      if (__builtin_expect(width[i] + width[i + 1] <= 56, 1))
        put_bits(writer, pair[i] | pair[i + 1] << width[i], width[i] + width[i + 1]);
      else
        for (int j = at + 2 * i; j < at + 2 * i + 4; j++) put_field(writer, fields->values[j], fields->widths[j]);
    }
  }
}

/* Fields that follow one another from bit `first`. They span at most a vector and a word. */
INLINE vu get_fields(const uint32_t *code, uint32_t first, vu positions, vu widths) {
  const uint32_t *const words = code + first / 32;
  const vu index = (positions >> 5) - first / 32, shift = positions & 31;
  const vu low = permuted(LOAD(vu, words), index), high = permuted(LOAD(vu, words + 1), index);
  const vu fields = low >> shift | high << 1 << (31 - shift);
  return fields & ((((vu){} + 2) << ((widths - 1) & 31)) - 1);
}

/* Running sums, which start from those in `before` and leave their total there. */
INLINE vu running_sums(vu v, vu *before) {
#pragma GCC unroll 4
  for (unsigned distance = 1; distance < LANES; distance *= 2)
    v += permuted(v, lane_numbers() - distance) & (vu)(lane_numbers() >= distance);
  const vu sums = v + *before;
  *before += permuted(v, (vu){} + (LANES - 1));
  return sums;
}

INLINE uint32_t reduce_sum(vu v) {
  uint32_t sum = 0;
  for (int lane = 0; lane < LANES; lane++) sum += v[lane];
  return sum;
}

INLINE vi clamped(vi v, int low, int high) {
  v = (vi)SELECT(v < low, (vi){} + low, v);
  return (vi)SELECT(v > high, (vi){} + high, v);
}

/* Each element in the high bits of its lane. */
INLINE vu load_elements(const char *from, const int size) {
  if (size == 4) return LOAD(vu, from);
  return size == 2 ? (vu)widen_bf16(LOAD(vh, from)) : (vu)load_ints(from) << 24;
}

INLINE int add_changes(Changes *changes, int found, const char *values, const char *base, int at,
                       const int size, int mantissa_bits) {
  const vu old = load_elements(base, size);
  const vi step = (vi)(load_elements(values, size) - old) >> (32 - 8 * size);
  const unsigned changed = lanes_set(step != 0);
  if (!changed) return found;
  const vu exponent = old << 1 >> (33 - 8 * size + mantissa_bits);
  store_chosen(changes->places + 1 + found, (lane_numbers() + at) << 8 | exponent, changed);
  store_chosen(changes->moves + found, ((vu)step << 1 ^ (vu)(step >> 31)) - 1, changed);
  return found + __builtin_popcount(changed);
}

INLINE void find_changes(Changes *changes, const char *values, const char *base, int length,
                         const int size, int mantissa_bits) {
  int at = 0, found = 0;
  for (; at + LANES <= length; at += LANES)
    found = add_changes(changes, found, values + at * size, base + at * size, at, size, mantissa_bits);
  if (at < length) {
    char tails[2][4 * LANES] = {0};
    memcpy(tails[0], values + at * size, (length - at) * size);
    memcpy(tails[1], base + at * size, (length - at) * size);
    found = add_changes(changes, found, tails[0], tails[1], at, size, mantissa_bits);
  }
  changes->count = found, changes->places[0] = -256;
  STORE(changes->places + 1 + found, (vu){}), STORE(changes->moves + found, (vu){});
}

INLINE int level_of(const Changes *changes) {
  vu fars = {}, totals = {};
  for (int at = 0; at < changes->count; at += LANES) {
    const vi half = (vi)(LOAD(vu, changes->moves + at) >> 1);
    const vu log2 = ((vu)__builtin_convertvector(half, vf) >> 23) - 127, is_far = (vu)(half != 0);
    fars -= is_far, totals += is_far & (log2 + (LOAD(vu, changes->places + 1 + at) & 255));
  }
  const uint32_t far = reduce_sum(fars);
  return far ? min64((reduce_sum(totals) + 3 * far / 2) / far, 255) : 0;
}

INLINE int gap_width_of(int changes, int length) { return 31 - __builtin_clz((length - changes) / changes | 1); }

TARGET static int encode_block(Element element, const char *values, const char *base, int length, char *out) {
  const int bits = 8 * element.size, whole_words = words_of(element, length);
  if (!memcmp(values, base, length * element.size)) return 0;
  Changes changes;
  if (bits == 8) find_changes(&changes, values, base, length, 1, element.mantissa_bits);
  else if (bits == 16) find_changes(&changes, values, base, length, 2, element.mantissa_bits);
  else find_changes(&changes, values, base, length, 4, element.mantissa_bits);
  const int count = changes.count, level = level_of(&changes);
  if (!count) return 0; /* another thread wrote to the values since they were compared */
  const int gap_width = gap_width_of(count, length);

  /* Each unary field has a gap's one, the move's zeros and one, and then the next gap's zeros. */
  Fields gaps, unary, moves;
  vu unary_bits = {}, move_bits = {};
  for (int at = 0; at < count; at += LANES) {
    const vu exists = (vu)((vi)lane_numbers() < count - at), place = LOAD(vu, changes.places + 1 + at);
    const vu gap = (place >> 8) - (vu)(LOAD(vi, changes.places + at) >> 8) - 1;
    const vu move = LOAD(vu, changes.moves + at);
    const vu usual = (vu)clamped(level - (vi)(place & 255), 1, bits - 1);
    const vu zeros = (vu)clamped((vi)(move >> usual), 0, DELTA_ESCAPE);
    const vu is_escaped = (vu)(zeros == DELTA_ESCAPE), width = SELECT(is_escaped, (vu){} + bits, usual) & exists;
    const vu next_gap = (LOAD(vu, changes.places + 2 + at) >> 8) - (place >> 8) - 1;
    const vu has_next = (vu)((vi)lane_numbers() < count - at - 1);
    const vu run = (zeros + 2 + (next_gap >> gap_width & has_next)) & exists;
    STORE(gaps.values + at, gap & ((1 << gap_width) - 1) & exists), STORE(gaps.widths + at, exists & gap_width);
    STORE(unary.values + at, (1 | ((vu){} + 2) << zeros) & exists), STORE(unary.widths + at, run);
    STORE(moves.values + at, move & (is_escaped | ((((vu){} + 1) << usual) - 1))), STORE(moves.widths + at, width);
    unary_bits += run, move_bits += width;
  }
  const int first_zeros = changes.places[1] >> 8 >> gap_width;
  const int moves_at = 1 + (count * gap_width + first_zeros + reduce_sum(unary_bits) + 31) / 32;
  const int words = moves_at + (reduce_sum(move_bits) + 31) / 32;
  if (words >= whole_words) {
    memset(out + 4 * whole_words - 4, 0, 4);
    memcpy(out, values, length * element.size);
    return whole_words;
  }

  uint32_t code[DELTA_BLOCK + 2];
  code[0] = (count - 1) | level << 12 | (uint32_t)moves_at << 20;
  BitWriter writer = {(char *)(code + 1)};
  if (gap_width) put_fields(&writer, &gaps, count);
  put_field(&writer, 0, first_zeros);
  put_fields(&writer, &unary, count);
  put_bits(&writer, 0, 0); /* zeros, up to the next word and beyond */
  writer = (BitWriter){(char *)(code + moves_at)};
  put_fields(&writer, &moves, count);
  put_bits(&writer, 0, 0);
  memcpy(out, code, 4 * words);
  return words;
}

/* Lists the ones among bits [first, 32 * end) of `code`. False unless there are just so many. */
INLINE int find_ones(uint32_t *ones, int expected, const uint32_t *code, int first, int end) {
  int found = 0;
  uint32_t wanted = ~0u << first % 32;
  for (int index = first / 32; index < end; index++, wanted = ~0u) {
    const uint32_t word = code[index] & wanted;
    if (found + __builtin_popcount(word) > expected) return 0;
    for (int at = 0; at < 32; at += LANES) {
      const unsigned chosen = word >> at & ((1u << LANES) - 1);
      store_chosen(ones + found, lane_numbers() + (32 * index + at), chosen);
      found += __builtin_popcount(chosen);
    }
  }
  return found == expected;
}

INLINE vu evens(const uint32_t *from) { return every_other(LOAD(vu, from), LOAD(vu, from + LANES), 0); }

/* Where the changes are, and their moves' zeros. False if one is out of range. */
INLINE int find_places(uint32_t *places, uint32_t *zeros, const uint32_t *ones, const uint32_t *code, int count,
                       int length) {
  const int gap_width = gap_width_of(count, length);
  vu before = {};
  for (int at = 0; at < count; at += LANES) {
    const vu exists = (vu)((vi)lane_numbers() < count - at);
    const uint32_t *const own = ones + 2 * at;
    const vu gap_ends = evens(own), move_zeros = (evens(own + 1) - gap_ends - 1) & exists;
    vu gaps = gap_ends - evens(own - 1) - 1;
    if (gap_width) {
      const uint32_t first = 32 + at * gap_width;
      gaps = gaps << gap_width | get_fields(code, first, first + lane_numbers() * gap_width, (vu){} + gap_width);
    }
    const vu place = (running_sums((gaps + 1) & exists, &before) - 1) & exists;
    if (lanes_set((place >= (uint32_t)length) | (move_zeros > DELTA_ESCAPE))) return 0;
    STORE(places + at, place), STORE(zeros + at, move_zeros);
  }
  return 1;
}

/* Scalar loads and stores are faster here than vector gathers, which the empty statement rules out. */
#define FOR_EACH_CHANGE(...) \
  PRAGMA(GCC unroll 8) for (int64_t i = 0; i < count; i++) { __VA_ARGS__ __asm__(""); }

INLINE int apply_changes(const int size, int mantissa_bits, const uint32_t *code, int words, char *base,
                         int length) {
  const int bits = 8 * size, count = (code[0] & 4095) + 1, level = code[0] >> 12 & 255, moves_at = code[0] >> 20;
  if (count > length) return 0;
  const int unary_at = 32 + count * gap_width_of(count, length);
  uint32_t ones[2 * (1 + DELTA_BLOCK + LANES)], places[DELTA_BLOCK + LANES], zeros[DELTA_BLOCK + LANES];
  ones[0] = unary_at - 1;
  if (unary_at >= 32 * moves_at || moves_at > words || !find_ones(ones + 1, 2 * count, code, unary_at, moves_at) ||
      !find_places(places, zeros, ones + 1, code, count, length))
    return 0;

  uint32_t *const elements = ones; /* which stays in the cache */
  FOR_EACH_CHANGE(uint32_t old = 0; memcpy(&old, base + places[i] * (int64_t)size, size); elements[i] = old;)
  vu before = (vu){} + 32 * moves_at;
  for (int at = 0; at < count; at += LANES) {
    const uint32_t first = before[0];
    const vu old = LOAD(vu, elements + at), high = LOAD(vu, zeros + at);
    const vu exponent = old << (33 - bits) >> (33 - bits + mantissa_bits), is_escaped = (vu)(high == DELTA_ESCAPE);
    const vu usual = (vu)clamped(level - (vi)exponent, 1, bits - 1);
    const vu width = SELECT(is_escaped, (vu){} + bits, usual) & (vu)((vi)lane_numbers() < count - at);
    const vu ends = running_sums(width, &before);
    if (before[0] > 32u * words) return 0;
    const vu move = (high << usual & ~is_escaped) | get_fields(code, first, ends - width, width);
    STORE(elements + at, old + SELECT(-(move & 1), (move >> 1) + 1, ~(move >> 1)));
  }
  FOR_EACH_CHANGE(memcpy(base + places[i] * (int64_t)size, elements + i, size);)
  return 1;
}

TARGET static int apply_block(Element element, const char *from, int words, char *base, int length) {
  if (words == words_of(element, length)) return memcpy(base, from, length * element.size), 1;
  uint32_t code[DELTA_BLOCK + 1 + LANES]; /* so that a vector can be read from anywhere in it */
  memcpy(code, from, 4 * words);
  memset(code + words, 0, 4 * (1 + LANES));
  if (element.size == 1) return apply_changes(1, element.mantissa_bits, code, words, base, length);
  if (element.size == 2) return apply_changes(2, element.mantissa_bits, code, words, base, length);
  return apply_changes(4, element.mantissa_bits, code, words, base, length);
}

TARGET static uint32_t checksum(const char *words, int64_t first, int64_t last) {
  vu sums = {}, places = (lane_numbers() + (uint32_t)first) * CHECKSUM_STRIDE;
  for (; first + LANES <= last; first += LANES, places += LANES * CHECKSUM_STRIDE)
    sums += SCRAMBLE(LOAD(vu, words + 4 * first) + places);
  uint32_t sum = reduce_sum(sums);
  for (; first < last; first++)
    sum += SCRAMBLE(LOAD(uint32_t, words + 4 * first) + (uint32_t)first * CHECKSUM_STRIDE);
  return sum;
}
