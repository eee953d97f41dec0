#include "cpu/map.h"

namespace ac {

template void run_map<Activate>(const MapCall&, Runtime&);
template void run_map<ActivateBackward>(const MapCall&, Runtime&);
template void run_map<ActivateMasked>(const MapCall&, Runtime&);
template void run_map<MaskBackward>(const MapCall&, Runtime&);

}  // namespace ac
