// Runs a grid on the host: one block at a time, with a fiber for each of its threads.
//
// A warp runs as far as it can before the next one starts, which is what exposes a missing barrier.
// Launches take turns at running blocks, warps and lanes forwards, backwards and shuffled;
// CUDA_HOST_ORDER=0, 1 or 2 fixes the order. CUDA_HOST_LAST_BLOCKS=n runs only the end of each
// grid, for tensors too large to emulate. This file is compiled without sanitizers.
//
// Threads must meet at the same barrier or shuffle. On a GPU every function is inlined, so "the
// same" means the same chain of call sites, which the frame pointers give here.
#include <cuda/hardware.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <vector>

namespace ac::host {

Position position;

void fail(const char* reason) {
  std::fprintf(stderr, "CUDA host build: %s in block %u, thread %d\n", reason, position.block,
               position.thread);
  std::abort();
}

namespace {

constexpr int kWarp = 32, kMaxThreads = 1024, kStackBytes = 128 << 10;

enum class State { kRunning, kAtShuffle, kAtBarrier, kDone };

// swapcontext makes a system call for each switch, so it only starts a fiber.
using Jump = void* [5];

struct Fiber {
  Jump resume;
  State state;
  uint64_t offered, received;
  int distance;
  uint64_t call_path;  // A hash of the return addresses that led to the current pause.
  void* root_frame;
  std::unique_ptr<char[]> stack;
};

Fiber fibers[kMaxThreads];
Jump scheduler;
const std::function<void()>* current_kernel;

[[gnu::noipa]] void jump(Jump to) { __builtin_longjmp(to, 1); }

// What a frame pointer points to, on x86-64 and on AArch64.
struct Frame {
  const Frame* caller;
  uint64_t return_address;
};

[[gnu::noipa]] void pause(State state) {
  Fiber& self = fibers[position.thread];
  self.state = state;
  self.call_path = 0;
  for (auto* frame = static_cast<const Frame*>(__builtin_frame_address(0));
       frame != self.root_frame; frame = frame->caller) {
    self.call_path = (std::rotl(self.call_path, 29) ^ frame->return_address) * 0x9E3779B97F4A7C15;
  }
  if (__builtin_setjmp(self.resume) == 0) jump(scheduler);
}

void fiber_main() {
  fibers[position.thread].root_frame = __builtin_frame_address(0);
  for (;; pause(State::kDone)) (*current_kernel)();
}

[[gnu::noipa]] void run(int thread) {
  position.thread = thread;
  if (__builtin_setjmp(scheduler) != 0) return;
  Fiber& fiber = fibers[thread];
  if (fiber.stack) jump(fiber.resume);
  fiber.stack.reset(new char[kStackBytes]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack.get(), 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

std::vector<int> make_schedule(int count, int order, unsigned seed) {
  std::vector<int> items(count);
  std::iota(items.begin(), items.end(), 0);
  if (order == 1) std::reverse(items.begin(), items.end());
  if (order == 2) std::shuffle(items.begin(), items.end(), std::minstd_rand(seed));
  return items;
}

bool have_one_call_path(const Fiber* first, int count) {
  return std::all_of(first, first + count,
                     [&](const Fiber& fiber) { return fiber.call_path == first->call_path; });
}

// Until each of its threads is done or at a barrier.
void run_warp(int first, const std::vector<int>& lanes) {
  Fiber* warp = fibers + first;
  for (;;) {
    int shuffling = 0;
    for (const int lane : lanes) {
      if (warp[lane].state == State::kRunning) run(first + lane);
      shuffling += warp[lane].state == State::kAtShuffle;
    }
    if (shuffling == 0) return;
    if (shuffling != kWarp) fail("only part of a warp reached a shuffle");
    if (!have_one_call_path(warp, kWarp)) fail("a warp's threads reached different shuffles");
    for (int lane = 0; lane < kWarp; ++lane) {
      warp[lane].received = warp[lane ^ warp[lane].distance].offered;
      warp[lane].state = State::kRunning;
    }
  }
}

void run_block(const std::vector<int>& warps, const std::vector<int>& lanes) {
  const int threads = position.threads;
  for (;;) {
    for (int thread = 0; thread < threads; ++thread) fibers[thread].state = State::kRunning;
    for (const int warp : warps) run_warp(warp * kWarp, lanes);
    const int waiting = std::count_if(fibers, fibers + threads,
                                      [](const Fiber& f) { return f.state == State::kAtBarrier; });
    if (waiting == 0) return;
    if (waiting != threads) fail("only part of a block reached a barrier");
    if (!have_one_call_path(fibers, threads)) fail("a block's threads reached different barriers");
  }
}

}  // namespace

void barrier() { pause(State::kAtBarrier); }

uint64_t exchange(uint64_t value, int distance) {
  if (distance < 1 || distance >= kWarp) fail("a shuffle reaches outside its warp");
  Fiber& self = fibers[position.thread];
  self.offered = value, self.distance = distance;
  pause(State::kAtShuffle);
  return self.received;
}

void run_grid(int64_t blocks, int threads, const std::function<void()>& kernel) {
  static std::mutex one_grid;
  static unsigned launches = 0;
  const std::lock_guard lock(one_grid);
  if (blocks < 1 || blocks > INT32_MAX) fail("invalid grid size");
  if (threads < 1 || threads > kMaxThreads || threads % kWarp != 0) fail("invalid block size");
  const char* fixed = std::getenv("CUDA_HOST_ORDER");
  const int order = fixed ? std::atoi(fixed) : launches % 3;
  const auto warps = make_schedule(threads / kWarp, order, ++launches),
             lanes = make_schedule(kWarp, order, launches);
  current_kernel = &kernel;
  position.threads = threads;
  const char* limit = std::getenv("CUDA_HOST_LAST_BLOCKS");
  const int64_t skipped = limit ? std::max<int64_t>(blocks - std::atoi(limit), 0) : 0;
  for (const int block : make_schedule(blocks - skipped, order, launches)) {
    position.block = skipped + block;
    run_block(warps, lanes);
  }
}

}  // namespace ac::host
