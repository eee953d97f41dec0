// Shares a call's work among torch's threads.
#pragma once

#include <algorithm>

#include "core/calls.h"
#include "cpu/registers.h"

namespace ac {

// Fewer elements than this cost less than waking a thread (benchmarks/run.py, by size).
constexpr int64_t kElementsPerThread = 16384;

inline int64_t get_part_count(int64_t elements, Runtime& runtime) {
  return elements < 2 * kElementsPerThread
             ? 1
             : std::min<int64_t>(elements / kElementsPerThread, runtime.threads());
}

// Saturated tails underflow, and many x86 CPUs take a microcode trap for each subnormal result.
// Those lie far inside the accuracy bounds, so they are flushed while a kernel runs.
class FlushSubnormals {
#if defined(__SSE2__)
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
#endif
};

// Cuts [0, count) into `parts` even ranges and runs task(part, begin, end) on each.
template <class Task>
void run_parts(int64_t count, int64_t parts, Runtime& runtime, const Task& task) {
  const auto run = [&](int64_t part) {
    [[maybe_unused]] const FlushSubnormals flush;
    task(part, count * part / parts, count * (part + 1) / parts);
    reg::end_streaming();
  };
  if (parts == 1) return run(0);
  runtime.parallel(parts, run);
}

}  // namespace ac
