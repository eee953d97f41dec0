#include "cuda/rows.h"
#include "math/heads.h"

namespace ac {

// The bindings have checked that the logits are float64 exactly when the arithmetic is.
template <class Op>
void run_long_rows(const RowCall& call, Runtime& runtime) {
  if (call.in_float64) return launch_rows<Op, double, 2>(call, runtime);
  element_size(call.operands[kIn].dtype) == 2 ? launch_rows<Op, float, 8>(call, runtime)
                                              : launch_rows<Op, float, 4>(call, runtime);
}

template void run_long_rows<Entropy>(const RowCall&, Runtime&);
template void run_long_rows<EntropyBackward>(const RowCall&, Runtime&);
template void run_long_rows<KlDivergence>(const RowCall&, Runtime&);
template void run_long_rows<MixtureDivergence>(const RowCall&, Runtime&);
template void run_long_rows<DivergenceBackward>(const RowCall&, Runtime&);

}  // namespace ac
