#include "fibers.h"

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstddef>

namespace emulator {

Position position;

namespace {

constexpr unsigned MAX_THREADS = 1024;
constexpr size_t STACK_SIZE = 64 << 10;

enum class State { Ready, AtBlockBarrier, AtWarpBarrier, Done };

struct Fiber {
  jmp_buf context;
  bool started = false;
  State state = State::Done;
  unsigned mask = 0;
  unsigned long long posted = 0;
  unsigned long long received[32];
};

// The driver runs one grid at a time, so one set of fibers serves every host thread.
Fiber fibers[MAX_THREADS];
jmp_buf scheduler;
KernelEntry current_kernel;
void* current_args;

void suspend(State state) {
  Fiber& fiber = fibers[position.thread.x];
  fiber.state = state;
  if (!_setjmp(fiber.context)) _longjmp(scheduler, 1);
}

void fiber_main() {
  for (;;) {
    current_kernel(current_args);
    suspend(State::Done);
  }
}

// ucontext makes a system call at each switch, so it only starts a fiber.
void start(Fiber& fiber) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp =
      mmap(nullptr, STACK_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  context.uc_stack.ss_size = STACK_SIZE;
  makecontext(&context, fiber_main, 0);
  fiber.started = true;
  setcontext(&context);
}

__attribute__((noinline)) void resume(unsigned thread) {
  position.thread.x = thread;
  if (_setjmp(scheduler)) return;
  if (fibers[thread].started) _longjmp(fibers[thread].context, 1);
  start(fibers[thread]);
}

// Wakes the lanes whose partners have all arrived or ended.
bool release_lanes(Fiber* warp, unsigned lanes) {
  unsigned arrived = 0, live = 0;
  unsigned long long posted[32] = {};
  for (unsigned lane = 0; lane < lanes; lane++) {
    if (warp[lane].state != State::Done) live |= 1u << lane;
    if (warp[lane].state != State::AtWarpBarrier) continue;
    arrived |= 1u << lane;
    posted[lane] = warp[lane].posted;
  }
  bool released = false;
  for (unsigned lane = 0; lane < lanes; lane++) {
    if (!(arrived >> lane & 1) || (warp[lane].mask & live & ~arrived)) continue;
    std::copy_n(posted, 32, warp[lane].received);
    warp[lane].state = State::Ready;
    released = true;
  }
  return released;
}

bool run_block(unsigned threads) {
  for (unsigned thread = 0; thread < threads; thread++) fibers[thread].state = State::Ready;
  for (;;) {
    for (unsigned first = 0; first < threads; first += 32) {
      unsigned lanes = std::min(32u, threads - first);
      do {
        for (unsigned thread = first; thread < first + lanes; thread++)
          if (fibers[thread].state == State::Ready) resume(thread);
      } while (release_lanes(fibers + first, lanes));
    }
    bool waiting = false;
    for (unsigned thread = 0; thread < threads; thread++) {
      State& state = fibers[thread].state;
      if (state == State::AtWarpBarrier) return false;
      if (state == State::AtBlockBarrier) state = State::Ready, waiting = true;
    }
    if (!waiting) return true;
  }
}

}  // namespace

bool run_grid(KernelEntry kernel, void* args, unsigned blocks, unsigned threads) {
  current_kernel = kernel;
  current_args = args;
  position.grid_size.x = blocks;
  position.block_size.x = threads;
  // Last block first, so that no kernel comes to rely on their order.
  for (unsigned block = blocks; block-- > 0;) {
    position.block.x = block;
    if (!run_block(threads)) return false;
  }
  return true;
}

void block_barrier() { suspend(State::AtBlockBarrier); }

const unsigned long long* warp_exchange(unsigned mask, unsigned long long value) {
  Fiber& fiber = fibers[position.thread.x];
  fiber.mask = mask;
  fiber.posted = value;
  suspend(State::AtWarpBarrier);
  return fiber.received;
}

}  // namespace emulator
