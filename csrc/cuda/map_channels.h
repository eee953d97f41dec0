// The elementwise kernel for operations with channels. A thread stays on one pack
// of columns and walks down the rows, so it loads its channels' values once and sums in registers.
// Blocks that share a channel leave partial sums, which a second kernel adds in a fixed order.
#pragma once

#include <algorithm>

#include "cuda/map_pack.h"

namespace ac {

// Where a call's [Op::kSums, channels] sums go.
template <class T>
struct ChannelSums {
  void* data;
  bool is_wide;

  INLINE void set(int64_t index, Compute<T> sum) const {
    if (is_wide) {
      static_cast<Compute<T>*>(data)[index] = sum;
    } else {
      Pack<T, 1> pack;
      pack.set(&sum);
      pack.store(static_cast<T*>(data) + index, 1, 0, 1);
    }
  }
};

// Columns are dimension 0 of the layout. Channels are either the columns or the last dimension, the
// planes. Rows are everything between.
template <class T>
struct ChannelArguments : MapArguments<T> {
  using MapArguments<T>::MapArguments;

  Layout layout;
  bool by_column;
  bool nested;         // Whether the rows span more than dimension 1.
  int threads_across;  // A power of two.
  int64_t rows;        // In each plane.
  uint32_t column_blocks, row_blocks;
  int64_t jump[kSlots];  // From one of a thread's rows to its next, unless they are nested.
  const int64_t* seed;
  uint32_t drop_below;
  Compute<T> keep_scale;
  Parameters parameters;
  ChannelSums<T> sums;
  double* partials;  // [parts, Op::kSums, channels], or null if there is one part.
  int64_t channels;
};

// Applies dropout to a pack whose counters lie `stride` apart.
template <class Op, class T>
INLINE void drop(MapPack<Op, T>& pack, uint64_t counter, int64_t stride,
                 const ChannelArguments<T>& call) {
  constexpr int N = kPack<T>;
  const auto apply = [&](int j, uint32_t bits) LAMBDA_INLINE {
    auto& result = pack.results[0][j];
    result = (bits >= call.drop_below) & (call.keep_scale != 0) ? result * call.keep_scale : 0;
    if constexpr (Op::kSums > 0) pack.summands[j] = result;
  };
  const uint32_t low = counter;
  if (RARELY(stride != 1 || (low & 0xFFFF) > 0x10000 - N)) {
    UNROLL for (int j = 0; j < N; ++j, counter += stride) {
      apply(j, dropout_bits<uint32_t>(counter, counter >> 32));
    }
  } else {  // The counters differ only in their low 16 bits.
    UNROLL for (int j = 0; j < N; ++j) {
      apply(j, mix_dropout_bits<uint32_t>((low + j) ^ (low >> 16), counter >> 32));
    }
  }
}

// As many blocks to an SM as leave registers for a pack's parameters and sums.
template <class Op, class T>
constexpr int kResidentBlocks = [] {
  const int value_count = (Op::kParameters + Op::kSums) * kPack<T>;
  return value_count > 40 ? 1 : value_count > 16 || Op::kSums > 0 || sizeof(T) == 8 ? 2 : 3;
}();

template <class Op, class T>
KERNEL(tuning::kMapThreads, (kResidentBlocks<Op, T>))
void channel_kernel(PARAMETER ChannelArguments<T> call) {
  using S = Compute<T>;
  constexpr int N = kPack<T>, kThreads = tuning::kMapThreads;
  constexpr int kStreams = Op::kInputs - (Op::kParameters == 0);
  constexpr int kSums = Op::kSums > 0 ? Op::kSums : 1;
  const Layout& layout = call.layout;
  const int64_t* strides = layout.stride[0];
  const int across = call.threads_across, down = kThreads / across;
  const uint32_t column_block = block_index() % call.column_blocks;
  const uint32_t row_block = block_index() / call.column_blocks % call.row_blocks;
  const uint32_t plane = block_index() / call.column_blocks / call.row_blocks;
  const int64_t column = (int64_t(column_block) * across + thread_index() % across) * N;
  const int count = minimum<int64_t>(layout.size[0] - column, N);
  const int64_t step = int64_t(call.row_blocks) * down;
  const uint64_t seed = Op::kDrops && call.seed != nullptr ? *call.seed : 0;
  int64_t row = int64_t(row_block) * down + thread_index() / across;

  // Each operand's offset. Inputs are loaded a row ahead of the arithmetic, which hides their
  // latency with no need to unroll a loop that holds every formula.
  int64_t at[kSlots];
  const auto seek = [&](int slot, int64_t to_row) LAMBDA_INLINE {
    at[slot] = get_offset(layout, (plane * call.rows + to_row) * layout.size[0] + column, slot);
  };
  UNROLL for (int slot = 0; slot < kSlots; ++slot) {
    at[slot] = column * strides[slot] + row * layout.stride[1][slot] +
               plane * layout.stride[layout.dims - 1][slot];
  }
  const auto each_input = [&](const auto& body) LAMBDA_INLINE {
    UNROLL for (int k = 0; k < kStreams; ++k) body(kInputSlot + k);
  };
  Pack<T, N> next_packs[kStreams];
  const auto load_next_pack = [&](int slot) LAMBDA_INLINE {
    next_packs[slot - kInputSlot].load(call.data[slot] + at[slot], strides[slot], 0, count);
  };
  // Channels do not vary along the rows.
  const auto channel_offset = [&](int slot) LAMBDA_INLINE {
    return column * strides[slot] + plane * layout.stride[layout.dims - 1][slot];
  };
  Pack<T, N> values;
  constexpr int kValues = kInputSlot + kStreams;
  S parameters[kMaxParameters][N];
  if constexpr (Op::kParameters == 0) {
    values.load(call.data[kValues] + channel_offset(kValues), strides[kValues], 0, count);
  }
  UNROLL for (int k = 0; k < Op::kParameters; ++k) {
    UNROLL for (int j = 0; j < N; ++j) {
      const int64_t channel = channel_offset(kChannelSlot) + j * strides[kChannelSlot];
      parameters[k][j] = j < count ? parameter<T>(call.parameters, k, channel) : 0;
    }
  }

  // Float sums are emptied into doubles before they grow long enough to lose digits. Those wait
  // in shared memory, since registers are short.
  constexpr int kShortSum = 32;
  SHARED double totals[kSums * N][kThreads];
  const int thread = thread_index();
  if constexpr (Op::kSums > 0) {
    UNROLL for (int j = 0; j < kSums * N; ++j) totals[j][thread] = 0;
  }
  bool more = count > 0 && row < call.rows;
  if (more) {
    if (RARELY(call.nested)) each_input([&](int slot) LAMBDA_INLINE { seek(slot, row); });
    each_input(load_next_pack);
  }
  while (more) {
    S sums[kSums * N] = {};
    NO_UNROLL for (int i = 0; more && (Op::kSums == 0 || i < kShortSum); ++i) {
      MapPack<Op, T> pack;
      UNROLL for (int k = 0; k < kStreams; ++k) pack.in[k] = next_packs[k];
      if constexpr (Op::kParameters == 0) pack.in[kStreams] = values;
      each_input([&](int slot) LAMBDA_INLINE { at[slot] += call.jump[slot]; });
      if (RARELY(call.nested)) {
        each_input([&](int slot) LAMBDA_INLINE { seek(slot, row + step); });
        seek(kOutputSlot, row);
        if constexpr (Op::kDrops) seek(kCounterSlot, row);
      }
      row += step, more = row < call.rows;
      if (more) each_input(load_next_pack);

      pack.template apply<AnyFormula>(call, parameters);
      if constexpr (Op::kDrops) {
        if (call.seed != nullptr) drop(pack, seed + at[kCounterSlot], strides[kCounterSlot], call);
      }
      pack.out(0).store(call.data[kOutputSlot] + at[kOutputSlot], strides[kOutputSlot], 0, count);
      at[kOutputSlot] += call.jump[kOutputSlot], at[kCounterSlot] += call.jump[kCounterSlot];
      if constexpr (Op::kSums > 0) {
        UNROLL for (int j = 0; j < kSums * N; ++j) sums[j] += pack.summands[j];
      }
    }
    if constexpr (Op::kSums > 0) {
      UNROLL for (int j = 0; j < kSums * N; ++j) totals[j][thread] += sums[j];
    }
  }

  if constexpr (Op::kSums > 0) {
    if (call.sums.data == nullptr) return;
    const int remaining_threads = call.by_column ? across : 1;
    NO_UNROLL for (int j = 0; j < kSums * N; ++j) {
      if (j % N >= count) totals[j][thread] = 0;
    }
    NO_UNROLL for (int half = kThreads / 2; half >= remaining_threads; half /= 2) {
      barrier();
      if (thread >= half) continue;
      NO_UNROLL for (int j = 0; j < kSums * N; ++j) totals[j][thread] += totals[j][thread + half];
    }
    if (thread >= remaining_threads) return;
    const int64_t part =
        call.by_column ? row_block : int64_t(row_block) * call.column_blocks + column_block;
    NO_UNROLL for (int k = 0; k < kSums; ++k) {
      if (!call.by_column) {
        NO_UNROLL for (int j = 1; j < N; ++j) totals[k * N][0] += totals[k * N + j][0];
      }
      NO_UNROLL for (int j = 0; j < (call.by_column ? count : 1); ++j) {
        const int64_t to =
            (part * kSums + k) * call.channels + (call.by_column ? column + j : plane);
        if (call.partials == nullptr) {
          call.sums.set(to, totals[k * N + j][thread]);
        } else {
          call.partials[to] = totals[k * N + j][thread];
        }
      }
    }
  }
}

template <class T>
struct Partials {
  const double* from;
  ChannelSums<T> to;
  int64_t parts, channels;
};

// A warp a channel.
template <class T>
KERNEL(tuning::kMapThreads, 1)
void add_partials(PARAMETER Partials<T> call) {
  const int64_t channel = (int64_t(block_index()) * block_size() + thread_index()) / kWarp;
  if (channel >= call.channels) return;
  double sum = 0;
  for (int64_t part = thread_index() % kWarp; part < call.parts; part += kWarp) {
    sum += call.from[part * call.channels + channel];
  }
  UNROLL for (int distance = 1; distance < kWarp; distance *= 2) sum += shuffle_xor(sum, distance);
  if (thread_index() % kWarp == 0) call.to.set(channel, sum);
}

// Puts the channels where Channelled expects them, and returns the number of planes.
inline int64_t arrange_planes(Layout& layout, int64_t channels, int columns_per_block) {
  if (channels == 1 && layout.dims == 1) {
    // One long row would leave a partial sum for every few thousand elements.
    int64_t rows = 1;
    while (layout.size[0] % 2 == 0 && layout.size[0] > 2 * columns_per_block)
      layout.size[0] /= 2, rows *= 2;
    layout.size[layout.dims++] = rows;
    for (int slot = 0; slot < kSlots; ++slot)
      layout.stride[1][slot] = layout.stride[0][slot] * layout.size[0];
  }
  for (int d = 1; d < layout.dims; ++d) {
    if (layout.stride[d][kChannelSlot] == 0) continue;
    for (; d + 1 < layout.dims; ++d) layout.move(d + 1, d);
    return channels;
  }
  return 1;
}

template <class Op, class T>
void launch_channels(const MapCall& call, int formula, Runtime& runtime) {
  constexpr int kThreads = tuning::kMapThreads;
  ChannelArguments<T> plan(call, formula);
  Layout& layout = plan.layout = call.layout;
  const int64_t sums = call.channels * Op::kSums;
  int64_t parts = 0;
  plan.sums = {call.sums, call.sums_are_wide}, plan.partials = nullptr;
  if (layout.count != 0) {
    const int64_t planes = arrange_planes(layout, call.channels, kThreads * kPack<T>);
    const int64_t packs = ceil_div(layout.size[0], kPack<T>);
    plan.by_column = layout.stride[0][kChannelSlot] != 0;
    plan.rows = layout.count / layout.size[0] / planes;
    if (layout.dims == 1) std::fill_n(layout.stride[1], kSlots, 0);
    plan.nested = plan.rows > 1 && plan.rows != layout.size[1];
    // A warp's width of columns, and more only when there are too few rows to fill a block.
    int& across = plan.threads_across = 1;
    while (across < packs && across < kThreads && (across < kWarp || across * plan.rows < kThreads))
      across *= 2;
    const int64_t columns = ceil_div(packs, across);
    // A last wave of only a few blocks would leave most SMs idle. Where rounding down would cost
    // more than that, twice the waves make the last one matter less.
    const int64_t target = multiprocessors() * tuning::kChannelBlocks,
                  blocks_per_row_block = columns * planes;
    const int64_t preferred_row_blocks = target >= 4 * blocks_per_row_block
                                             ? target / blocks_per_row_block
                                             : ceil_div(2 * target, blocks_per_row_block);
    plan.column_blocks = columns;
    int64_t row_blocks = std::min(preferred_row_blocks, ceil_div(plan.rows, kThreads / across));
    if (call.sums != nullptr && sums != 0) {
      const int64_t parts_across = plan.by_column ? 1 : columns;
      const int64_t allowed = layout.count * sizeof(T) / tuning::kInputPerPartialSums;
      const int64_t max_row_blocks = allowed / (parts_across * sums * sizeof(double));
      row_blocks = std::clamp<int64_t>(max_row_blocks, 1, row_blocks);
      parts = row_blocks * parts_across;
    }
    if (parts > 1) {
      plan.partials = static_cast<double*>(runtime.scratch(parts * sums * sizeof(double)));
    }
    plan.row_blocks = row_blocks;
    for (int slot = 0; slot < kSlots; ++slot) {
      plan.jump[slot] = layout.stride[1][slot] * row_blocks * (kThreads / across);
    }
    plan.seed = call.seed, plan.drop_below = call.drop_below, plan.keep_scale = call.keep_scale;
    plan.parameters = call.parameters;
    plan.channels = call.channels;
    launch(channel_kernel<Op, T>, columns * plan.row_blocks * planes, kThreads, runtime.stream(),
           plan);
  }
  if constexpr (Op::kSums > 0) {
    if (call.sums == nullptr || sums == 0 || parts == 1) return;
    launch(add_partials<T>, ceil_div(sums, kThreads / kWarp), kThreads, runtime.stream(),
           Partials<T>{plan.partials, plan.sums, parts, sums});
  }
}

}  // namespace ac
