// Every size and threshold of the CUDA kernels. They follow from the budget in
// docs/architecture.md; `make gpu-check` times each regime.
#pragma once

namespace ac::tuning {

// Elementwise kernels.
constexpr int kMapThreads = 256;
// 16-byte loads that a thread has in flight: 32 KiB an SM, even at half occupancy.
constexpr int kMapLoads = 2;
// Blocks an SM that a kernel with channels aims at: whole waves, whether 1, 2 or 3 fit at once.
constexpr int kChannelBlocks = 6;
// It takes fewer where that keeps its input this many times the size of its partial sums.
constexpr int kInputPerPartialSums = 8;

// Rows. A team of threads holds one span of a row in registers.
//
//   width, for a forward in float32 or a half type    regime
//   up to 512                                         part of a warp a row
//   up to 1,024                                       a warp a row
//   up to 12,288                                      a block a row
//   wider, with kFewRows groups of rows an SM         a block streams through the row
//   the same, past kWideRowBytes, for a softmax       a block of twice the threads does
//   wider, with fewer, or past kLongestRun spans      the row is split over blocks
//   classes in an outer dimension, or kNarrowRow      a lane a row
//
// float64, and most kernels with a second tile, give a thread half as many elements.
constexpr int kTileBytes = 128;           // Of registers that a thread gives to its tiles.
constexpr int kTileBytesRowPerLane = 96;  // With 2-byte loads, latency needs a third block.
constexpr int kLargestTeam = 384;         // Two such blocks to an SM leave a thread 80 registers.
constexpr int kLargestTeamOfTwoTiles = 320;   // Two of these leave 96. Also for many sums.
constexpr int kLargestTeamOfFullTiles = 256;  // Two of these leave 128.
constexpr int kLargestTeamRowPerLane = 8;     // Warps, when classes are an outer dimension.
constexpr int kRowThreads = 128;              // A block of small teams.
constexpr int kNarrowRow = 15;
// A row that is read twice has to wait in L2, which in an A100 or H100 holds about this much for
// each of two blocks an SM. A wider row gets one block of twice the threads, so half as many wait.
constexpr int kWideRowBytes = 128 << 10;
// Spans that a thread merges one after another, each with a rounding.
constexpr int kMaxSpansPerThread = 32;
constexpr int kFewRows = 2;
constexpr int kSplitBlocks = 8;  // Blocks an SM that split rows aim at.

// The sum of a loss's rows. One block takes this many rows, and more take a second launch.
constexpr int kTotalThreads = 512;
constexpr int kTotalRows = 1 << 17;

}  // namespace ac::tuning
