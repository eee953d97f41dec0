// The Span of math/rows.h on a GPU: part of a row, in the registers of a team of threads.
#pragma once

#include "cuda/pack.h"
#include "cuda/tuning.h"
#include "math/rows.h"

namespace ac {

// How a block's threads make up teams.
struct Teams {
  int size, count;
  // The low `shift` bits of a thread's index are its rank along a row, or its team across rows.
  int shift;
  // If the results are narrow rows that follow one another in memory, the bytes of one. They leave
  // through shared memory, since with a row to each thread, stores would not be coalesced.
  int staged_bytes = 0;
};

// The least power of two that is at least `count`, for counts from 2 to 32.
INLINE int round_up_to_power_of_two(int count) {
  return count <= 2 ? 2 : count <= 4 ? 4 : count <= 8 ? 8 : count <= 16 ? 16 : 32;
}

// With N > 1 the team runs along the row in packs of N. With N == 1 the classes are an outer
// dimension: a warp spans neighbouring rows, so that it is coalesced, and a team spans warps.
template <class S, int N, int kPacks>
class Span {
 public:
  using V = S;
  using Tile = S[kPacks * N];
  static constexpr bool kRowPerLane = N == 1;
  static constexpr int kRows = 1;  // In a thread's lanes.
  // Loops look for the row's end once in so many packs, and the rest of the last group holds fill.
  static constexpr int kGroup = kRowPerLane ? 4 : 1;

  const RowCall& call;
  const RowSettings<S>& settings;
  int64_t begin = 0;  // The span's first column. It is negative where packs start before the row.
  bool is_thread_local = false;  // Whether `max` and `sum` cover only this thread's tile.
  // Whether nothing that it loads or stores is read again, so that L2 should evict it first.
  bool streaming = false;

  INLINE Span(const RowCall& call, const RowSettings<S>& settings, Teams teams, int64_t group)
      : call(call),
        settings(settings),
        team_(teams.size),
        teams_(teams.count),
        staged_bytes_(teams.staged_bytes) {
    const int high = thread_index() >> teams.shift, low = thread_index() - (high << teams.shift);
    rank_ = kRowPerLane ? high : low;
    index_ = group * teams_ + (kRowPerLane ? low : high);
    // Left alone, the compiler keeps the 64-bit index in registers, to compare it again later.
    active_ = opaque(index_ < call.layout.count);
    const Layout& layout = call.layout;
    if (layout.dims == 2 && layout.count <= UINT32_MAX) {
      // A batch of images, or of attention scores. Division is several times slower in 64 bits.
      const uint32_t outer = uint32_t(index()) / uint32_t(layout.size[0]);
      const uint32_t inner = uint32_t(index()) - outer * uint32_t(layout.size[0]);
      UNROLL for (int slot = 0; slot < kSlots; ++slot) row_.of[slot] =
          inner * layout.stride[0][slot] + outer * layout.stride[1][slot];
    } else if (RARELY(layout.dims > 1)) {
      row_ = Offsets(layout, index());
    } else {
      UNROLL for (int slot = 0; slot < kSlots; ++slot) {
        row_.of[slot] = index() * layout.stride[0][slot];
      }
    }
    // Packs follow the input's 16-byte boundaries, so odd widths keep their wide accesses.
    const RowOperand& in = call.operands[kIn];
    if (!kRowPerLane && in.step == 1) lead_ = (uintptr_t(in.data) / (16 / N) + row_.of[kIn]) % N;
  }

  INLINE int64_t index() const { return active_ ? index_ : 0; }
  INLINE int team_size() const { return team_; }
  INLINE bool is_leader() const { return active_ && rank_ == 0; }

  INLINE void set_segment(int segment) {
    // Left alone, the compiler computes every pack's offset before the loop over segments, and
    // spills them.
    rank_ = opaque(rank_), team_ = opaque(team_);
    const int length = team_ * kPacks * N;
    begin = int64_t(segment) * length - lead_;
    first_ = segment == 0 ? lead_ - start(0) : 0;
    last_ = active_ ? minimum<int64_t>(call.width - begin, length) - start(0) : 0;
    full_ = covers(0, kPacks);
  }

