// Gives a new result its pages before a kernel writes it. One at a time, their faults take several
// times as long as the kernel.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>

#include "core/calls.h"

namespace ac {

#if defined(MADV_POPULATE_WRITE) && defined(MADV_HUGEPAGE)

// A huge page usually takes a seventh of the time of 512 small ones. But it stalls if Linux has to
// compact memory first, or if a hypervisor has reclaimed the free block. So each thread gets one
// huge page at a time, until one is slow. Small pages, asked for in bulk, then make up for that one
// (benchmarks/run.py --suite default_heap).
inline void populate(void* data, int64_t bytes, const Runtime& runtime) {
  constexpr int64_t kHugePage = 2 << 20, kMinimum = 4 << 20;
  // glibc gives so large a block a mapping of its own, so no other tensor inherits the advice.
  constexpr int64_t kMinHugePageBytes = 32 << 20;
  constexpr std::chrono::microseconds kStall(600);
  if (bytes < kMinimum) return;

  static const uintptr_t page = getpagesize();
  const uintptr_t begin = uintptr_t(data) & -page, end = uintptr_t(data) + bytes;
  unsigned char resident = 1;
  mincore(reinterpret_cast<void*>((end - kHugePage) & -page), page, &resident);
  if (resident & 1) return;  // The heap has reused a block.

  const auto advise = [](uintptr_t from, uintptr_t to, int advice) {
    return madvise(reinterpret_cast<void*>(from), to - from, advice) == 0;
  };
  // Faults in a range on all threads, and says whether it could: that needs Linux 5.14.
  const auto prefault = [&](uintptr_t from, uintptr_t to) {
    if (from == to) return true;
    const uintptr_t first = from / kHugePage, count = ceil_div(to, kHugePage) - first;
    const uintptr_t parts = std::min<uintptr_t>(runtime.threads(), count);
    const auto boundary = [&](uintptr_t part) {
      return std::clamp((first + count * part / parts) * kHugePage, from, to);
    };
    std::atomic<bool> done = true;
    runtime.parallel(parts, [&](int64_t part) {
      if (!advise(boundary(part), boundary(part + 1), MADV_POPULATE_WRITE)) done = false;
    });
    return done.load();
  };

  // The advice changes only between rounds. It takes the address space's lock for writing, and
  // would wait for milliseconds behind other threads' faults.
  const uintptr_t aligned = ceil_div(begin, kHugePage) * kHugePage;
  uintptr_t reached = aligned;
  for (bool is_fast = bytes >= kMinHugePageBytes; is_fast && end - reached >= kHugePage;) {
    const uintptr_t to = std::min(reached + runtime.threads() * kHugePage, end & -kHugePage);
    const auto start = std::chrono::steady_clock::now();
    is_fast = advise(reached, to, MADV_HUGEPAGE) && prefault(reached, to) &&
              std::chrono::steady_clock::now() - start < kStall;
    reached = to;
  }
  prefault(begin, aligned);
  prefault(reached, end);
}

#else

inline void populate(void*, int64_t, const Runtime&) {}

#endif

}  // namespace ac
