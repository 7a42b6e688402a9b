/* What each instruction set defines, in its loops_*.c. All the other loops are written over these. */
#pragma once
#include "vectors.h"

/* LANES codes. A load extends their signs. */
INLINE vh load_bytes(const char *from);
INLINE vi load_ints(const char *from);
INLINE vi load_nibbles(const char *from);
INLINE void store_high_halves(char *to, vu v);
INLINE void store_low_bytes(char *to, vu v);
INLINE void store_nibbles(char *to, vu v);
/* Twice as many, from and to lanes of 16 bits. */
INLINE vwide load_wide_bytes(const char *from);
INLINE void store_wide_bytes(char *to, vwide v);

INLINE vf widen_bf16(vh v);
INLINE vf widen_f16(vh v);
INLINE vh narrow_f16(vf v);

INLINE vf min_f32(vf a, vf b); /* these two give `b` if either is NaN */
INLINE vf max_f32(vf a, vf b);
INLINE vu max_u32(vu a, vu b);
INLINE vwide max_i16(vwide a, vwide b);
INLINE uint32_t reduce_max(vu v);
INLINE vf add_signed(vf a, vf b, vf signs);

INLINE vf swap_lanes(vf v, int distance);
INLINE vu permuted(vu v, vu from);            /* each lane from the one with the given number, modulo LANES */
INLINE vu every_other(vu a, vu b, int first); /* the even or the odd lanes of two vectors */
INLINE unsigned lanes_set(vi v);              /* a bit for each lane of a comparison */
/* Stores the lanes that such bits name next to each other. It may write a whole vector. */
INLINE void store_chosen(uint32_t *to, vu v, unsigned lanes);
