// The index space that a kernel's operands share, and each operand's strides through it.
#pragma once

#include <stdexcept>
#include <utility>

#include "core/storage.h"

namespace ac {

constexpr int kMaxDims = 25;  // As in PyTorch's CUDA kernels.
constexpr int kSlots = 8;

// Dimension 0 varies fastest. Strides are in elements.
struct Layout {
  int dims = 0;
  int64_t count = 1;
  int64_t size[kMaxDims];
  int64_t stride[kMaxDims][kSlots];

  void add(int64_t length, const int64_t (&strides)[kSlots]) {
    count *= length;
    if (length == 1) return;
    if (dims == kMaxDims) throw std::runtime_error("a tensor has more than 25 dimensions");
    size[dims] = length;
    for (int slot = 0; slot < kSlots; ++slot) stride[dims][slot] = strides[slot];
    ++dims;
  }

  // Moves dimension `from` down to `to`, keeping the order of the others.
  void move(int from, int to) {
    for (int d = from; d > to; --d) {
      std::swap(size[d], size[d - 1]);
      std::swap(stride[d], stride[d - 1]);
    }
  }

  // Follows the memory order of one operand, and joins dimensions that all cross in one stride.
  void simplify(int leader) {
    for (int d = 1; d < dims; ++d) {
      int to = d;
      while (to > 0 && stride[to - 1][leader] > stride[d][leader]) --to;
      move(d, to);
    }
    if (dims == 0) {
      size[dims++] = 1;
      for (int64_t& s : stride[0]) s = 0;
    }
    int last = 0;
    for (int d = 1; d < dims; ++d) {
      bool joins = true;
      for (int slot = 0; slot < kSlots; ++slot) {
        joins &= stride[d][slot] == stride[last][slot] * size[last];
      }
      if (joins) {
        size[last] *= size[d];
      } else {
        size[++last] = size[d];
        for (int slot = 0; slot < kSlots; ++slot) stride[last][slot] = stride[d][slot];
      }
    }
    dims = last + 1;
  }

  // Whether an operand's offset is just the position in the index space.
  bool is_linear(int slot) const {
    int64_t expected = 1;
    for (int d = 0; d < dims; expected *= size[d++]) {
      if (stride[d][slot] != expected) return false;
    }
    return true;
  }
};

// Every operand's offset at one position of a layout.
struct Offsets {
  int64_t of[kSlots];
  int64_t inner;  // The coordinate in dimension 0.

  Offsets() = default;

  HOST_INLINE Offsets(const Layout& layout, int64_t index) : of{}, inner(0) {
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int d = 0; d < layout.dims; ++d) {
      const int64_t outer = d + 1 < layout.dims ? uint64_t(index) / uint64_t(layout.size[d]) : 0;
      const int64_t coordinate = index - outer * layout.size[d];
      for (int slot = 0; slot < kSlots; ++slot) of[slot] += coordinate * layout.stride[d][slot];
      if (d == 0) inner = coordinate;
      index = outer;
    }
  }

  HOST_INLINE int64_t offset(int slot) const { return of[slot]; }
};

}  // namespace ac