  INLINE S column(int i) const { return S(start(i / N)) + S(i % N); }

  static INLINE bool none(bool mask) { return !mask; }

  INLINE bool may_hold(int, S) const { return true; }

  template <class Body>
  INLINE void each(const Body& body) const {
    UNROLL for (int p = 0; p < kPacks; ++p) {
      if (p % kGroup == 0 && RARELY(is_past_end(p))) break;
      UNROLL for (int j = 0; j < N; ++j) body(p * N + j);
    }
  }

  INLINE void clip(Tile& tile, S fill) const {
    if (!RARELY(!full_)) return;
    UNROLL for (int p = 0; p < kPacks; p += kGroup) {
      if (covers(p, p + kGroup)) continue;
      if (is_past_end(p)) break;
      UNROLL for (int i = p * N; i < (p + kGroup) * N; ++i) {
        if (!is_in_row(i)) tile[i] = fill;
      }
    }
  }

  // `fill` is zero or -inf.
  INLINE void load(Tile& tile, int slot, S fill) const {
    const auto load_as = [&](auto t) LAMBDA_INLINE {
      using T = decltype(t);
      if constexpr (sizeof(T) > sizeof(S)) {  // Too large to wait in registers.
        T* from = address<T>(slot, 0);
        UNROLL for (int p = 0; p < kPacks; ++p) {
          if constexpr (kRowPerLane) {
            tile[p] = is_past_end(p) ? fill : S(*from);
            from = advanced(from, call.operands[slot].step);
          } else {
            Pack<T, N> pack{};
            if (!is_past_end(p)) load_ragged(pack, slot, p);
            UNROLL for (int j = 0; j < N; ++j) tile[p * N + j] = pack.get(j);
          }
        }
      } else {
        Pack<T, N> packs[kPacks];
        fetch(packs, slot, fill);
        widen_packs(tile, packs);
      }
    };
    const DType dtype = call.operands[slot].dtype;
    if (slot == kWeight) {
      load_as(S{});
    } else if (slot == kOther && RARELY(dtype == DType::kBool)) {
      load_as(uint8_t{});
    } else if (slot == kIn && !kRowPerLane) {
      visit_own(dtype, load_as);
    } else {
      visit_any(dtype, load_as);
    }
    if (!kRowPerLane && fill != 0) clip(tile, fill);
  }

  // Both operands' loads are in flight together.
  INLINE void load_both(Tile* tiles) const {
    const auto load_as = [&](auto t) LAMBDA_INLINE {
      if constexpr (sizeof t <= sizeof(S)) {
        Pack<decltype(t), N> in[kPacks], other[kPacks];
        fetch(in, kIn), fetch(other, kOther);
        widen_packs(tiles[0], in), widen_packs(tiles[1], other);
      }
    };
    const DType dtype = call.operands[kIn].dtype;
    if constexpr (kRowPerLane) {
      visit_any(dtype, load_as);
    } else {
      visit_own(dtype, load_as);
    }
  }

  template <class Value>
  INLINE void store(Tile& tile, const Value& value) const {
    each([&](int i) LAMBDA_INLINE { tile[i] = value(i); });
    visit_any(call.operands[kOut].dtype, [&](auto t) LAMBDA_INLINE {
      using T = decltype(t);
      const auto each_pack = [&](const auto& put) LAMBDA_INLINE {
        UNROLL for (int p = 0; p < kPacks; ++p) {
          if (p % kGroup == 0 && RARELY(is_past_end(p))) break;
          Pack<T, N> pack;
          pack.set(tile + p * N);
          put(p, pack);
        }
      };
      const int64_t step = call.operands[kOut].step;
      T* to = address<T>(kOut, 0);
      if constexpr (kRowPerLane) {
        if constexpr (kCanStage<T>) {
          if (staged_bytes_ != 0) {
            T* row = reinterpret_cast<T*>(stage() + thread_index() * staged_bytes_);
            return each_pack([&](int p, const Pack<T, N>& pack) LAMBDA_INLINE {
              if (p < tuning::kNarrowRow && !is_past_end(p)) pack.store(row + p, 1, 0, 1);
            });
          }
        }
        each_pack([&](int p, const Pack<T, N>& pack) LAMBDA_INLINE {
          if (!is_past_end(p)) pack.store(to, 1, 0, 1);
          to = advanced(to, step);
        });
      } else {
        const bool vectorizable = is_vectorizable<T>(kOut);
        each_pack([&](int p, const Pack<T, N>& pack) LAMBDA_INLINE {
          if (RARELY(!vectorizable)) {
            pack.store(address<T>(kOut, p), step, first_ - distance(p), last_ - distance(p));
          } else if (streaming) {
            pack.template store<true>(to + distance(p));
          } else {
            pack.store(to + distance(p));
          }
        });
      }
    });
  }

