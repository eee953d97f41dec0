// Kernels whose threads meet at different barriers or shuffles, which the host build must reject.
// Usage: divergent_kernels barrier|shuffle SPLIT. Threads below SPLIT take the other branch.
#include <cuda/hardware.h>

#include <string>

namespace {

// Both branches go through one function, as both arms of a real kernel go through `team_fold`.
[[gnu::noinline]] void synchronize(bool shuffles) {
  shuffles ? void(ac::shuffle_xor(0, 1)) : ac::barrier();
}

struct Arguments {
  bool shuffles;
  int split;
};

volatile int last_branch;

void kernel(Arguments arguments) {
  if (ac::thread_index() < arguments.split) {
    synchronize(arguments.shuffles);
    last_branch = 0;
  } else {
    synchronize(arguments.shuffles);
    last_branch = 1;
  }
}

}  // namespace

int main(int, char** argv) {
  ac::launch(kernel, 1, 64, nullptr,
             Arguments{std::string(argv[1]) == "shuffle", std::stoi(argv[2])});
}
