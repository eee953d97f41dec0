// Iterates over a layout in blocks. An operand that is contiguous over a block is used in place;
// any other is staged through a buffer that stays in L1.
#include <vector>

#include "cpu/map.h"
#include "cpu/streaming.h"
#include "cpu/strided.h"
#include "cpu/threads.h"
#include "math/dropout.h"

namespace ac {
namespace {

constexpr int kTile = 1024;
// Shorter runs are staged together, to pay for one call of the loop.
constexpr int kLongRun = 256;

// A position in a layout that moves forward without dividing.
class Cursor {
 public:
  Cursor(const Layout& layout, int64_t index) : layout_(&layout), at_(layout, index) {
    for (int d = 0; d < layout.dims; index /= layout.size[d++]) {
      coordinates_[d] = index % layout.size[d];
    }
  }

  int64_t offset(int slot) const { return at_.of[slot]; }
  int64_t run_left() const { return layout_->size[0] - coordinates_[0]; }

  // By no more than run_left().
  void advance(int64_t steps) {
    move(0, steps);
    for (int d = 0; d + 1 < layout_->dims && coordinates_[d] == layout_->size[d]; ++d) {
      move(d, -layout_->size[d]);
      move(d + 1, 1);
    }
  }

 private:
  void move(int d, int64_t steps) {
    coordinates_[d] += steps;
    for (int slot = 0; slot < kSlots; ++slot) at_.of[slot] += steps * layout_->stride[d][slot];
  }

  const Layout* layout_;
  Offsets at_;
  int64_t coordinates_[kMaxDims];
};

// Dropout's factors for `count` counters that lie `stride` apart. May write a vector beyond them.
template <class S>
void draw_dropout_factors(S* keeps, int64_t count, uint64_t counter, uint64_t stride,
                          const MapCall& call) {
  using Words = reg::Words<float>;
  constexpr int kLanes = reg::kLanes<float>;
  const S scale = call.keep_scale;
  const uint32_t threshold = call.drop_below;
  const uint64_t last = counter + (count - 1) * stride;
  if (sizeof(S) == 4 && last >> 32 == counter >> 32) {
    Words low = uint32_t(counter) + reg::iota<float, uint32_t>() * uint32_t(stride);
    const Words high = Words{} + uint32_t(counter >> 32);
    for (int64_t i = 0; i < count; i += kLanes, low += uint32_t(kLanes * stride)) {
      const auto kept = dropout_bits(low, high) >= threshold;
      reg::store(keeps + i, kept ? reg::broadcast(float(scale)) : reg::Floats{});
    }
    return;
  }
  for (int64_t i = 0; i < count; ++i, counter += stride) {
    keeps[i] = dropout_bits(uint32_t(counter), uint32_t(counter >> 32)) >= threshold ? scale : 0;
  }
}

// Adds `count` summands to as many channels, or with a stride of zero to one.
template <class S>
void accumulate(double* __restrict sums, int64_t stride, const S* __restrict summands,
                int64_t count) {
  if (stride != 0) {
    for (int64_t i = 0; i < count; ++i) sums[i] += summands[i];
    return;
  }
  constexpr int kChains = 16;
  double chains[kChains] = {}, total = 0;
  int64_t i = 0;
  for (; i + kChains <= count; i += kChains) {
    UNROLL for (int k = 0; k < kChains; ++k) chains[k] += summands[i + k];
  }
  for (; i < count; ++i) total += summands[i];
  for (int width = kChains / 2; width > 0; width /= 2) {
    for (int k = 0; k < width; ++k) chains[k] += chains[k + width];
  }
  *sums += total + chains[0];
}

// One thread's share of a call on elements of Word's size.
template <class Word>
class BlockIterator {
  using S = std::conditional_t<sizeof(Word) == 8, double, float>;

 public:
  BlockIterator(const MapKernel& kernel, const MapCall& call, const S* parameters, double* sums,
                bool streams)
      : kernel_(kernel), call_(call), layout_(call.layout), channels_(parameters), sums_(sums) {
    for (int slot = 0; slot < kChannelSlot; ++slot) {
      linear_[slot] = layout_.is_linear(slot);
      buffered_ |= call.data[slot] != nullptr && layout_.stride[0][slot] != 1;
    }
    // An output that overwrites an input finds its lines in the cache.
    for (int slot = kOutputSlot; slot < kInputSlot; ++slot) {
      streams_[slot] = streams && std::count(call.data + kInputSlot, call.data + kChannelSlot,
                                             call.data[slot]) == 0;
    }
  }