  // Copies staged results out, 16 bytes at a time. Every thread of the block must call it.
  INLINE void flush() const {
    if (!kCanStage<S> || staged_bytes_ == 0) return;
    barrier();
    const int64_t first_row = index_ - thread_index();
    const int bytes = minimum<int64_t>(call.layout.count - first_row, teams_) * staged_bytes_;
    char* to = static_cast<char*>(call.operands[kOut].data) + first_row * staged_bytes_;
    int at = thread_index() * 16;
    NO_UNROLL for (; at + 16 <= bytes; at += tuning::kRowThreads * 16) {
      uint32_t words[4];
      load_words<4>(words, stage() + at);
      store_words<4>(to + at, words);
    }
    NO_UNROLL for (; RARELY(at < bytes); ++at) to[at] = stage()[at];
  }

  template <class Term>
  INLINE S max(const Term& term) const {
    S maximum = -kInfinity;
    each([&](int i) LAMBDA_INLINE { maximum = at_least(maximum, term(i)); });
    return is_thread_local ? maximum : team_max(maximum);
  }

  template <class Term>
  INLINE auto sum(const Term& term) const {
    const auto own = thread_sum(term);
    return is_thread_local ? own : team_sum(own);
  }

  // The sum of term(i, is_in_row), for terms that are not zero on fill. `full_` differs by thread,
  // so the branch on it must end before the team's shuffles and barriers.
  template <class Term>
  INLINE auto sum_with_bounds(const Term& term) const {
    const auto own = RARELY(!full_)
                         ? thread_sum([&](int i) LAMBDA_INLINE { return term(i, is_in_row(i)); })
                         : thread_sum([&](int i) LAMBDA_INLINE { return term(i, true); });
    return is_thread_local ? own : team_sum(own);
  }

  template <class Term>
  INLINE S max_over(int64_t count, const Term& term) const {
    S maximum = -kInfinity;
    NO_UNROLL for (int64_t i = rank_; i < count; i += team_) maximum = at_least(maximum, term(i));
    return team_max(maximum);
  }

  template <class Term>
  INLINE auto sum_over(int64_t count, const Term& term) const {
    using Result = decltype(term(0));
    constexpr int kTerms = sizeof(Result) / sizeof(S);
    double wide[kTerms] = {};  // A thread's run of terms may be long.
    NO_UNROLL for (int64_t i = rank_; i < count; i += team_) {
      const Result terms = term(i);
      UNROLL for (int k = 0; k < kTerms; ++k) wide[k] += terms[k];
    }
    Result sums;
    UNROLL for (int k = 0; k < kTerms; ++k) sums[k] = wide[k];
    return team_sum(sums);
  }

  INLINE S team_max(S value) const {
    return team_fold(Sums<S, 1>{value}, -kInfinity,
                     [](S a, S b) LAMBDA_INLINE { return at_least(a, b); })[0];
  }

  template <int kTerms>
  INLINE Sums<S, kTerms> team_sum(Sums<S, kTerms> sums) const {
    return team_fold(sums, 0, [](S a, S b) LAMBDA_INLINE { return a + b; });
  }

  template <class Read>
  INLINE S per_row(const Read& read) const {
    return S(read(row_));
  }

  INLINE S get(int slot, int plane) const { return *own(slot, plane); }

  INLINE void put(int slot, int plane, S value) const {
    if (is_leader()) *own(slot, plane) = value;
  }

