// Runs the threads of a block as fibers on the calling thread. Barriers are where they switch.
#pragma once

namespace emulator {

struct Index {
  unsigned x = 0, y = 0, z = 0;
};

struct Position {
  Index thread, block, block_size, grid_size;
};

extern Position position;

using KernelEntry = void (*)(void* args);

// Returns false if the threads of a block wait for each other for ever.
bool run_grid(KernelEntry kernel, void* args, unsigned blocks, unsigned threads);

void block_barrier();

// Posts a value, waits for the lanes in `mask`, and returns what each lane of the warp posted.
const unsigned long long* warp_exchange(unsigned mask, unsigned long long value);

struct Kernel {
  KernelEntry entry;
  unsigned args_size;
};

bool register_kernel(const char* name, Kernel kernel);

}  // namespace emulator
