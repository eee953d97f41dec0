#include "cuda/rows.h"

namespace ac {

template void run_rows<RowKernel::kCrossEntropy>(const RowCall&, Runtime&);
template void run_rows<RowKernel::kCrossEntropyBackward>(const RowCall&, Runtime&);

}  // namespace ac
