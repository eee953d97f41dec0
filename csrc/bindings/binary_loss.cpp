// The operators of activations_cuda/ops/binary_cross_entropy/.
#include "bindings/map.h"

namespace ac {

// Defined in math/binary_loss.h.
struct BinaryLoss;
template <bool kWeighted>
struct BinaryLossBackward;

namespace {

Channels parameters(const Operand& values, int rows, int64_t dim) {
  values.require(values.dims() == 2 && values.sizes[0] == rows, "have a row for each parameter");
  return {values, {}, dim >= 0 && dim < kMaxDims ? int(dim) : -1, true};
}

// The constants are those of math/binary_loss.h.
Map make_map(bool has_pos_weight, double scale = 1) { return Map("relu", has_pos_weight, scale); }

// An operand's first number repeated for each parameter.
Channels repeated(Operand operand, const int64_t (&sizes)[2]) {
  static constexpr int64_t kStrides[] = {0, 0};
  operand.require(operand.count() != 0, "not be empty");
  operand.sizes = sizes, operand.strides = kStrides;
  return parameters(operand, sizes[0], -1);
}

Tensor binary_loss(Tensor x, Tensor target, Tensor coefficients, int64_t dim) {
  Call context(x);
  const Channels channels = parameters(context.input("coefficients", coefficients), 1, dim);
  const Result losses = context.empty_like("losses", x);
  make_map(true).run<BinaryLoss>(
      context, {losses}, {context.input("x", x), context.input("target", target)}, &channels);
  return losses.tensor();
}

Tensor binary_loss_backward(MaybeTensor factors, Tensor x, Tensor target, Tensor coefficients,
                            int64_t dim) {
  Call context(x);
  const Channels channels = parameters(context.input("coefficients", coefficients), 2, dim);
  const Operand in = context.input("x", x), targets = context.input("target", target);
  const Result dx = context.empty_like("dx", x);
  if (const Operand each = context.input("factors", factors)) {
    make_map(true).run<BinaryLossBackward<true>>(context, {dx}, {in, targets, each}, &channels);
  } else {
    make_map(true).run<BinaryLossBackward<false>>(context, {dx}, {in, targets}, &channels);
  }
  return dx.tensor();
}

Tensor binary_loss_sum(Tensor x, Tensor target, MaybeTensor coefficients, int64_t dim) {
  Call context(x);
  const Operand in = context.input("x", x), weights = context.input("coefficients", coefficients);
  // Without a pos_weight the kernel loads a parameter and ignores it, so any memory will do.
  constexpr int64_t kOneParameter[] = {1, 1};
  Channels channels = weights ? parameters(weights, 1, dim) : repeated(in, kOneParameter);
  const Result sums =
      context.empty("sums", weights ? weights.sizes.slice(1) : Shape(), in.compute_dtype());
  channels.sums = sums;
  // The CUDA kernel always stores its output.
  const Result losses = kOnCuda ? context.empty_like("losses", x) : Result{};
  make_map(bool(weights))
      .run<BinaryLoss>(context, {losses}, {in, context.input("target", target)}, &channels);
  return sums.tensor();
}

Tensor binary_loss_sum_backward(Tensor dloss, Tensor x, Tensor target, bool mean) {
  Call context(x);
  const Operand upstream = context.input("dloss", dloss);
  upstream.require(upstream.dims() == 0, "be a scalar");
  constexpr int64_t kTwoParameters[] = {2, 1};
  const Channels channels = repeated(upstream, kTwoParameters);
  const Result dx = context.empty_like("dx", x);
  make_map(false, mean ? 1.0 / dx.count() : 1)
      .run<BinaryLossBackward<false>>(
          context, {dx}, {context.input("x", x), context.input("target", target)}, &channels);
  return dx.tensor();
}

}  // namespace

AC_LIBRARY_IMPL(m) {
  AC_OPERATOR(m, binary_loss);
  AC_OPERATOR(m, binary_loss_backward);
  AC_OPERATOR(m, binary_loss_sum);
  AC_OPERATOR(m, binary_loss_sum_backward);
}

}  // namespace ac
