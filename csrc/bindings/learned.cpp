// The operators of activations_cuda/ops/parametric/operation.py, and PReLU's.
#include "bindings/map.h"

namespace ac {
namespace {

Channels make_channels(const Operand& parameters, int64_t dim, const Operand& sums = {}) {
  parameters.require(parameters.dims() == 2, "have a row for each parameter");
  return {parameters, sums, int(dim), true};
}

Tensor learned(Tensor x, Tensor parameters, std::string_view name, int64_t dim) {
  Call context(x);
  const Result y = context.empty_like("y", x);
  const Channels channels = make_channels(context.input("parameters", parameters), dim);
  Map(name).run<AnyLearned>(context, {y}, {context.input("x", x)}, &channels);
  return y.tensor();
}

std::tuple<Tensor, Tensor> learned_backward(Tensor dy, Tensor x, Tensor parameters,
                                            std::string_view name, int64_t dim, int64_t learned) {
  Call context(x);
  const Result dx = context.empty_like("dx", x);
  Channels channels = make_channels(context.input("parameters", parameters), dim);
  const int64_t sizes[] = {learned, channels.values.sizes[1]};
  const Result sums = context.empty("sums", Shape(sizes, 2), dx.compute_dtype());
  channels.sums = sums;
  Map(name).run<AnyLearnedBackward>(context, {dx}, {context.input("dy", dy), context.input("x", x)},
                                    &channels);
  return {dx.tensor(), sums.tensor()};
}

Channels get_slopes(const Operand& weight, const Operand& x, const Operand& sums = {}) {
  weight.require(weight.dims() == 1, "be a vector");
  weight.require_dtype(x.dtype);
  return {weight, sums, 1, true};
}

Tensor prelu(Tensor x, Tensor weight) {
  Call context(x);
  const Result y = context.empty_like("y", x);
  const Channels channels = get_slopes(context.input("weight", weight), y);
  Map("prelu").run<AnyLearned>(context, {y}, {context.input("x", x)}, &channels);
  return y.tensor();
}

std::tuple<Tensor, Tensor> prelu_backward(Tensor dy, Tensor x, Tensor weight) {
  Call context(x);
  const Result dx = context.empty_like("dx", x);
  const Result dweight = context.empty("dweight", weight.sizes(), dx.dtype);
  const Channels channels = get_slopes(context.input("weight", weight), dx, dweight);
  Map("prelu").run<AnyLearnedBackward>(context, {dx},
                                       {context.input("dy", dy), context.input("x", x)}, &channels);
  return {dx.tensor(), dweight.tensor()};
}

}  // namespace

AC_LIBRARY_IMPL(m) {
  AC_OPERATOR(m, learned);
  AC_OPERATOR(m, learned_backward);
  AC_OPERATOR(m, prelu);
  AC_OPERATOR(m, prelu_backward);
}

}  // namespace ac
