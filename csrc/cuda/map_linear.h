// The elementwise kernel for operations without channels. Threads take packs in the order of the
// output's memory, which is also the order of a mask's bits.
#pragma once

#include "cuda/map_pack.h"

namespace ac {

// Operands that are contiguous and aligned, so that an index is an offset.
template <class T>
struct Flat : MapArguments<T> {
  using MapArguments<T>::MapArguments;

  struct PackIndex {
    int64_t index;
    int count;

    INLINE PackIndex(const Flat&, int64_t index, int count) : index(index), count(count) {}

    INLINE void load(const Flat& call, Pack<T, kPack<T>>& pack, int slot) const {
      const T* from = call.data[slot] + index;
      if (!RARELY(count < kPack<T>)) return pack.load(from);
      pack.gather(0, count, [&](int j) LAMBDA_INLINE { return from + j; });
    }

    INLINE void store(const Flat& call, const Pack<T, kPack<T>>& pack, int slot) const {
      T* to = call.data[slot] + index;
      if (!RARELY(count < kPack<T>)) return pack.store(to);
      pack.scatter(0, count, [&](int j) LAMBDA_INLINE { return to + j; });
    }
  };
};

// Any layout. A pack that lies within one run costs one division for each outer dimension.
template <class T>
struct Strided : MapArguments<T> {
  Layout layout;

  Strided(const MapCall& call, int formula) : MapArguments<T>(call, formula), layout(call.layout) {}

  struct PackIndex {
    int64_t index;
    int count;
    Offsets at;
    bool straddles;

    INLINE PackIndex(const Strided& call, int64_t index, int count)
        : index(index),
          count(count),
          at(call.layout, index),
          straddles(at.inner + count > call.layout.size[0]) {}

    INLINE void load(const Strided& call, Pack<T, kPack<T>>& pack, int slot) const {
      const T* data = call.data[slot];
      if (!RARELY(straddles))
        return pack.load(data + at.of[slot], call.layout.stride[0][slot], 0, count);
      pack.gather(0, count, [&](int j) LAMBDA_INLINE {
        return data + get_offset(call.layout, index + j, slot);
      });
    }

    INLINE void store(const Strided& call, const Pack<T, kPack<T>>& pack, int slot) const {
      T* data = call.data[slot];
      if (!RARELY(straddles))
        return pack.store(data + at.of[slot], call.layout.stride[0][slot], 0, count);
      pack.scatter(0, count, [&](int j) LAMBDA_INLINE {
        return data + get_offset(call.layout, index + j, slot);
      });
    }
  };
};

// Packs that a thread handles at once.
template <class Op>
constexpr int kLinearPacks = ceil_div(tuning::kMapLoads, Op::kInputs);

template <class Op, class F, class T, template <class> class Call>
KERNEL(tuning::kMapThreads, 1)
void linear_kernel(PARAMETER Call<T> call) {
  constexpr int N = kPack<T>, kPacks = kLinearPacks<Op>;
  const auto get_pack_index = [&](int p) LAMBDA_INLINE {
    const int64_t index =
        ((int64_t(block_index()) * kPacks + p) * tuning::kMapThreads + thread_index()) * N;
    const int64_t left = call.count - index;
    return typename Call<T>::PackIndex(call, index, RARELY(left < N) ? (left < 0 ? 0 : left) : N);
  };
  static_assert(kPacks <= 2);
  const typename Call<T>::PackIndex pack_indices[] = {get_pack_index(0),
                                                      get_pack_index(kPacks - 1)};

  MapPack<Op, T> packs[kPacks];
  UNROLL for (int p = 0; p < kPacks; ++p) {
    const auto& pack_index = pack_indices[p];
    UNROLL for (int k = 0; k < Op::kInputs; ++k)
        pack_index.load(call, packs[p].in[k], kInputSlot + k);
    if constexpr (Op::kReadsBit) {
      packs[p].bits =
          pack_index.count > 0 ? call.bits[pack_index.index >> 3] >> (pack_index.index & 7) : 0;
    }
  }
  UNROLL for (int p = 0; p < kPacks; ++p) {
    const auto& pack_index = pack_indices[p];
    packs[p].template apply<F>(call);
    UNROLL for (int k = 0; k < Op::kOutputs; ++k) {
      if (k == 0 || call.data[k] != nullptr) pack_index.store(call, packs[p].out(k), k);
    }
    if constexpr (Op::kWritesBit) {
      uint32_t bits = packs[p].bits;  // Neighbouring threads make up a byte.
      UNROLL for (int n = N; n < 8; n *= 2) bits |= shuffle_xor(bits, n / N) << n;
      if (pack_index.count > 0 && (pack_index.index & 7) == 0)
        call.bits[pack_index.index >> 3] = bits;
    }
  }
}

// A flat kernel for each formula takes long to compile, and only the plain activations move so few
// bytes an element that its shorter addressing counts. float64 is bound by its arithmetic.
template <class Op, class T>
constexpr bool kHasFlatKernels =
    sizeof(T) < 8 && (Op::kInputs == 1 || std::is_same_v<Op, ActivateBackward>);

template <class Op, class T>
void launch_linear(const MapCall& call, int formula, Runtime& runtime) {
  constexpr int kThreads = tuning::kMapThreads;
  if (call.layout.count == 0) return;
  const int64_t blocks = ceil_div(call.layout.count, kThreads * kLinearPacks<Op> * kPack<T>);
  bool flat = call.layout.dims == 1;
  for (int slot = 0; slot < kChannelSlot; ++slot) {
    flat &= !call.data[slot] ||
            (call.layout.stride[0][slot] == 1 && uintptr_t(call.data[slot]) % 16 == 0);
  }
  if constexpr (kHasFlatKernels<Op, T>) {
    if (flat) {
      return visit_formula<Op>(formula, [&](auto f) {
        launch(linear_kernel<Op, decltype(f), T, Flat>, blocks, kThreads, runtime.stream(),
               Flat<T>(call, formula));
      });
    }
  }
  launch(linear_kernel<Op, AnyFormula, T, Strided>, blocks, kThreads, runtime.stream(),
         Strided<T>(call, formula));
}

}  // namespace ac
