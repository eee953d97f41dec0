// Chooses the kernel for an elementwise call.
#pragma once

#include "cuda/map_channels.h"
#include "cuda/map_linear.h"

namespace ac {

template <class Op>
void run_map(const MapCall& call, Runtime& runtime) {
  const int formula = find_formula<Op>(call.formula);
  visit_dtype(call.dtype, [&](auto t) {
    if constexpr (Op::kHasChannels) {
      launch_channels<Op, decltype(t)>(call, formula, runtime);
    } else {
      launch_linear<Op, decltype(t)>(call, formula, runtime);
    }
  });
}

}  // namespace ac