 private:
  template <class T>
  static constexpr bool kCanStage = kRowPerLane && sizeof(S) == 4 && sizeof(T) <= 4;

  static INLINE char* stage() {
    alignas(16) SHARED char bytes[tuning::kRowThreads * tuning::kNarrowRow * 4];
    return bytes;
  }

  // A pack's first column, counted from that of the thread's first pack...
  INLINE int distance(int pack) const { return kRowPerLane ? pack : pack * team_ * N; }

  // ...and from `begin`.
  INLINE int start(int pack) const { return rank_ * (kRowPerLane ? kPacks : N) + distance(pack); }

  // Whether a pack has no element of the row.
  INLINE bool is_past_end(int pack) const { return distance(pack) >= last_; }

  // Whether an element of a tile is the row's, and not fill. Only pack 0 can start before the row.
  INLINE bool is_in_row(int i) const {
    return (kRowPerLane || i >= N || i >= first_) && i % N < last_ - distance(i / N);
  }

  // Whether the row covers every element of packs [from, to).
  INLINE bool covers(int from, int to) const {
    return (kRowPerLane || from > 0 || first_ <= 0) && distance(to - 1) + N <= last_;
  }

  // Whether every pack of an operand goes in wide accesses, with no check of its own.
  template <class T>
  INLINE bool is_vectorizable(int slot) const {
    return full_ && call.operands[slot].step == 1 &&
           (slot == kIn || Pack<T, N>::aligned(address<T>(slot, 0)));
  }

  template <class T>
  INLINE void load_ragged(Pack<T, N>& pack, int slot, int p) const {
    pack.load(address<T>(slot, p), call.operands[slot].step, first_ - distance(p),
              last_ - distance(p));
  }

  // Issues an operand's loads, and waits for none. Across rows, it also puts in the fill.
  template <class T>
  INLINE void fetch(Pack<T, N> (&packs)[kPacks], int slot, S fill = 0) const {
    T* from = address<T>(slot, 0);
    if constexpr (!kRowPerLane) {
      if (is_vectorizable<T>(slot)) {
        UNROLL for (int p = 0; p < kPacks; ++p) {
          streaming ? packs[p].template load<true>(from + distance(p))
                    : packs[p].load(from + distance(p));
        }
        return;
      }
    }
    // Left unset, a dead pack would stay in its registers from one segment to the next.
    Pack<T, N> absent{};
    if constexpr (kRowPerLane && sizeof(T) > 1) {
      if (fill != 0) absent = Pack<T, N>::negative_infinity();
    }
    UNROLL for (int p = 0; p < kPacks; ++p) packs[p] = absent;
    UNROLL for (int p = 0; p < kPacks; ++p) {
      // Each early exit sets the remaining packs again, so across rows there is only one.
      if ((!kRowPerLane || p == kPacks / 2) && is_past_end(p)) break;
      if constexpr (kRowPerLane) {
        if (!is_past_end(p)) packs[p].load(from, 1, 0, 1);
        from = advanced(from, call.operands[slot].step);
      } else {
        load_ragged(packs[p], slot, p);
      }
    }
  }

  template <class T>
  INLINE void widen_packs(Tile& tile, const Pack<T, N> (&packs)[kPacks]) const {
    UNROLL for (int i = 0; i < kPacks * N; ++i) tile[i] = packs[i / N].get(i % N);
  }

  template <class T>
  INLINE T* address(int slot, int pack) const {
    const RowOperand& operand = call.operands[slot];
    return static_cast<T*>(operand.data) + (row_.of[slot] + (begin + start(pack)) * operand.step);
  }

  INLINE S* own(int slot, int plane) const {
    const RowOperand& operand = call.operands[slot];
    return static_cast<S*>(operand.data) + row_.of[slot] + plane * operand.step;
  }

  // The dtypes whose packs are N long.
  template <class Visitor>
  static INLINE void visit_own(DType dtype, const Visitor& visitor) {
    if constexpr (N == kPack<BFloat16>) {
      RARELY(dtype == DType::kFloat16) ? visitor(Float16{}) : visitor(BFloat16{});
    } else {
      visitor(S{});
    }
  }

