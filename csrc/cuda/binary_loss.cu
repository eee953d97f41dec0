#include "cuda/map.h"
#include "math/binary_loss.h"

namespace ac {

template void run_map<BinaryLoss>(const MapCall&, Runtime&);
template void run_map<BinaryLossBackward<false>>(const MapCall&, Runtime&);
template void run_map<BinaryLossBackward<true>>(const MapCall&, Runtime&);

}  // namespace ac
