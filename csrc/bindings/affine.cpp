// The operator of activations_cuda/ops/pointwise/kernels.py.
#include "bindings/map.h"

namespace ac {
namespace {

void affine_activate_(Tensor out, Tensor x, Tensor coefficients, MaybeTensor residual,
                      std::string_view name, double a, double b, double c) {
  Call context(x);
  const Operand y = context.output("y", out);
  const Operand in = context.input("x", x), added = context.input("residual", residual);
  const Channels channels{context.input("coefficients", coefficients), {}, 1, true};
  channels.values.require(channels.values.dims() == 2 && channels.values.sizes[0] == 2,
                          "be a row of scales and a row of shifts");
  if (added) {
    Map(name, a, b, c).run<AffineAddActivate>(context, {y}, {in, added}, &channels);
  } else {
    Map(name, a, b, c).run<AffineActivate>(context, {y}, {in}, &channels);
  }
}

}  // namespace

AC_LIBRARY_IMPL(m) { AC_OPERATOR(m, affine_activate_); }

}  // namespace ac