  template <class Visitor>
  static INLINE void visit_any(DType dtype, const Visitor& visitor) {
    using Usual = std::conditional_t<N == kPack<BFloat16>, BFloat16, S>;
    visit_dtype(RARELY(dtype != kDType<Usual>) ? dtype : kDType<Usual>, visitor);
  }

  template <class Term>
  INLINE auto thread_sum(const Term& term) const {
    // Many sums are chains enough, and leave no registers for more.
    constexpr int kChains = sizeof term(0) > 3 * sizeof(S) ? 2 : 4;
    decltype(term(0)) chains[kChains] = {};
    each([&](int i) LAMBDA_INLINE { chains[i % kChains] = chains[i % kChains] + term(i); });
    auto own = chains[0] + chains[1];
    if constexpr (kChains == 4) own = own + (chains[2] + chains[3]);
    return own;
  }

  // Every thread of the block must call it.
  template <int kTerms, class Combine>
  INLINE Sums<S, kTerms> team_fold(Sums<S, kTerms> own, S identity, Combine combine) const {
    const auto fold_lanes = [&](int lanes) LAMBDA_INLINE {
      UNROLL for (int distance = 1; distance < kWarp; distance *= 2) {
        if (distance >= lanes) break;
        UNROLL for (int k = 0; k < kTerms; ++k) own[k] =
            combine(own[k], shuffle_xor(own[k], distance));
      }
    };
    const int thread = thread_index();
    if constexpr (kRowPerLane) {
      if (team_ == 1) return own;
      SHARED S shared[kTerms][tuning::kLargestTeam];
      UNROLL for (int k = 0; k < kTerms; ++k) shared[k][thread] = own[k], own[k] = identity;
      barrier();
      NO_UNROLL for (int member = thread & (teams_ - 1); member < block_size(); member += teams_) {
        UNROLL for (int k = 0; k < kTerms; ++k) own[k] = combine(own[k], shared[k][member]);
      }
    } else {
      fold_lanes(minimum(team_, kWarp));
      if (team_ <= kWarp) return own;
      SHARED S shared[kTerms][kWarp];
      const int lane = thread % kWarp;
      if (lane == 0) {
        UNROLL for (int k = 0; k < kTerms; ++k) shared[k][thread / kWarp] = own[k];
      }
      barrier();  // Each warp's result is in.
      const int warps = team_ / kWarp, lanes = round_up_to_power_of_two(warps);
      const int source = lane & (lanes - 1);
      UNROLL for (int k = 0; k < kTerms; ++k) own[k] =
          source < warps ? shared[k][source] : identity;
      fold_lanes(lanes);
    }
    barrier();  // The next fold may overwrite them.
    return own;
  }

  int team_, teams_, rank_;
  int staged_bytes_;
  int64_t index_;
  bool active_;
  Offsets row_;
  int lead_ = 0;
  int first_ = 0, last_ = 0;  // Where the row starts and ends, counted from `start(0)`.
  bool full_ = false;         // Whether the row covers all of this thread's tile.
};

template <class S, int N, int kPacks>
INLINE void borrow_both(Span<S, N, kPacks>& span, typename Span<S, N, kPacks>::Tile* tiles) {
  span.load_both(tiles);
}

// Two ways to run an operation's `merge` on summaries that are in registers: those of one thread...
template <class Span>
struct WithinThread {
  using V = typename Span::V;
  const RowSettings<V>& settings;

  template <class Term>
  INLINE V max_over(int64_t, const Term& term) const {
    return at_least(term(0), term(1));
  }
  template <class Term>
  INLINE auto sum_over(int64_t, const Term& term) const {
    return term(0) + term(1);
  }
};

// ...and one from each thread of a team.
template <class Span>
struct AcrossTeam {
  using V = typename Span::V;
  const Span& span;
  const RowSettings<V>& settings;

  template <class Term>
  INLINE V max_over(int64_t, const Term& term) const {
    return span.team_max(term(0));
  }
  template <class Term>
  INLINE auto sum_over(int64_t, const Term& term) const {
    return span.team_sum(term(0));
  }
};

}  // namespace ac
