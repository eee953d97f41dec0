// Copies between strided and contiguous memory.
#pragma once

#include <algorithm>

#include "cpu/registers.h"

namespace ac {

// Copies `count` elements of Word's size. Constant strides let the compiler vectorise.
template <class Word>
__attribute__((noinline)) void copy_strided(void* to, int64_t to_stride, const void* from,
                                            int64_t from_stride, int64_t count) {
  Word* __restrict out = static_cast<Word*>(to);
  const Word* __restrict in = static_cast<const Word*>(from);
  if (to_stride == 1 && from_stride == 1) {
    std::memcpy(out, in, count * sizeof(Word));
  } else if (to_stride == 1 && from_stride == 0) {
    for (int64_t i = 0; i < count; ++i) out[i] = *in;
  } else if (to_stride == 1 && from_stride == 2) {
    for (int64_t i = 0; i < count; ++i) out[i] = in[2 * i];
  } else {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) out[i * to_stride] = in[i * from_stride];
  }
}

template <class T>
using WordOf = std::conditional_t<sizeof(T) == 1, uint8_t,
                                  std::conditional_t<sizeof(T) == 2, uint16_t, reg::Word<T>>>;

}  // namespace ac
