#include "cuda/map.h"

namespace ac {

template void run_map<BiasActivate>(const MapCall&, Runtime&);
template void run_map<BiasActivateBackward>(const MapCall&, Runtime&);

}  // namespace ac
