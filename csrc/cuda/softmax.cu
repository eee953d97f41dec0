#include "cuda/rows.h"

namespace ac {

template void run_rows<RowKernel::kSoftmax>(const RowCall&, Runtime&);
template void run_rows<RowKernel::kSoftmaxBackward>(const RowCall&, Runtime&);

}  // namespace ac
