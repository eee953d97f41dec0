#include "cuda/map.h"

namespace ac {

template void run_map<Gated>(const MapCall&, Runtime&);
template void run_map<GatedBackward>(const MapCall&, Runtime&);

}  // namespace ac
