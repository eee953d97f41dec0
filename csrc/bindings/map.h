// Gathers the operands of an elementwise call.
#pragma once

#include "bindings/operands.h"

namespace ac {

// Numbers for each index of `dim`, or for the whole tensor, along the last dimension of `values`.
struct Channels {
  Operand values, sums;
  int dim;
  bool are_parameters = false;  // Or else Op's last input.
};

class Map {
 public:
  using Operands = std::initializer_list<Operand>;

  MapCall call;

  explicit Map(std::string_view formula, double a = 0, double b = 0, double c = 0) {
    call.formula = formula;
    call.a = a, call.b = b, call.c = c;
  }

  // Operands come in the order that Op expects in math/maps.h, and all have one shape and dtype.
  // On a CPU, an Op that has sums may be given an absent output.
  template <class Op>
  void run(Runtime& runtime, Operands outputs, Operands inputs,
           const Channels* channels = nullptr) {
    add(outputs, inputs, channels);
    run_map<Op>(call, runtime);
  }

 private:
  void add(Operands outputs, Operands inputs, const Channels* channels) {
    const bool only_sums = !*outputs.begin();
    const Operand& first = only_sums ? *inputs.begin() : *outputs.begin();
    first.require(first.is_floating(), "be floating-point");
    call.dtype = first.dtype;
    const Operand* slots[kChannelSlot] = {};
    for (size_t i = 0; i < outputs.size(); ++i) slots[kOutputSlot + i] = outputs.begin() + i;
    for (size_t i = 0; i < inputs.size(); ++i) slots[kInputSlot + i] = inputs.begin() + i;
    for (int slot = 0; slot < kChannelSlot; ++slot) {
      if (slots[slot] != nullptr && !*slots[slot]) slots[slot] = nullptr;
      if (slots[slot] == nullptr) continue;
      slots[slot]->require_shape(first.sizes);
      slots[slot]->require_dtype(first.dtype);
      call.data[slot] = slots[slot]->data;
    }

    const int vector_slot = kInputSlot + inputs.size();
    if (channels != nullptr) {
      const Operand& values = channels->values;
      if (channels->are_parameters) {
        const bool is_wide = values.dtype == first.compute_dtype(), is_matrix = values.dims() == 2;
        if (!is_wide) values.require_dtype(first.dtype);
        call.parameters = {values.data, is_matrix ? int(values.sizes[0]) : 1, values.strides[0],
                           values.strides.back(), is_wide};
      } else {
        values.require_dtype(first.dtype);
        values.require(values.dims() == 1, "be a vector");
        call.data[vector_slot] = values.data;
      }
      call.channels = values.sizes.back();
      const bool fits = channels->dim >= 0 && channels->dim < first.dims() &&
                        first.sizes[channels->dim] == call.channels;
      values.require(fits || call.channels == 1, "have one value per channel");
      if (channels->sums) {
        call.sums = channels->sums.data;
        call.sums_are_wide = channels->sums.dtype == first.compute_dtype();
        call.sum_count = channels->sums.dims() == 2 ? channels->sums.sizes[0] : 1;
      }
    }

    for (int d = first.dims() - 1; d >= 0; --d) {
      int64_t strides[kSlots] = {};
      for (int slot = 0; slot < kChannelSlot; ++slot) {
        if (slots[slot] != nullptr) strides[slot] = slots[slot]->strides[d];
      }
      if (call.channels > 1 && d == channels->dim) {
        if (!channels->are_parameters) strides[vector_slot] = channels->values.strides[0];
        strides[kChannelSlot] = 1;
      }
      if (call.seed != nullptr) strides[kCounterSlot] = call.layout.count;
      call.layout.add(first.sizes[d], strides);
    }
    call.layout.simplify(only_sums ? kInputSlot : kOutputSlot);
  }
};

}  // namespace ac
