// What the elementwise kernels share: their arguments, and one operation on one pack.
#pragma once

#include "cuda/pack.h"
#include "cuda/tuning.h"
#include "math/dropout.h"
#include "math/maps.h"

namespace ac {

template <class T>
struct MapArguments {
  T* data[kChannelSlot];
  uint8_t* bits;
  int64_t count;
  int formula;
  MapSettings<Compute<T>> settings;

  MapArguments(const MapCall& call, int formula)
      : bits(call.bits), count(call.layout.count), formula(formula), settings(call) {
    for (int slot = 0; slot < kChannelSlot; ++slot) data[slot] = static_cast<T*>(call.data[slot]);
  }
};

// In place of a formula: whichever the call names. The choice is one uniform branch a pack, and
// saves compiling a kernel's addressing once for each formula.
struct AnyFormula {};

template <class Op, class T>
struct MapPack {
  using S = Compute<T>;
  static constexpr int N = kPack<T>;

  Pack<T, N> in[Op::kInputs];
  uint32_t bits;
  S results[Op::kOutputs][N], summands[kMaxSums * N];

  template <class F>
  INLINE void apply(const MapArguments<T>& arguments, const S (*parameters)[N] = nullptr) {
    const auto run = [&](auto f) LAMBDA_INLINE {
      if constexpr (Op::kWritesBit) bits = 0;
      UNROLL for (int j = 0; j < N; ++j) {
        Element<S> e;
        UNROLL for (int k = 0; k < Op::kInputs; ++k) e.in[k] = in[k].get(j);
        UNROLL for (int k = 0; k < Op::kParameters; ++k) e.parameter[k] = parameters[k][j];
        if constexpr (Op::kReadsBit) e.bit = bits >> j & 1;
        if constexpr (Op::kDrops) e.keep = 1;  // The kernel applies dropout to the results.
        Op::template apply<decltype(f)>(e, arguments.settings);
        UNROLL for (int k = 0; k < Op::kOutputs; ++k) results[k][j] = e.out[k];
        if constexpr (Op::kWritesBit) bits |= uint32_t(e.bit) << j;
        UNROLL for (int k = 0; k < Op::kSums; ++k) summands[k * N + j] = e.summand[k];
      }
    };
    if constexpr (!std::is_same_v<F, AnyFormula>) {
      run(F{});
    } else if constexpr (Op::template kAccepts<Gelu>) {
      visit_formula<Op>(RARELY(arguments.formula != 0) ? arguments.formula : 0, run);
    } else {
      visit_formula<Op>(arguments.formula, run);
    }
  }

  INLINE Pack<T, N> out(int k) const {
    Pack<T, N> pack;
    pack.set(results[k]);
    return pack;
  }
};

// An operand's offset at any position, for the rare paths.
inline OUT_OF_LINE int64_t get_offset(const Layout& layout, int64_t index, int slot) {
  int64_t offset = 0;
  NO_UNROLL for (int d = 0; d < layout.dims; index /= layout.size[d++]) {
    offset += index % layout.size[d] * layout.stride[d][slot];
  }
  return offset;
}

}  // namespace ac
