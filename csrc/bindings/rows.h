#pragma once

#include <algorithm>

#include "bindings/operands.h"

namespace ac {

// Gathers the operands of a call on the rows of `in`, which run along `dim`.
class Rows {
 public:
  RowCall call;

  Rows(const Operand& in, int64_t dim) : in_(in), dim_(dim) {
    in.require(in.is_floating(), "be floating-point");
    in.require(dim >= 0 && dim < in.dims(), "have the dimension that the classes lie along");
    in.require(in.dims() <= kMaxDims, "have at most 25 dimensions");
    call.width = in.sizes[dim];
    add_like_input(kIn, in);
  }

  void add_like_input(RowSlot slot, const Operand& operand) {
    operand.require_shape(in_.sizes);
    call.operands[slot] = {operand.data, operand.strides[dim_], operand.dtype};
    for (int d = 0; d < in_.dims(); ++d) strides_[d][slot] = operand.strides[d];
  }

  void add_broadcast(RowSlot slot, const Operand& operand) {
    const int missing = in_.dims() - operand.dims();
    const auto fail = [&] { operand.fail("broadcast to shape " + format_shape(in_.sizes)); };
    if (missing < 0) fail();
    for (int d = 0; d < operand.dims(); ++d) {
      if (operand.sizes[d] == 1) continue;
      if (operand.sizes[d] != in_.sizes[missing + d]) fail();
      strides_[missing + d][slot] = operand.strides[d];
    }
    call.operands[slot] = {operand.data, strides_[dim_][slot], operand.dtype};
  }

  // The shape of an operand with `planes` numbers a row.
  std::vector<int64_t> per_row_shape(int64_t planes) const {
    std::vector<int64_t> shape = in_.sizes.vec();
    std::rotate(shape.begin(), shape.begin() + dim_, shape.begin() + dim_ + 1);
    shape[0] = planes;
    return shape;
  }

  // An operand with one number a row or, in a leading dimension, `planes` of them.
  void add_per_row(RowSlot slot, const Operand& operand, DType dtype, int64_t planes = 0) {
    int own = planes != 0;
    operand.require_dtype(dtype);
    const auto fail = [&] {
      const std::vector<int64_t> expected = per_row_shape(planes);
      operand.fail("have shape " + format_shape(Shape(expected).slice(planes == 0)));
    };
    if (operand.dims() != in_.dims() - 1 + own || (own && operand.sizes[0] != planes)) fail();
    call.operands[slot] = {operand.data, own ? operand.strides[0] : 0, dtype};
    for (int d = 0; d < in_.dims(); ++d) {
      if (d == dim_) continue;
      if (operand.sizes[own] != in_.sizes[d]) fail();
      strides_[d][slot] = operand.strides[own++];
    }
  }

  void add_causal_mask(int64_t diagonal) {
    in_.require(dim_ > 0, "have a dimension of queries");
    call.causal = true;
    call.diagonal = std::clamp(diagonal, -in_.sizes[dim_ - 1], call.width);
    strides_[dim_ - 1][kIndex] = 1;
  }

  void finish() {
    for (int d = in_.dims() - 1; d >= 0; --d) {
      if (d != dim_) call.layout.add(in_.sizes[d], strides_[d]);
    }
    call.layout.simplify(kIn);
  }

  template <RowKernel kKernel>
  void run(Runtime& runtime) const {
    if (in_.count() != 0) run_rows<kKernel>(call, runtime);
  }

 private:
  const Operand in_;
  const int64_t dim_;
  int64_t strides_[kMaxDims][kSlots] = {};
};

// On a GPU the kernel asserts this, since reading labels on the host would synchronise.
inline void check_labels([[maybe_unused]] const RowCall& call) {
#ifndef USE_CUDA
  const auto* labels = static_cast<const int64_t*>(call.operands[kIndex].data);
  const Layout& layout = call.layout;
  for (int64_t row = 0; labels != nullptr && row < layout.count; row += layout.size[0]) {
    const int64_t* run = labels + Offsets(layout, row).offset(kIndex);
    for (int64_t i = 0; i < layout.size[0]; ++i) {
      const int64_t label = run[i * layout.stride[0][kIndex]];
      if (uint64_t(label) >= uint64_t(call.width) && label != call.ignore_index) {
        throw std::out_of_range("Target " + std::to_string(label) + " is out of bounds: target " +
                                "must hold class indices below " + std::to_string(call.width));
      }
    }
  }
#endif
}

}  // namespace ac
