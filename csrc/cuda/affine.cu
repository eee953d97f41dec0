#include "cuda/map.h"

namespace ac {

template void run_map<AffineActivate>(const MapCall&, Runtime&);
template void run_map<AffineAddActivate>(const MapCall&, Runtime&);

}  // namespace ac
