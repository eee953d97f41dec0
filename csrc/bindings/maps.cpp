// The elementwise operators, which activations_cuda/ops/ declares and documents.
#include <algorithm>

#include "bindings/map.h"

namespace ac {
namespace {

using Formula = std::string_view;

void set_mask(Map& map, const Operand& mask, const Operand& like) {
  mask.require_dtype(DType::kBool);
  mask.require_vector(ceil_div(like.count(), 8));
  map.call.bits = static_cast<uint8_t*>(mask.data);
}

void set_dropout(Map& map, const Operand& seed, double dropout) {
  if (!(dropout >= 0 && dropout <= 1)) {
    throw std::invalid_argument("dropout must be between 0 and 1, got " + std::to_string(dropout));
  }
  if (!seed) return;
  seed.require(seed.dtype == DType::kInt64 && seed.count() == 1, "be one int64");
  map.call.seed = static_cast<const int64_t*>(seed.data);
  map.call.drop_below = uint32_t(std::min(dropout * 0x1p32, 0x1p32 - 1));
  map.call.keep_scale = dropout < 1 ? 1 / (1 - dropout) : 0;
}

Tensor activate(Tensor x, Formula name, double a, double b, double c) {
  Call context(x);
  const Result y = context.empty_like("y", x);
  Map(name, a, b, c).run<Activate>(context, {y}, {context.input("x", x)});
  return y.tensor();
}

void activate_(Tensor x, Formula name, double a, double b, double c) {
  Call context(x);
  const Operand y = context.output("x", x);
  Map(name, a, b, c).run<Activate>(context, {y}, {y});
}

Tensor activate_backward(Tensor dy, Tensor x, Formula name, double a, double b, double c) {
  Call context(x);
  const Result dx = context.empty_like("dx", x);
  Map(name, a, b, c)
      .run<ActivateBackward>(context, {dx}, {context.input("dy", dy), context.input("x", x)});
  return dx.tensor();
}

Tensor run_masked(Call& context, Map map, const Operand& y, const Operand& x) {
  const Result mask = context.empty("mask", {ceil_div(y.count(), 8)}, DType::kBool);
  set_mask(map, mask, y);
  map.run<ActivateMasked>(context, {y}, {x});
  return mask.tensor();
}

std::tuple<Tensor, Tensor> activate_masked(Tensor x, Formula name, double a, double b, double c) {
  Call context(x);
  const Result y = context.empty_like("y", x);
  return {y.tensor(), run_masked(context, Map(name, a, b, c), y, context.input("x", x))};
}

Tensor activate_masked_(Tensor x, Formula name, double a, double b, double c) {
  Call context(x);
  const Operand y = context.output("x", x);
  return run_masked(context, Map(name, a, b, c), y, y);
}

Tensor mask_backward(Tensor dy, Tensor mask, Shape strides, Formula name, double a, double b,
                     double c) {
  Call context(dy);
  const Operand upstream = context.input("dy", dy);
  const Result dx = context.empty_strided("dx", upstream.sizes, strides, upstream.dtype);
  Map map(name, a, b, c);
  set_mask(map, context.input("mask", mask), dx);
  map.run<MaskBackward>(context, {dx}, {upstream});
  return dx.tensor();
}

// options.gate_and_up, without the microseconds that each view takes in Python.
std::pair<Tensor, Tensor> gate_and_up(const Tensor& gate, const MaybeTensor& up,
                                      std::string_view packing, int64_t dim) {
  if (up) return {gate, *up};
  std::vector<int64_t> sizes = gate.sizes().vec(), strides = gate.strides().vec();
  if (dim < 0) dim += sizes.size();
  if (dim < 0 || dim >= int64_t(sizes.size()) || sizes[dim] % 2 != 0) {
    throw std::invalid_argument("a packed gate must have an even size in dimension `dim`");
  }
  sizes[dim] /= 2;
  const int64_t second = strides[dim] * (packing == "interleaved" ? 1 : sizes[dim]);
  if (packing == "interleaved") strides[dim] *= 2;
  const auto view = [&](int64_t offset) {
    AtenTensorHandle handle;
    TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(gate.get(), sizes.size(), sizes.data(),
                                                          strides.data(), offset, &handle));
    return Tensor(handle);
  };
  if (packing == "up_first") return {view(second), view(0)};
  return {view(0), view(second)};
}

Tensor gated(Tensor gate, MaybeTensor up, Formula name, double a, double b, double c, double limit,
             double up_offset, std::string_view packing, int64_t dim) {
  Call context(gate);
  const auto [x, factor] = gate_and_up(gate, up, packing, dim);
  const Result y = context.empty_like("y", x);
  Map map(name, a, b, c);
  map.call.limit = limit, map.call.up_offset = up_offset;
  map.run<Gated>(context, {y}, {context.input("gate", x), context.input("up", factor)});
  return y.tensor();
}

std::vector<Tensor> gated_backward(Tensor dy, Tensor gate, MaybeTensor up, Formula name, double a,
                                   double b, double c, double limit, double up_offset,
                                   std::string_view packing, int64_t dim) {
  Call context(gate);
  const Result dgate = context.empty_like("dgate", gate),
               dup = up ? context.empty_like("dup", gate) : Result{};
  const auto [x, factor] = gate_and_up(gate, up, packing, dim);
  const auto [dx, dfactor] = gate_and_up(dgate.tensor(), dup.owner, packing, dim);
  Map map(name, a, b, c);
  map.call.limit = limit, map.call.up_offset = up_offset;
  map.run<GatedBackward>(
      context, {context.input("dgate", dx), context.input("dup", dfactor)},
      {context.input("dy", dy), context.input("gate", x), context.input("up", factor)});
  if (!up) return {dgate.tensor()};
  return {dgate.tensor(), dup.tensor()};
}

std::tuple<Tensor, Tensor> gated_backward_(Tensor dy, Tensor gate, Tensor up, bool up_needs_grad,
                                           Formula name, double a, double b, double c) {
  Call context(dy);
  const Operand dgate = context.output("dy", dy);
  const Result y = context.empty_like("y", dy);
  const Result dup =
      up_needs_grad ? context.empty_like("dup", dy) : context.empty("dup", {0}, y.dtype);
  Map(name, a, b, c)
      .run<GatedBackward>(context, {dgate, up_needs_grad ? Operand(dup) : Operand{}, y},
                          {dgate, context.input("gate", gate), context.input("up", up)});
  return {y.tensor(), dup.tensor()};
}

Tensor bias_activate(Tensor x, Tensor bias, MaybeTensor seed, Formula name, double a, double b,
                     double c, double dropout) {
  Call context(x);
  const Result y = context.empty_like("y", x);
  const Channels channels{context.input("bias", bias), {}, y.dims() - 1};
  Map map(name, a, b, c);
  set_dropout(map, context.input("seed", seed), dropout);
  map.run<BiasActivate>(context, {y}, {context.input("x", x)}, &channels);
  return y.tensor();
}

std::vector<Tensor> bias_activate_backward(Tensor dy, Tensor x, Tensor bias, MaybeTensor seed,
                                           Formula name, double a, double b, double c,
                                           double dropout, bool bias_needs_grad) {
  Call context(x);
  const Result dx = context.empty_like("dx", x);
  const Result dbias = bias_needs_grad ? context.empty("dbias", bias.sizes(), dx.dtype) : Result{};
  const Channels channels{context.input("bias", bias), dbias, dx.dims() - 1};
  Map map(name, a, b, c);
  set_dropout(map, context.input("seed", seed), dropout);
  map.run<BiasActivateBackward>(context, {dx}, {context.input("dy", dy), context.input("x", x)},
                                &channels);
  if (!dbias) return {dx.tensor()};
  return {dx.tensor(), dbias.tensor()};
}

}  // namespace

AC_LIBRARY_IMPL(m) {
  AC_OPERATOR(m, activate);
  AC_OPERATOR(m, activate_);
  AC_OPERATOR(m, activate_backward);
  AC_OPERATOR(m, activate_masked);
  AC_OPERATOR(m, activate_masked_);
  AC_OPERATOR(m, mask_backward);
  AC_OPERATOR(m, gated);
  AC_OPERATOR(m, gated_backward);
  AC_OPERATOR(m, gated_backward_);
  AC_OPERATOR(m, bias_activate);
  AC_OPERATOR(m, bias_activate_backward);
}

}  // namespace ac
