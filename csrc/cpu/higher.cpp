#include "math/higher.h"

#include "cpu/map.h"

namespace ac {

template void run_map<HigherBackward<2>>(const MapCall&, Runtime&);
template void run_map<HigherBackward<3>>(const MapCall&, Runtime&);
template void run_map<DoubleBackward<1>>(const MapCall&, Runtime&);
template void run_map<DoubleBackward<2>>(const MapCall&, Runtime&);

}  // namespace ac
