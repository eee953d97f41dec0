// When to write a result with `reg::stream`.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>

#include "core/calls.h"
#include "cpu/registers.h"

namespace ac {

// The L3 that so many threads can count on, or zero if that is unknown. AMD divides a socket's
// among groups of cores, and few threads reach few of them.
inline int64_t cache_bytes([[maybe_unused]] int64_t threads) {
#if defined(__SSE2__) && defined(_SC_LEVEL3_CACHE_SIZE)
  static const int64_t socket = sysconf(_SC_LEVEL3_CACHE_SIZE), group = [] {
    long kib = 0;
    if (FILE* file = std::fopen("/sys/devices/system/cpu/cpu0/cache/index3/size", "r")) {
      if (std::fscanf(file, "%ldK", &kib) != 1) kib = 0;
      std::fclose(file);
    }
    return kib << 10;
  }();
  return std::min(socket, group * ((threads + 1) / 2));
#else
  return 0;
#endif
}

// Once a call's operands fill the cache, whatever reads its result next goes to memory either
// way. Below that, streaming would slow that reader (benchmarks/run.py, "consumed").
inline bool should_stream(int64_t operand_bytes, int64_t threads) {
  const int64_t cache = cache_bytes(threads);
  return cache > 0 && operand_bytes >= cache;
}

// The same for a call on rows, each of which must be aligned.
inline bool can_stream(const RowCall& call, int64_t threads) {
  const RowOperand& out = call.operands[kOut];
  const int size = element_size(out.dtype);
  bool aligned = uintptr_t(out.data) % reg::kBytes == 0;
  for (int d = 0; d < call.layout.dims; ++d)
    aligned &= call.layout.stride[d][kOut] * size % reg::kBytes == 0;
  const int operands = call.operands[kOther].data == nullptr ? 2 : 3;
  // A result that overwrites its input finds its lines in the cache.
  return aligned && out.data != call.operands[kIn].data &&
         should_stream(operands * call.layout.count * call.width * size, threads);
}

}  // namespace ac
