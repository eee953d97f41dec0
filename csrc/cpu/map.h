// The elementwise loop. It sees only contiguous blocks of whole vectors, so it is compiled once for
// each operation, formula and dtype; map_layout.cpp turns any layout into such blocks.
#pragma once

#include "cpu/table.h"
#include "math/maps.h"

namespace ac {

// Enough registers to hide a formula's latency, and for a byte of mask bits.
template <class S>
using MapLanes = Vec<S, 4>;
constexpr int kMapStep = MapLanes<float>::kLanes;

struct Block {
  void* data[kChannelSlot];
  int64_t count;  // A multiple of kMapStep.
  uint8_t* bits;
  const void* keeps;                       // Dropout's factors in the compute type, or null.
  void* summands[kMaxSums];                // In the compute type, or null.
  double* sums[kMaxSums];                  // The channel's, for a loop on one channel. Or null.
  const void* parameters[kMaxParameters];  // In the compute type, one for each element.
  int64_t parameter_step;                  // One, or zero if the first kMapStep serve them all.
  bool streams[kInputSlot];                // Whether each output bypasses the cache.
};

using BlockLoop = void (*)(const Block&, const MapCall&, const Table*);

struct MapKernel {
  BlockLoop loop;
  BlockLoop one_channel_loop;  // For a block within one channel, or null.
  const Table* table;          // Or null.
  bool writes_bits;
};

void run_blocks(const MapKernel& kernel, const MapCall& call, Runtime& runtime);

// What a copy of the loop may assume.
enum class Specialization {
  kNothing,
  kOneChannel,  // Arithmetic on the parameters moves out of the loop, and sums stay in registers.
  kNoClamp,     // Even untaken, the branches for a gate's limit cost a tenth.
};

// The gates that are common enough to compile twice.
template <class Op, class F, class T>
constexpr bool kCommonGate =
    (std::is_same_v<Op, Gated> || std::is_same_v<Op, GatedBackward>) && sizeof(T) <= 4 &&
    (std::is_same_v<F, Swish> || std::is_same_v<F, Gelu> || std::is_same_v<F, GeluTanh> ||
     std::is_same_v<F, Relu> || std::is_same_v<F, Sigmoid>);

template <class Op, class F, class T, Specialization kSpecialization = Specialization::kNothing>
void block_loop(const Block& shared, const MapCall& call, const Table* table) {
  using S = Compute<T>;
  // Four would leave too few registers for a lookup, for three results or for GELU's polynomials.
  constexpr bool kIsRegisterBound = std::is_same_v<F, TableLookup> || Op::kOutputs > 1 ||
                                    (std::is_same_v<F, Gelu> && reg::kBytes < 64);
  using V = std::conditional_t<kIsRegisterBound, Vec<S, 2>, MapLanes<S>>;
  const Block block = shared;
  MapSettings<V> settings(call);
  if constexpr (kSpecialization == Specialization::kNoClamp) settings.clamps = false;
  constexpr bool kOneChannel = kSpecialization == Specialization::kOneChannel;
  Element<V> e;
  if constexpr (kOneChannel) {
    UNROLL for (int k = 0; k < Op::kParameters; ++k) {
      e.parameter[k] = V(*static_cast<const S*>(block.parameters[k]));
    }
  }

  // Lines fetched far ahead would push a table's entries out of L1 (benchmarks/run.py, gated).
  constexpr int kAhead = std::is_same_v<F, TableLookup> ? 1024 : reg::kPrefetchBytes;
  const auto step = [&](int64_t i) LAMBDA_INLINE {
    const auto prefetch = [&](int slot) LAMBDA_INLINE {
      reg::prefetch<V::kLanes * sizeof(T)>(uintptr_t(block.data[slot]) + i * sizeof(T) + kAhead);
    };
    UNROLL for (int k = 0; k < Op::kInputs; ++k) {
      prefetch(kInputSlot + k);
      e.in[k] = V::load(static_cast<const T*>(block.data[kInputSlot + k]) + i);
    }
    UNROLL for (int k = 0; k < (kOneChannel ? 0 : Op::kParameters); ++k) {
      e.parameter[k] =
          V::load(static_cast<const S*>(block.parameters[k]) + i * block.parameter_step);
    }
    if constexpr (Op::kReadsBit) e.bit = Mask<V>::load(block.bits + uint64_t(i) / 8);
    if constexpr (Op::kDrops) {
      e.keep = block.keeps ? V::load(static_cast<const S*>(block.keeps) + i) : V(1);
    }
    if constexpr (std::is_same_v<F, TableLookup>) {
      const auto* at = static_cast<const uint16_t*>(block.data[kInputSlot + Op::kArgument]) + i;
      look_up<std::is_same_v<Op, GatedBackward>>(settings.k, *table, at);
    }
    Op::template apply<F>(e, settings);
    UNROLL for (int k = 0; k < Op::kOutputs; ++k) {
      if ((k != 0 || Op::kSums > 0) && block.data[k] == nullptr) continue;
      if (!block.streams[k]) prefetch(k);
      e.out[k].store(static_cast<T*>(block.data[k]) + i, block.streams[k]);
    }
    if constexpr (Op::kWritesBit) e.bit.store(block.bits + uint64_t(i) / 8);
    UNROLL for (int k = 0; k < (kOneChannel ? 0 : Op::kSums); ++k) {
      if (block.summands[k]) e.summand[k].store(static_cast<S*>(block.summands[k]) + i);
    }
  };

  if constexpr (!kOneChannel || Op::kSums == 0) {
    for (int64_t i = 0; i < block.count; i += V::kLanes) step(i);
  } else {
    // Sums in the compute type are emptied into doubles before they grow long enough to lose
    // digits.
    constexpr int kShortSum = 16 * V::kLanes;
    reg::Of<S, double> totals[Op::kSums] = {};
    for (int64_t i = 0; i < block.count;) {
      reg::Of<S> sums[Op::kSums] = {};
      for (const int64_t end = std::min(i + kShortSum, block.count); i < end; i += V::kLanes) {
        step(i);
        UNROLL for (int k = 0; k < Op::kSums; ++k) sums[k] +=
            e.summand[k].fold_registers(kAdd).r[0];
      }
      UNROLL for (int k = 0; k < Op::kSums; ++k) {
        totals[k] += __builtin_convertvector(sums[k], reg::Of<S, double>);
      }
    }
    for (int k = 0; k < Op::kSums && block.sums[k] != nullptr; ++k) {
      for (int lane = 0; lane < V::kStep; ++lane) *block.sums[k] += totals[k][lane];
    }
  }
}

template <class Op>
void run_map(const MapCall& call, Runtime& runtime) {
  MapKernel kernel{nullptr, nullptr, nullptr, Op::kWritesBit};
  visit_formula<Op>(find_formula<Op>(call.formula), [&]<class F>(F) {
    visit_dtype(call.dtype, [&]<class T>(T) {
      kernel.loop = block_loop<Op, F, T>;
      if constexpr (requires { Op::kHoistsParameters; }) {
        kernel.one_channel_loop = block_loop<Op, F, T, Specialization::kOneChannel>;
      }
      if constexpr (kCommonGate<Op, F, T>) {
        if (call.limit == kInfinity) kernel.loop = block_loop<Op, F, T, Specialization::kNoClamp>;
      }
      if constexpr (kTabulates<Op, F, T>) {
        // A clamped gate is no longer a 16-bit number.
        if (call.layout.count < kMinLookups || call.limit != kInfinity) return;
        kernel.loop = block_loop<Op, TableLookup, T, Specialization::kNoClamp>;
        kernel.table = &get_table<F, T>(call);
      }
    });
  });
  run_blocks(kernel, call, runtime);
}

}  // namespace ac
