// The operators of activations_cuda/ops/log_probs/ and distillation/.
#include "bindings/rows.h"

namespace ac {
namespace {

// A call on logits whose classes lie along the last dimension.
class Logits : Rows {
 public:
  Logits(Call& context, const Operand& logits, double scale, double softcap)
      : Rows(logits, logits.dims() - 1), context_(context), logits_(logits) {
    logits.require(call.width > 0, "have at least one class");
    call.in_float64 = logits.dtype == DType::kFloat64;
    call.scale = scale, call.softcap = softcap;
  }

  void add_other(const Operand& other, double scale, double softcap, double beta) {
    other.require(other.is_floating() && other.compute_dtype() == logits_.compute_dtype(),
                  "be floating-point, and float64 only if the other logits are");
    add_like_input(kOther, other);
    call.other_scale = scale, call.other_softcap = softcap, call.beta = beta;
  }

  // One value per row, or `planes` values.
  void add_row_values(RowSlot slot, const Operand& values, int planes = 0) {
    add_per_row(slot, values, logits_.compute_dtype(), planes);
  }

  Tensor allocate_row_values(RowSlot slot, int planes = 0) {
    std::vector<int64_t> shape = per_row_shape(planes);
    if (planes == 0) shape.erase(shape.begin());
    const Result values = context_.empty("results", shape, logits_.compute_dtype());
    add_row_values(slot, values, planes);
    return values.tensor();
  }

  void add_gradient(const Operand& dlogits) { add_like_input(kOut, dlogits); }

  template <class Op>
  void run() {
    finish();
    if (logits_.count() != 0) run_long_rows<Op>(call, context_);
  }

 private:
  Call& context_;
  const Operand logits_;
};

Tensor entropy(Tensor logits, double scale, double softcap) {
  Call context(logits);
  Logits rows(context, context.input("logits", logits), scale, softcap);
  const Tensor saved = rows.allocate_row_values(kSaved, 3);
  rows.run<Entropy>();
  return saved;
}

void write_entropy_gradient(Call& context, const Operand& dlogits, const Tensor& upstream,
                            const Tensor& saved, const Tensor& logits, double scale,
                            double softcap) {
  Logits rows(context, context.input("logits", logits), scale, softcap);
  rows.add_row_values(kPerRow, context.input("upstream", upstream), 2);
  rows.add_row_values(kSaved, context.input("saved", saved), 3);
  rows.add_gradient(dlogits);
  rows.run<EntropyBackward>();
}

Tensor entropy_backward(Tensor upstream, Tensor saved, Tensor logits, double scale,
                        double softcap) {
  Call context(logits);
  const Result dlogits = context.empty_like("dlogits", logits);
  write_entropy_gradient(context, dlogits, upstream, saved, logits, scale, softcap);
  return dlogits.tensor();
}

void entropy_backward_(Tensor upstream, Tensor saved, Tensor logits, double scale, double softcap) {
  Call context(logits);
  write_entropy_gradient(context, context.output("logits", logits), upstream, saved, logits, scale,
                         softcap);
}

// The fields of options.DivergenceOptions, as parameters and as arguments.
#define OPTION_PARAMETERS \
  double beta, double scale, double softcap, double teacher_scale, double teacher_softcap
#define OPTION_ARGUMENTS beta, scale, softcap, teacher_scale, teacher_softcap

Logits both_sides(Call& context, const Tensor& student, const Tensor& teacher, OPTION_PARAMETERS) {
  Logits rows(context, context.input("student", student), scale, softcap);
  rows.add_other(context.input("teacher", teacher), teacher_scale, teacher_softcap, beta);
  return rows;
}

std::tuple<Tensor, Tensor> kl_divergence(Tensor student, Tensor teacher, OPTION_PARAMETERS) {
  Call context(student);
  if (beta == 0) {  // The kernel takes first the side that the expectation is over.
    std::swap(student, teacher), std::swap(scale, teacher_scale);
    std::swap(softcap, teacher_softcap);
  }
  Logits rows = both_sides(context, student, teacher, OPTION_ARGUMENTS);
  const Tensor losses = rows.allocate_row_values(kPerRow),
               saved = rows.allocate_row_values(kSaved, 5);
  rows.run<KlDivergence>();
  return {losses, saved};
}

Tensor mixture_divergence(Tensor saved, Tensor student, Tensor teacher, OPTION_PARAMETERS) {
  Call context(student);
  Logits rows = both_sides(context, student, teacher, OPTION_ARGUMENTS);
  rows.add_row_values(kSaved, context.input("saved", saved), 5);
  const Tensor results = rows.allocate_row_values(kPerRow, 2);
  rows.run<MixtureDivergence>();
  return results;
}

void write_divergence_gradient(Call& context, const Operand& dstudent, const Tensor& dloss,
                               const Tensor& saved, const Tensor& student, const Tensor& teacher,
                               OPTION_PARAMETERS) {
  Logits rows = both_sides(context, student, teacher, OPTION_ARGUMENTS);
  rows.add_row_values(kPerRow, context.input("dloss", dloss));
  rows.add_row_values(kSaved, context.input("saved", saved), 5);
  rows.add_gradient(dstudent);
  rows.run<DivergenceBackward>();
}

Tensor divergence_backward(Tensor dloss, Tensor saved, Tensor student, Tensor teacher,
                           OPTION_PARAMETERS) {
  Call context(student);
  const Result dstudent = context.empty_like("dstudent", student);
  write_divergence_gradient(context, dstudent, dloss, saved, student, teacher, OPTION_ARGUMENTS);
  return dstudent.tensor();
}

void divergence_backward_(Tensor dloss, Tensor saved, Tensor student, Tensor teacher,
                          OPTION_PARAMETERS) {
  Call context(student);
  write_divergence_gradient(context, context.output("student", student), dloss, saved, student,
                            teacher, OPTION_ARGUMENTS);
}

}  // namespace

AC_LIBRARY_IMPL(m) {
  AC_OPERATOR(m, entropy);
  AC_OPERATOR(m, entropy_backward);
  AC_OPERATOR(m, entropy_backward_);
  AC_OPERATOR(m, kl_divergence);
  AC_OPERATOR(m, mixture_divergence);
  AC_OPERATOR(m, divergence_backward);
  AC_OPERATOR(m, divergence_backward_);
}

}  // namespace ac
