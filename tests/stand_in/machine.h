// The imaginary machine behind the stand-in libraries: its GPUs, their memory, one clock, and a
// log.
#pragma once

#include <cuda_runtime_api.h>
#include <cxxabi.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <vector>

// Defines a function that returns success whatever it is given, under a name that a header may
// already have declared with other parameters.
#define SUCCEEDS(name)                         \
  extern "C" int succeeds_##name() asm(#name); \
  int succeeds_##name() { return 0; }

namespace stand_in {

struct Gpu {
  const char* name;
  int major, minor, multiprocessors, threads_per_multiprocessor;
  int shared_kib, l2_mib, memory_gib;
};

inline constexpr Gpu kCatalogue[] = {
    {"T4", 7, 5, 40, 1024, 64, 4, 16},
    {"A100", 8, 0, 108, 2048, 163, 40, 80},
    {"H100", 9, 0, 132, 2048, 227, 50, 80},
};

// The GPUs that STAND_IN_GPUS names, in order.
inline const std::vector<Gpu>& gpus() {
  static const auto* const chosen = [] {
    auto* found = new std::vector<Gpu>;
    const char* names = std::getenv("STAND_IN_GPUS");
    std::istringstream list(names ? names : "");
    for (std::string name; std::getline(list, name, ',');) {
      for (const Gpu& gpu : kCatalogue) {
        if (name == gpu.name) found->push_back(gpu);
      }
    }
    return found;
  }();
  return *chosen;
}

inline thread_local int current_device = 0;

// What a cudaStream_t points to. The default stream is null.
struct Stream {
  int device;
  bool capturing = false;
  uint64_t capture_id = 0;  // Never used twice, since torch files its graphs under it.
};

inline Stream* stream_of(void* handle) { return static_cast<Stream*>(handle); }

// Every launch keeps the machine busy for this long, whatever it is.
inline constexpr double kLaunchSeconds = 1e-6;

class Machine {
 public:
  // Device memory is address space that cannot be touched, so it costs nothing, and host code that
  // reads it crashes as it would beside a real GPU.
  void* allocate(size_t bytes, cudaMemoryType type) {
    const int access = type == cudaMemoryTypeDevice ? PROT_NONE : PROT_READ | PROT_WRITE;
    void* start = mmap(nullptr, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return nullptr;
    const std::scoped_lock lock(mutex_);
    blocks_[static_cast<char*>(start) + bytes] = {start, bytes, type, current_device};
    return start;
  }

  void free(void* start) {
    const std::scoped_lock lock(mutex_);
    const auto block = blocks_.upper_bound(start);
    if (block == blocks_.end() || block->second.start != start) return;
    munmap(start, block->second.bytes);
    blocks_.erase(block);
  }

  cudaPointerAttributes locate(const void* pointer) {
    const std::scoped_lock lock(mutex_);
    const auto block = blocks_.upper_bound(pointer);
    if (block == blocks_.end() || pointer < block->second.start) return {};
    return {block->second.type, block->second.device, const_cast<void*>(pointer)};
  }

  bool is_on_device(const void* pointer) { return locate(pointer).type == cudaMemoryTypeDevice; }

  // `name` may be a mangled one.
  cudaError_t launch(const char* name, void* stream, double seconds = kLaunchSeconds) {
    if (stream && stream_of(stream)->device != current_device) {
      return cudaErrorInvalidResourceHandle;
    }
    const std::scoped_lock lock(mutex_);
    idle_at_ = std::max(idle_at_, now()) + seconds;
    write("launch", name, stream);
    return cudaSuccess;
  }

  // When the work queued so far will end.
  double queue_end() {
    const std::scoped_lock lock(mutex_);
    return std::max(idle_at_, now());
  }

  bool has_reached(double time) {
    const std::scoped_lock lock(mutex_);
    return time <= now();
  }

  // The clock jumps ahead, so waiting takes no real time.
  cudaError_t wait_until(double time, const char* caller) {
    const std::scoped_lock lock(mutex_);
    skipped_ += std::max(time - now(), 0.0);
    write("sync", caller, nullptr);
    return cudaSuccess;
  }

  void set_capturing(Stream& stream, bool capturing) {
    const std::scoped_lock lock(mutex_);
    stream.capturing = capturing;
    if (capturing) stream.capture_id = ++last_capture_id_;
    captures_ += capturing ? 1 : -1;
  }

  bool is_capturing() {
    const std::scoped_lock lock(mutex_);
    return captures_ != 0;
  }

  void start_log() {
    const std::scoped_lock lock(mutex_);
    log_.clear();
    logging_ = true;
  }

  // One line an entry: kind, device, stream and name, between tabs.
  const char* stop_log() {
    const std::scoped_lock lock(mutex_);
    logging_ = false;
    return log_.c_str();
  }

 private:
  struct Block {
    void* start;
    size_t bytes;
    cudaMemoryType type;
    int device;
  };

  double now() const {
    const std::chrono::duration<double> real = std::chrono::steady_clock::now() - started_;
    return real.count() + skipped_;
  }

  void write(const char* kind, const char* name, void* stream) {
    if (!logging_) return;
    char* readable = abi::__cxa_demangle(name, nullptr, nullptr, nullptr);
    log_ += std::string(kind) + '\t' + std::to_string(current_device) + '\t' +
            std::to_string(reinterpret_cast<uintptr_t>(stream)) + '\t' +
            (readable ? readable : name) + '\n';
    std::free(readable);
  }

  std::mutex mutex_;
  std::map<const void*, Block> blocks_;  // By their ends.
  const std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
  double skipped_ = 0, idle_at_ = 0;
  int captures_ = 0;
  uint64_t last_capture_id_ = 0;
  bool logging_ = false;
  std::string log_;
};

// It is never destroyed, because torch frees memory from its own static destructors.
inline Machine& machine() {
  static auto* const one = new Machine;
  return *one;
}

// Whether the current GPU would accept this launch.
inline bool fits(dim3 grid, dim3 block, size_t shared_bytes) {
  const uint64_t threads = uint64_t{block.x} * block.y * block.z;
  return grid.x >= 1 && grid.x <= INT32_MAX && std::min(grid.y, grid.z) >= 1 &&
         std::max(grid.y, grid.z) <= 65535 && threads >= 1 && threads <= 1024 && block.z <= 64 &&
         shared_bytes <= size_t(gpus()[current_device].shared_kib) << 10;
}

}  // namespace stand_in
