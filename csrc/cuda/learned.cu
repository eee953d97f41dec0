#include "cuda/map.h"
#include "math/learned.h"

namespace ac {

template <>
void run_map<AnyLearned>(const MapCall& call, Runtime& runtime) {
  run_member<Learned>(call, runtime);
}

template <>
void run_map<AnyLearnedBackward>(const MapCall& call, Runtime& runtime) {
  run_member<LearnedBackward>(call, runtime);
}

}  // namespace ac
