// Dropout's random bits: a hash of `seed + the element's row-major index`, so that any thread, any
// layout and the backward pass all find the same ones. reference.dropout_keeps is the same hash.
#pragma once

#include "math/lanes.h"

namespace ac {

// The rest of the hash below, after its first step.
template <class Words>
INLINE Words mix_dropout_bits(Words folded_low, Words high) {
  Words bits = folded_low * 0x21F0AAADu;
  bits = (bits ^ (bits >> 15) ^ high) * 0x735A2D97u;
  return (bits ^ (bits >> 15)) * 0x7FEB352Du;
}

// `low` and `high` are the halves of the counter. The high bits of the result are the best mixed,
// and a comparison with a threshold looks at those first.
template <class Words>
INLINE Words dropout_bits(Words low, Words high) {
  return mix_dropout_bits(low ^ (low >> 16), high);
}

}  // namespace ac
