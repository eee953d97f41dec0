// A 16-bit type has so few values that looking one up beats computing a costly formula, unless the
// registers are AVX-512's. A table holds the formula's own float32 results, so using one changes no
// bit of any output.
#pragma once

#include <algorithm>
#include <array>
#include <list>
#include <numeric>

#include "cpu/threads.h"
#include "math/maps.h"

namespace ac {

// A smaller call would spend more on cache misses than it saves (benchmarks/run.py, by size).
constexpr int64_t kMinLookups = 16384;
constexpr size_t kMaxCachedTables = 8;  // By each thread, for each formula and dtype.

struct Table {
  static constexpr int kSize = 1 << 16;
  std::array<double, 3> constants;
  struct {
    float value, slope;
  } entries[kSize];
};

// In place of a formula: the loop has put the value and the slope in the constants.
struct TableLookup {
  template <class V>
  static INLINE V value(V, const Constants<V>& k) {
    return k.a;
  }
  template <class V>
  static INLINE V slope(V, const Constants<V>& k) {
    return k.b;
  }
};

template <class Op, class F, class T>
constexpr bool kTabulates = reg::kBytes < 64 && sizeof(T) == 2 && std::is_base_of_v<Tabulated, F> &&
                            !Op::kHasChannels && !requires { Op::kNeedsFormula; };

// Scalar loads are quicker than a gather instruction, and more so two indices at a time.
INLINE const auto& get_entry(const Table& table, const uint16_t* at, int lane) {
  return table.entries[reg::load<uint32_t>(at + lane / 2 * 2) >> lane % 2 * 16 & 0xFFFF];
}

// A register of values and one of slopes. With kBoth, one load fetches an entry's two numbers.
// Otherwise they are loaded apart, so that the compiler drops those that go unused.
template <bool kBoth, int... kLane, int... kPair>
INLINE void look_up(reg::Floats& values, reg::Floats& slopes, const Table& table,
                    const uint16_t* at, std::integer_sequence<int, kLane...>,
                    std::integer_sequence<int, kPair...>) {
  if constexpr (kBoth) {
    // In the order that keeps the shuffles within 16 bytes.
    const auto entries = [&](int first) LAMBDA_INLINE {
      return reg::Floats(reg::Doubles{
          reg::load<double>(&get_entry(table, at, first + kPair / 2 * 4 + kPair % 2))...});
    };
    const reg::Floats a = entries(0), b = entries(2);
    constexpr int n = sizeof...(kLane);
    values = __builtin_shufflevector(a, b, (kLane / 4 * 4 + kLane % 2 * 2 + kLane / 2 % 2 * n)...);
    slopes =
        __builtin_shufflevector(a, b, (kLane / 4 * 4 + kLane % 2 * 2 + kLane / 2 % 2 * n + 1)...);
  } else {
    values = reg::Floats{get_entry(table, at, kLane).value...};
    slopes = reg::Floats{get_entry(table, at, kLane).slope...};
  }
}

// The constants that LookedUp expects, for the 16-bit numbers from `at` on.
template <bool kBoth, class V>
INLINE void look_up(Constants<V>& constants, const Table& table, const uint16_t* at) {
  UNROLL for (int i = 0; i < V::kLanes / V::kStep; ++i) {
    look_up<kBoth>(constants.a.r[i], constants.b.r[i], table, at + i * V::kStep,
                   reg::Count<V::kStep>(), reg::Count<V::kStep / 2>());
  }
}

// It lasts until this thread's next call.
template <class F, class T>
const Table& get_table(const MapCall& call) {
  thread_local std::list<Table> cache;  // The latest used comes first.
  const std::array<double, 3> constants{call.a, call.b, call.c};
  auto table = std::find_if(cache.begin(), cache.end(), [&](const Table& t) {
    return std::memcmp(&t.constants, &constants, sizeof constants) == 0;
  });
  if (table == cache.end()) {
    if (cache.size() < kMaxCachedTables) cache.emplace_back();
    table = std::prev(cache.end());
    table->constants = constants;
    using V = Vec<float, 2>;
    [[maybe_unused]] const FlushSubnormals flush;
    const MapSettings<V> settings(call);
    for (int first = 0; first < Table::kSize; first += V::kLanes) {
      uint16_t bits[V::kLanes];
      std::iota(bits, bits + V::kLanes, first);
      const V x = V::load(reinterpret_cast<const T*>(bits));
      float values[V::kLanes], slopes[V::kLanes];
      F::value(x, settings.k).store(values);
      F::slope(x, settings.k).store(slopes);
      for (int i = 0; i < V::kLanes; ++i) table->entries[first + i] = {values[i], slopes[i]};
    }
  }
  cache.splice(cache.begin(), cache, table);
  return *table;
}

}  // namespace ac
