// Queues of work that run as late as the rules allow, so that a missing wait gives a wrong result.
#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <memory>

namespace emulator {

class Stream {
 public:
  // An eager stream runs its work at once, which shows who was still using the memory.
  explicit Stream(bool is_eager) : is_eager(is_eager) {}

  size_t end() const { return started + waiting.size(); }

  void push(std::function<void()> work) {
    waiting.push_back(std::move(work));
    if (is_eager) run_until(end());
  }

  void run_until(size_t position) {
    while (started < position) {
      auto work = std::move(waiting.front());
      waiting.pop_front();
      started++;
      work();
    }
  }

 private:
  bool is_eager;
  size_t started = 0;
  std::deque<std::function<void()>> waiting;
};

struct Event {
  // Null until it is recorded.
  std::shared_ptr<Stream> stream;
  size_t position = 0;

  void wait() const {
    if (stream) stream->run_until(position);
  }
};

}  // namespace emulator