  // `begin` is a multiple of kMapStep, as is every block but the call's last.
  void run_range(int64_t begin, int64_t end) {
    Cursor cursor(layout_, begin);
    while (begin < end) {
      const int64_t run = std::min(cursor.run_left(), end - begin);
      int64_t count = std::min<int64_t>(end - begin, kTile);
      if (layout_.size[0] >= kLongRun || layout_.dims == 1) {
        count = run < kMapStep ? std::min<int64_t>(count, kMapStep)
                : buffered_    ? std::min(run, count)
                               : run;
      }
      if (count > kMapStep) count -= count % kMapStep;
      run_block(cursor, begin, count);
      begin += count;
    }
  }

 private:
  // Calls visitor(position in the block, length) on each run, moving the cursor along.
  template <class Visitor>
  static void for_runs(Cursor& cursor, int64_t count, Visitor visitor) {
    for (int64_t done = 0; done < count;) {
      const int64_t length = std::min(cursor.run_left(), count - done);
      visitor(done, length);
      cursor.advance(length);
      done += length;
    }
  }

  Word* address(const Cursor& cursor, int slot) const {
    return static_cast<Word*>(call_.data[slot]) + cursor.offset(slot);
  }

  void stage_parameters(Block& block, const Cursor& cursor, int64_t count) {
    const int64_t stride = layout_.stride[0][kChannelSlot];
    const bool one_run = count >= kMapStep && count <= cursor.run_left();
    block.parameter_step = one_run ? stride : 1;
    for (int k = 0; k < call_.parameters.count; ++k) {
      const S* channels = channels_ + k * call_.channels;
      const S* first = channels + cursor.offset(kChannelSlot);
      if (stride == 1 && layout_.size[0] < kLongRun) {  // Few channels, last: they repeat.
        for (; repeated_parameters_[k] < kTile + kLongRun; ++repeated_parameters_[k]) {
          parameters_[k][repeated_parameters_[k]] =
              channels[repeated_parameters_[k] % call_.channels];
        }
        block.parameters[k] = parameters_[k] + (first - channels);
        continue;
      }
      block.parameters[k] = one_run && stride == 1 ? first : parameters_[k];
      std::fill_n(parameters_[k], kMapStep, *first);
      if (one_run) continue;
      Cursor from = cursor;
      for_runs(from, count, [&](int64_t at, int64_t length) {
        copy_strided<WordOf<S>>(parameters_[k] + at, 1, channels + from.offset(kChannelSlot),
                                stride, length);
      });
    }
  }

  void run_block(Cursor& cursor, int64_t index, int64_t count) {
    const int64_t* strides = layout_.stride[0];
    const bool whole = count >= kMapStep, one_run = count <= cursor.run_left();
    uint8_t* const bits = call_.bits ? call_.bits + index / 8 : nullptr;
    uint8_t tail_bits[kMapStep / 8] = {};
    Block block{{},
                whole ? count : kMapStep,
                whole ? bits : tail_bits,
                call_.seed ? keeps_ : nullptr,
                {},
                {},
                {},
                1,
                {}};
    const bool one_channel = by_channel_ && whole && one_run;
    for (int k = 0; k < call_.sum_count; ++k) {
      block.summands[k] = summands_[k];
      block.sums[k] = sums_ + k * call_.channels + cursor.offset(kChannelSlot);
    }
    stage_parameters(block, cursor, count);
    bool staged[kChannelSlot] = {}, gathers = call_.seed != nullptr;
    for (int slot = 0; slot < kChannelSlot; ++slot) {
      if (call_.data[slot] == nullptr) continue;
      staged[slot] = !whole || !(linear_[slot] || (one_run && strides[slot] == 1));
      block.data[slot] = staged[slot] ? buffers_[slot] : address(cursor, slot);
      if (slot < kInputSlot) {
        block.streams[slot] =
            streams_[slot] && !staged[slot] && uintptr_t(block.data[slot]) % reg::kBytes == 0;
      }
      if (slot < kInputSlot || !staged[slot]) continue;
      // An expanded operand's buffer is often filled already.
      const Word* repeated = one_run && strides[slot] == 0 ? address(cursor, slot) : nullptr;
      staged[slot] = !repeated || repeated != repeated_[slot] || count > repeats_[slot];
      if (staged[slot]) repeated_[slot] = repeated, repeats_[slot] = count;
      if (staged[slot] && !whole) std::fill_n(buffers_[slot], kMapStep, 0);
      gathers |= staged[slot];
    }
    if (!whole && bits && !kernel_.writes_bits) std::copy_n(bits, ceil_div(count, 8), tail_bits);

    if (gathers) {
      Cursor from = cursor;
      for_runs(from, count, [&](int64_t at, int64_t length) {
        for (int slot = kInputSlot; slot < kChannelSlot; ++slot) {
          if (!staged[slot]) continue;
          copy_strided<Word>(buffers_[slot] + at, 1, address(from, slot), strides[slot], length);
        }
        if (call_.seed == nullptr) return;
        const uint64_t counter = uint64_t(*call_.seed) + from.offset(kCounterSlot);
        draw_dropout_factors(keeps_ + at, length, counter, strides[kCounterSlot], call_);
      });
    }
    (one_channel ? kernel_.one_channel_loop : kernel_.loop)(block, call_, kernel_.table);
    for_runs(cursor, count, [&](int64_t at, int64_t length) {
      for (int slot = kOutputSlot; slot < kInputSlot; ++slot) {
        if (!staged[slot]) continue;
        copy_strided<Word>(address(cursor, slot), strides[slot], buffers_[slot] + at, 1, length);
      }
      for (int k = 0; k < call_.sum_count && !one_channel; ++k) {
        accumulate(sums_ + k * call_.channels + cursor.offset(kChannelSlot), strides[kChannelSlot],
                   summands_[k] + at, length);
      }
    });
    if (!whole && kernel_.writes_bits) std::copy_n(tail_bits, ceil_div(count, 8), bits);
  }

