#include "math/heads.h"

#include "cpu/rows.h"

namespace ac {

template <class Op>
void run_long_rows(const RowCall& call, Runtime& runtime) {
  if (call.in_float64) return run_spans<Op, SingleRow<double>>(call, runtime);
  run_spans<Op, SingleRow<float>>(call, runtime);
}

template void run_long_rows<Entropy>(const RowCall&, Runtime&);
template void run_long_rows<EntropyBackward>(const RowCall&, Runtime&);
template void run_long_rows<KlDivergence>(const RowCall&, Runtime&);
template void run_long_rows<MixtureDivergence>(const RowCall&, Runtime&);
template void run_long_rows<DivergenceBackward>(const RowCall&, Runtime&);

}  // namespace ac
