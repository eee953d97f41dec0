// The operators of activations_cuda/ops/pointwise/kernels.py.
#include "bindings/map.h"

namespace ac {

// Defined in math/higher.h.
template <int kOrder>
struct HigherBackward;
template <int kOrder>
struct DoubleBackward;

namespace {

// Runs Op<order>, for the order kLeast or the next.
template <template <int> class Op, int kMinimum>
void run_order(int64_t order, Map map, Call& context, Map::Operands outputs, Map::Operands inputs) {
  if (order == kMinimum) return map.run<Op<kMinimum>>(context, outputs, inputs);
  if (order == kMinimum + 1) return map.run<Op<kMinimum + 1>>(context, outputs, inputs);
  throw std::invalid_argument("this kernel has no order " + std::to_string(order));
}

Tensor higher_backward(Tensor dy, Tensor x, int64_t order, std::string_view name, double a,
                       double b, double c) {
  Call context(x);
  const Result dx = context.empty_like("dx", x);
  run_order<HigherBackward, 2>(order, Map(name, a, b, c), context, {dx},
                               {context.input("dy", dy), context.input("x", x)});
  return dx.tensor();
}

std::tuple<Tensor, Tensor> double_backward(Tensor grad, Tensor dy, Tensor x, int64_t order,
                                           std::string_view name, double a, double b, double c) {
  Call context(x);
  const Result ddy = context.empty_like("ddy", x), dx = context.empty_like("dx", x);
  run_order<DoubleBackward, 1>(
      order, Map(name, a, b, c), context, {ddy, dx},
      {context.input("grad", grad), context.input("dy", dy), context.input("x", x)});
  return {ddy.tensor(), dx.tensor()};
}

}  // namespace

AC_LIBRARY_IMPL(m) {
  AC_OPERATOR(m, higher_backward);
  AC_OPERATOR(m, double_backward);
}

}  // namespace ac