  const MapKernel kernel_;
  const MapCall& call_;
  const Layout& layout_;
  const S* const channels_;  // [parameters, channels]
  double* const sums_;
  // Whether a run lies in one channel, and the kernel has a loop for that.
  const bool by_channel_ = kernel_.one_channel_loop && layout_.stride[0][kChannelSlot] == 0;
  bool buffered_ = call_.seed != nullptr || (sums_ != nullptr && !by_channel_);
  bool linear_[kChannelSlot], streams_[kInputSlot];
  const Word* repeated_[kChannelSlot] = {};
  int64_t repeats_[kChannelSlot] = {};
  alignas(64) Word buffers_[kChannelSlot][kTile];
  alignas(64) S keeps_[kTile + kMapStep];
  alignas(64) S summands_[kMaxSums][kTile];
  alignas(64) S parameters_[kMaxParameters][kTile + kLongRun];
  int repeated_parameters_[kMaxParameters] = {};
};

template <class Word, class S>
void run_sized(const MapKernel& kernel, const MapCall& call, const S* parameters,
               Runtime& runtime) {
  const int64_t count = call.layout.count, parts = get_part_count(count, runtime);
  // Each thread sums in float64, a cache line apart from the next.
  const int64_t sum_count = call.sum_count * call.channels, pitch = call.sums ? sum_count + 8 : 0;
  std::vector<double> sums(parts * pitch);
  int operands = 0;  // An expanded one, such as a bias, occupies no cache.
  for (int slot = 0; slot < kChannelSlot; ++slot) {
    operands += call.data[slot] != nullptr && call.layout.stride[call.layout.dims - 1][slot] != 0;
  }
  const bool streams = should_stream(operands * count * sizeof(Word), parts);
  if (count != 0) {
    run_parts(ceil_div(count, kTile), parts, runtime,
              [&](int64_t part, int64_t begin, int64_t end) {
                BlockIterator<Word> iterator(kernel, call, parameters,
                                             call.sums ? &sums[part * pitch] : nullptr, streams);
                iterator.run_range(begin * kTile, std::min(end * kTile, count));
              });
  }
  if (call.sums == nullptr) return;
  for (int64_t part = 1; part < parts; ++part) {
    accumulate(sums.data(), 1, &sums[part * pitch], sum_count);
  }
  std::copy_n(sums.begin(), sum_count, static_cast<S*>(call.sums));
}

template <class T>
void run_narrowing_sums(const MapKernel& kernel, const MapCall& call, const float* parameters,
                        Runtime& runtime) {
  constexpr int kStep = 2 * reg::kLanes<float>;
  const int64_t count = call.sum_count * call.channels;
  std::vector<float> sums(count + kStep);
  MapCall wide = call;
  wide.sums = sums.data();
  run_sized<WordOf<T>>(kernel, wide, parameters, runtime);
  for (int64_t i = 0; i < count; i += kStep) {
    T rounded[kStep];
    reg::narrow(rounded, reg::widen(&sums[i]), reg::widen(&sums[i + kStep / 2]));
    std::copy_n(rounded, minimum<int64_t>(kStep, count - i), static_cast<T*>(call.sums) + i);
  }
}

}  // namespace

void run_blocks(const MapKernel& kernel, const MapCall& call, Runtime& runtime) {
  visit_dtype(call.dtype, [&]<class T>(T) {
    std::vector<Compute<T>> parameters(call.parameters.count * call.channels);
    for (int k = 0; k < call.parameters.count; ++k) {
      for (int64_t c = 0; c < call.channels; ++c) {
        parameters[k * call.channels + c] = parameter<T>(call.parameters, k, c);
      }
    }
    if constexpr (sizeof(T) == 2) {
      if (!call.sums_are_wide)
        return run_narrowing_sums<T>(kernel, call, parameters.data(), runtime);
    }
    run_sized<WordOf<T>>(kernel, call, parameters.data(), runtime);
  });
}

}  // namespace ac
