// The operators on rows, which activations_cuda/ops/ declares and documents.
#include "bindings/rows.h"

namespace ac {
namespace {

// The result, and with a sink each row's probability of that.
std::tuple<Tensor, MaybeTensor> normalize(const Tensor& x, const MaybeTensor& mask,
                                          const MaybeTensor& sink, ScalarType dtype, int64_t dim,
                                          bool log, double scale, std::optional<int64_t> diagonal,
                                          bool zero_empty) {
  Call context(x);
  if (log && (mask || sink || diagonal || scale != 1 || zero_empty)) {
    throw std::invalid_argument("log=True takes no mask, sink, scale, diagonal or zero_empty");
  }
  const Operand in = context.input("x", x), hidden = context.input("mask", mask);
  Rows rows(in, dim);
  const Result y = context.empty("y", in.sizes, to_dtype(dtype));
  y.require(y.is_floating(), "be floating-point");
  y.require(y.dtype == in.dtype || element_size(y.dtype) > element_size(in.dtype), "hold every x");
  rows.add_like_input(kOut, y);
  if (hidden) {
    hidden.require(hidden.dtype <= DType::kBool, "be boolean or floating-point");
    rows.add_broadcast(kOther, hidden);
  }
  if (diagonal) rows.add_causal_mask(*diagonal);
  rows.call.in_float64 = y.dtype == DType::kFloat64;
  rows.call.log = log, rows.call.scale = scale, rows.call.zero_empty = zero_empty;
  Result absorbed;
  if (sink) {
    const Operand logits = context.input("sink", *sink);
    rows.add_per_row(kPerRow, logits, y.compute_dtype());
    absorbed = context.empty("absorbed", logits.sizes, y.compute_dtype());
    rows.add_per_row(kSaved, absorbed, y.compute_dtype());
  }
  rows.finish();
  rows.run<RowKernel::kSoftmax>(context);
  return {y.tensor(), absorbed.owner};
}

Tensor softmax(Tensor x, MaybeTensor mask, ScalarType dtype, int64_t dim, bool log, double scale,
               std::optional<int64_t> diagonal, bool zero_empty) {
  return std::get<0>(normalize(x, mask, {}, dtype, dim, log, scale, diagonal, zero_empty));
}

std::tuple<Tensor, Tensor> softmax_with_sink(Tensor x, MaybeTensor mask, Tensor sink,
                                             ScalarType dtype, int64_t dim, bool log, double scale,
                                             std::optional<int64_t> diagonal, bool zero_empty) {
  const auto [y, absorbed] = normalize(x, mask, sink, dtype, dim, log, scale, diagonal, zero_empty);
  return {y, *absorbed};
}

// The input's gradient, and if asked each row's sum of dy * y.
std::tuple<Tensor, MaybeTensor> differentiate(const Tensor& dy, const Tensor& y, ScalarType dtype,
                                              int64_t dim, bool log, double scale,
                                              bool with_totals) {
  Call context(y);
  const Operand upstream = context.input("dy", dy), in = context.input("y", y);
  upstream.require_dtype(in.dtype);
  Rows rows(in, dim);
  const Result dx = context.empty("dx", in.sizes, to_dtype(dtype));
  dx.require(dx.is_floating(), "be floating-point");
  rows.add_like_input(kOut, dx);
  rows.add_like_input(kOther, upstream);
  rows.call.in_float64 = in.dtype == DType::kFloat64;
  rows.call.log = log, rows.call.scale = scale;
  Result totals;
  if (with_totals) {
    in.require(rows.call.width > 0, "have at least one class");
    const std::vector<int64_t> shape = rows.per_row_shape(1);
    totals = context.empty("totals", Shape(shape).slice(1), in.compute_dtype());
    rows.add_per_row(kSaved, totals, totals.dtype);
  }
  rows.finish();
  rows.run<RowKernel::kSoftmaxBackward>(context);
  return {dx.tensor(), totals.owner};
}

Tensor softmax_backward(Tensor dy, Tensor y, ScalarType dtype, int64_t dim, bool log,
                        double scale) {
  return std::get<0>(differentiate(dy, y, dtype, dim, log, scale, false));
}

std::tuple<Tensor, Tensor> softmax_backward_with_totals(Tensor dy, Tensor y, ScalarType dtype,
                                                        int64_t dim, double scale) {
  const auto [dx, totals] = differentiate(dy, y, dtype, dim, false, scale, true);
  return {dx, *totals};
}

// A call to one of cross-entropy's kernels.
class Loss : Rows {
 public:
  Loss(Call& context, const Operand& logits, const Tensor& target, const MaybeTensor& weight,
       int64_t ignore_index, double label_smoothing, double scale, double softcap, double z_loss)
      : Rows(logits, 1),
        context_(context),
        logits_(logits),
        weight_(context.input("weight", weight)) {
    logits.require(call.width > 0, "have at least one class");
    const Operand targets = context.input("target", target);
    if (targets.is_floating()) {
      add_like_input(kOther, targets);
    } else {
      add_per_row(kIndex, targets, DType::kInt64);
    }
    call.ignore_index = ignore_index, call.label_smoothing = label_smoothing;
    call.scale = scale, call.softcap = softcap, call.z_loss = z_loss;
  }

