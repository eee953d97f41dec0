// The torch-free boundary: the bindings describe a call, and cpu/ or cuda/ runs it.
#pragma once

#include <string_view>

#include "core/layout.h"

namespace ac {

// What a kernel needs from torch.
class Runtime {
 public:
  // Device memory that lasts until the call's work is done.
  virtual void* scratch(int64_t bytes) = 0;
  virtual void* stream() = 0;
  virtual int threads() const = 0;
  // Runs task(context, part) for each part, on torch's threads.
  virtual void parallel(int64_t parts, void (*task)(const void*, int64_t),
                        const void* context) const = 0;

  template <class Task>
  void parallel(int64_t parts, const Task& task) const {
    parallel(
        parts,
        [](const void* context, int64_t part) { (*static_cast<const Task*>(context))(part); },
        &task);
  }
};

// The slots of an elementwise call. The last two have strides but no memory.
constexpr int kOutputSlot = 0, kInputSlot = 3, kChannelSlot = 6, kCounterSlot = 7;
constexpr int kMaxParameters = 4, kMaxSums = 3;

// A matrix with a row for each parameter, and a column for each channel.
struct Parameters {
  const void* data = nullptr;
  int count = 0;
  int64_t row_stride = 0, channel_stride = 0;
  bool is_wide = true;  // In the compute type, or else in the call's dtype.
};

struct MapCall {
  Layout layout;  // In the memory order of the first output.
  void* data[6] = {};
  DType dtype;
  std::string_view formula;
  double a = 0, b = 0, c = 0;
  double limit = __builtin_inf(), up_offset = 0;
  uint8_t* bits = nullptr;  // One for each position of the layout.
  const int64_t* seed = nullptr;
  uint32_t drop_below = 0;
  double keep_scale = 1;
  void* sums = nullptr;       // [sum_count, channels]
  bool sums_are_wide = true;  // In the compute type, or else in the call's dtype.
  int sum_count = 0;
  int64_t channels = 0;
  Parameters parameters;
};

// Defined in math/maps.h.
struct Activate;
struct ActivateBackward;
struct ActivateMasked;
struct MaskBackward;
struct Gated;
struct GatedBackward;
struct BiasActivate;
struct BiasActivateBackward;
struct AffineActivate;
struct AffineAddActivate;

template <class Op>
void run_map(const MapCall& call, Runtime& runtime);

// Whichever member of math/learned.h the call names.
struct AnyLearned;
struct AnyLearnedBackward;
template <>
void run_map<AnyLearned>(const MapCall& call, Runtime& runtime);
template <>
void run_map<AnyLearnedBackward>(const MapCall& call, Runtime& runtime);

// The slots of a call on rows.
enum RowSlot {
  kOut,
  kIn,      // Logits, or in a softmax's backward its output.
  kOther,   // A mask, an upstream gradient, target probabilities or more logits.
  kWeight,  // Class weights.
  kIndex,   // Class indices. For a causal mask it has no memory, and its offset is the query.
  kSaved,
  kPerRow,  // Cross-entropy's results, or its upstream gradient.
  kRowSlots
};

struct RowOperand {
  void* data = nullptr;
  int64_t step = 0;  // From one class, or one plane, to the next.
  DType dtype = DType::kOther;
};

// A loss that is reduced to one number, and is the sum of each row's loss times `row_scale`.
struct LossTotal {
  void* loss = nullptr;
  void* row_scale = nullptr;  // 1, or the reciprocal of a mean's denominator. In the compute type.
  DType dtype = DType::kOther;
  bool mean = false;
};

struct RowCall {
  Layout layout;  // Of the rows: every dimension but the classes'.
  RowOperand operands[kRowSlots];
  int64_t width;
  bool in_float64;
  bool log = false, zero_empty = false, causal = false, detailed = false;
  bool scalar_upstream = false;  // Whether kPerRow is one number for all rows.
  LossTotal total;
  int64_t diagonal = 0, ignore_index = 0;
  double scale = 1, softcap = 0, label_smoothing = 0, z_loss = 0;
  double other_scale = 1, other_softcap = 0, beta = 0;  // Of a divergence.
};

enum class RowKernel { kSoftmax, kSoftmaxBackward, kCrossEntropy, kCrossEntropyBackward };

template <RowKernel kKernel>
void run_rows(const RowCall& call, Runtime& runtime);

// Defined in math/heads.h.
struct Entropy;
struct EntropyBackward;
struct KlDivergence;
struct MixtureDivergence;
struct DivergenceBackward;

// For a head's logits, whose rows are long: it has none of the loops for short or strided rows.
template <class Op>
void run_long_rows(const RowCall& call, Runtime& runtime);

}  // namespace ac
