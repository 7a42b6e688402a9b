/* Vector types of LANES elements, for functions compiled for TARGET. Define both first. */
#include <string.h>

#include "codec.h"

#define INLINE TARGET static inline __attribute__((always_inline))

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef int16_t vh __attribute__((vector_size(2 * LANES)));
typedef int16_t vwide __attribute__((vector_size(4 * LANES)));