  // Each row's results, and the numbers saved for backward.
  std::tuple<Tensor, Tensor> forward(DType dtype, bool detailed, const LossTotal& total = {}) {
    const int planes = detailed ? 4 : 2;
    const Result results = context_.empty("results", per_row_shape(planes), compute_dtype(dtype));
    const Result saved = context_.empty("saved", per_row_shape(3), results.dtype);
    add_saved(saved);
    add_per_row(kPerRow, results, results.dtype, planes);
    call.detailed = detailed, call.total = total;
    finish();
    check_labels(call);
    run<RowKernel::kCrossEntropy>(context_);
    return {results.tensor(), saved.tensor()};
  }

  void backward(const Operand& dlogits, const Operand& dloss, const Operand& saved,
                const Operand& row_scale) {
    add_saved(saved);
    add_like_input(kOut, dlogits);
    dloss.require(dloss.is_floating(), "be floating-point");
    if (dloss.dims() == 0) {
      call.operands[kPerRow] = {dloss.data, 0, dloss.dtype};
      call.scalar_upstream = true;
    } else {
      add_per_row(kPerRow, dloss, dloss.dtype);
    }
    if (row_scale) {
      row_scale.require_dtype(saved.dtype);
      row_scale.require_shape({});
      call.total.row_scale = row_scale.data;
    }
    finish();
    run<RowKernel::kCrossEntropyBackward>(context_);
  }

  // For a loss of type `dtype`.
  DType compute_dtype(DType dtype) const {
    return dtype == DType::kFloat64 ? dtype : logits_.compute_dtype();
  }

 private:
  void add_saved(const Operand& saved) {
    add_per_row(kSaved, saved, saved.compute_dtype(), 3);
    call.in_float64 = saved.dtype == DType::kFloat64;
    if (!weight_) return;
    weight_.require_dtype(saved.dtype);
    weight_.require(weight_.dims() == 1 && weight_.sizes[0] == call.width,
                    "have one value per class");
    call.operands[kWeight] = {weight_.data, weight_.strides[0], weight_.dtype};
  }

  Call& context_;
  const Operand logits_, weight_;
};

// The fields of options.CrossEntropyOptions, as parameters and as arguments.
#define OPTION_PARAMETERS \
  int64_t ignore_index, double smoothing, double scale, double softcap, double z_loss
#define OPTION_ARGUMENTS ignore_index, smoothing, scale, softcap, z_loss

std::tuple<Tensor, Tensor> cross_entropy(Tensor logits, Tensor target, MaybeTensor weight,
                                         ScalarType dtype, bool detailed, OPTION_PARAMETERS) {
  Call context(logits);
  return Loss(context, context.input("logits", logits), target, weight, OPTION_ARGUMENTS)
      .forward(to_dtype(dtype), detailed);
}

std::tuple<Tensor, Tensor, Tensor> cross_entropy_reduced(Tensor logits, Tensor target,
                                                         MaybeTensor weight, ScalarType dtype,
                                                         bool mean, OPTION_PARAMETERS) {
  Call context(logits);
  const Operand in = context.input("logits", logits);
  in.require(in.count() > 0, "not be empty");
  Loss rows(context, in, target, weight, OPTION_ARGUMENTS);
  const Result loss = context.empty("loss", {}, to_dtype(dtype));
  loss.require(loss.is_floating(), "be floating-point");
  const Result row_scale = context.empty("row_scale", {}, rows.compute_dtype(loss.dtype));
  const LossTotal total{loss.data, row_scale.data, loss.dtype, mean};
  return {loss.tensor(), std::get<1>(rows.forward(loss.dtype, false, total)), row_scale.tensor()};
}

Tensor cross_entropy_backward(Tensor dloss, MaybeTensor row_scale, Tensor saved, Tensor logits,
                              Tensor target, MaybeTensor weight, OPTION_PARAMETERS) {
  Call context(logits);
  const Result dlogits = context.empty_like("dlogits", logits);
  Loss(context, context.input("logits", logits), target, weight, OPTION_ARGUMENTS)
      .backward(dlogits, context.input("dloss", dloss), context.input("saved", saved),
                context.input("row_scale", row_scale));
  return dlogits.tensor();
}

void cross_entropy_backward_(Tensor dloss, Tensor saved, Tensor logits, Tensor target,
                             MaybeTensor weight, OPTION_PARAMETERS) {
  Call context(logits);
  const Operand dlogits = context.output("logits", logits);
  Loss(context, dlogits, target, weight, OPTION_ARGUMENTS)
      .backward(dlogits, context.input("dloss", dloss), context.input("saved", saved), {});
}

}  // namespace

AC_LIBRARY_IMPL(m) {
  AC_OPERATOR(m, softmax);
  AC_OPERATOR(m, softmax_with_sink);
  AC_OPERATOR(m, softmax_backward);
  AC_OPERATOR(m, softmax_backward_with_totals);
  AC_OPERATOR(m, cross_entropy);
  AC_OPERATOR(m, cross_entropy_reduced);
  AC_OPERATOR(m, cross_entropy_backward);
  AC_OPERATOR(m, cross_entropy_backward_);
}

}  // namespace ac
