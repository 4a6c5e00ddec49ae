// A stand-in for libcuda that runs on the host. For tests only.
//
// Each allocation ends at a guard page and starts out as garbage, and copies are checked against
// their allocation. Work on a created stream runs only when something waits for it. Tests bring
// about failures through `emulator_set`.
#include <sys/mman.h>

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "fibers.h"
#include "streams.h"

namespace {

using emulator::Event;
using emulator::Kernel;
using emulator::Stream;

enum Status {
  SUCCESS = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  INVALID_HANDLE = 400,
  NOT_FOUND = 500,
  NOT_READY = 600,
  ILLEGAL_ADDRESS = 700,
  LAUNCH_FAILED = 719,
};

constexpr size_t PAGE = 4096;

std::mutex mutex;
std::map<uintptr_t, size_t> allocations;
std::map<uintptr_t, int> ordinals;
// A context is its device's ordinal plus one.
thread_local uintptr_t current_context;
std::map<uintptr_t, size_t> pinned;
const auto default_stream = std::make_shared<Stream>(true);
std::map<uintptr_t, std::shared_ptr<Stream>> streams = {
    {0, default_stream}, {1, default_stream}, {2, default_stream}};

// The `*_left` values count down to a failure; a negative one never gets there.
std::map<std::string, long long> settings = {
    {"driver_version", 12090}, {"devices", 2},           {"compute_major", 9},
    {"memory", 16ll << 30},    {"allocated", 0},         {"peak_allocated", 0},
    {"launches", 0},           {"allocations_left", -1}, {"launches_left", -1},
    {"failure", SUCCESS},      {"event_waits", 0},       {"uploaded", 0},
    {"fetched", 0},            {"starts", 0},
};
// Once set, every call returns it, as after a real fault.
long long& sticky = settings["failure"];

Status fail(Status status) { return Status(sticky = status); }

std::map<std::string, Kernel>& kernels() {
  static std::map<std::string, Kernel> kernels;
  return kernels;
}

size_t whole_pages(size_t size) { return (size + PAGE - 1) / PAGE * PAGE; }

template <class Work>
Status locked(Work work) {
  std::lock_guard<std::mutex> lock(mutex);
  return sticky ? Status(sticky) : work();
}

bool holds(const std::map<uintptr_t, size_t>& ranges, uintptr_t start, size_t size) {
  auto next = ranges.upper_bound(start);
  if (next == ranges.begin()) return false;
  --next;
  return start + size <= next->first + next->second;
}

template <class Work>
Status on_stream(uintptr_t handle, Work work) {
  return locked([&] {
    auto found = streams.find(handle);
    return found == streams.end() ? INVALID_HANDLE : work(found->second);
  });
}

// Work that is queued behind a fault never runs.
Status queue(Stream& stream, std::function<void()> work) {
  stream.push([work] {
    if (!sticky) work();
  });
  return SUCCESS;
}

// `prepare` runs now, and returns the work to queue.
template <class Prepare>
Status on_device_range(uintptr_t stream, uintptr_t start, size_t size, Prepare prepare) {
  return on_stream(stream, [&](auto& stream) {
    if (!holds(allocations, start, size)) return fail(ILLEGAL_ADDRESS);
    return queue(*stream, prepare(reinterpret_cast<void*>(start)));
  });
}

template <class T, class U>
Status answer(T* out, U value) {
  *out = T(value);
  return SUCCESS;
}

}  // namespace

bool emulator::register_kernel(const char* name, Kernel kernel) {
  return kernels().emplace(name, kernel).second;
}

#pragma GCC visibility push(default)
extern "C" {

void emulator_set(const char* name, long long value) {
  std::lock_guard<std::mutex> lock(mutex);
  settings.at(name) = value;
}

long long emulator_get(const char* name) {
  std::lock_guard<std::mutex> lock(mutex);
  return settings.at(name);
}

Status cuInit(unsigned) {
  std::lock_guard<std::mutex> lock(mutex);
  settings["starts"]++;
  return SUCCESS;
}

Status cuDriverGetVersion(int* out) { return answer(out, emulator_get("driver_version")); }
Status cuDeviceGetCount(int* out) { return answer(out, emulator_get("devices")); }
Status cuDeviceGet(int* out, int ordinal) { return answer(out, ordinal); }
Status cuDeviceTotalMem_v2(size_t* out, int) { return answer(out, emulator_get("memory")); }

Status cuDeviceGetName(char* out, int size, int) {
  snprintf(out, size, "Kernel emulator");
  return SUCCESS;
}

Status cuDeviceGetAttribute(int* out, int attribute, int) {
  constexpr int COMPUTE_CAPABILITY_MAJOR = 75;
  return answer(out, attribute == COMPUTE_CAPABILITY_MAJOR ? emulator_get("compute_major") : 0);
}

Status cuDevicePrimaryCtxRetain(uintptr_t* out, int ordinal) { return answer(out, ordinal + 1); }
Status cuCtxPushCurrent_v2(uintptr_t context) { return answer(&current_context, context); }
Status cuCtxPopCurrent_v2(void**) { return SUCCESS; }
Status cuModuleLoadData(uintptr_t* out, const void*) { return answer(out, 1); }
Status cuEventCreate(Event** out, unsigned) { return answer(out, new Event); }
Status cuMemHostGetDevicePointer_v2(void** out, void* host, unsigned) { return answer(out, host); }

Status cuMemHostRegister_v2(uintptr_t start, size_t size, unsigned) {
  std::lock_guard<std::mutex> lock(mutex);
  pinned[start] = size;
  return SUCCESS;
}

Status cuMemHostUnregister(uintptr_t start) {
  std::lock_guard<std::mutex> lock(mutex);
  return pinned.erase(start) ? SUCCESS : INVALID_VALUE;
}

Status cuStreamCreate(uintptr_t* out, unsigned) {
  std::lock_guard<std::mutex> lock(mutex);
  auto stream = std::make_shared<Stream>(false);
  streams[uintptr_t(stream.get())] = stream;
  return answer(out, stream.get());
}

Status cuStreamDestroy_v2(Stream* stream) {
  std::lock_guard<std::mutex> lock(mutex);
  stream->run_until(stream->end());
  streams.erase(uintptr_t(stream));
  return SUCCESS;
}

Status cuStreamSynchronize(uintptr_t stream) {
  return on_stream(stream, [](auto& stream) {
    stream->run_until(stream->end());
    return Status(sticky);
  });
}

Status cuEventDestroy_v2(Event* event) {
  delete event;
  return SUCCESS;
}

Status cuEventRecord(Event* event, uintptr_t stream) {
  return on_stream(stream, [&](auto& stream) { return answer(event, Event{stream, stream->end()}); });
}

Status cuEventSynchronize(Event* event) {
  return locked([&] {
    event->wait();
    return Status(sticky);
  });
}

// Answers in turn that the work is not done, and that it is.
Status cuEventQuery(Event* event) {
  thread_local bool is_ready = true;
  is_ready = !is_ready;
  return is_ready ? cuEventSynchronize(event) : NOT_READY;
}

Status cuStreamWaitEvent(uintptr_t stream, Event* event, unsigned) {
  return on_stream(stream, [&](auto& stream) {
    settings["event_waits"]++;
    return event ? queue(*stream, [recorded = *event] { recorded.wait(); }) : INVALID_HANDLE;
  });
}

Status cuPointerGetAttribute(void* out, int attribute, uintptr_t address) {
  enum { MEMORY_TYPE = 2, DEVICE_ORDINAL = 9, RANGE_START_ADDR = 11, RANGE_SIZE = 12 };
  constexpr unsigned ON_DEVICE = 2;
  return locked([&] {
    auto next = allocations.upper_bound(address);
    if (next == allocations.begin()) return INVALID_VALUE;
    auto [start, size] = *--next;
    if (address >= start + size) return INVALID_VALUE;
    switch (attribute) {
      case MEMORY_TYPE: return answer(static_cast<unsigned*>(out), ON_DEVICE);
      case DEVICE_ORDINAL: return answer(static_cast<int*>(out), ordinals[start]);
      case RANGE_START_ADDR: return answer(static_cast<uintptr_t*>(out), start);
      case RANGE_SIZE: return answer(static_cast<size_t*>(out), size);
      default: return INVALID_VALUE;
    }
  });
}

Status cuModuleGetFunction(Kernel** out, void*, const char* name) {
  auto found = kernels().find(name);
  return found == kernels().end() ? NOT_FOUND : answer(out, &found->second);
}

Status cuMemGetInfo_v2(size_t* free, size_t* total) {
  return locked([&] {
    *total = settings["memory"];
    return answer(free, std::max(0ll, settings["memory"] - settings["allocated"]));
  });
}

// As on a card, an allocation of over 1 MiB takes whole pages of 2 MiB.
static size_t taken_by(size_t size) { return size > (1 << 20) ? (((size - 1) >> 21) + 1) << 21 : size; }

Status cuMemAlloc_v2(uintptr_t* out, size_t size) {
  return locked([&] {
    long long allocated = settings["allocated"] + taken_by(size);
    if (settings["allocations_left"]-- == 0 || allocated > settings["memory"]) return OUT_OF_MEMORY;
    size_t usable = whole_pages(size);
    char* base = static_cast<char*>(
        mmap(nullptr, usable + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    if (base == MAP_FAILED || mprotect(base + PAGE, usable, PROT_READ | PROT_WRITE)) return OUT_OF_MEMORY;
    char* start = base + PAGE + usable - size;
    memset(start, 0xA5, size);
    allocations[uintptr_t(start)] = size;
    ordinals[uintptr_t(start)] = current_context - 1;
    settings["allocated"] = allocated;
    settings["peak_allocated"] = std::max(settings["peak_allocated"], allocated);
    return answer(out, start);
  });
}

Status cuMemFree_v2(uintptr_t start) {
  std::lock_guard<std::mutex> lock(mutex);
  // As on a card, freeing waits for the whole device.
  for (auto& [handle, stream] : streams) stream->run_until(stream->end());
  auto found = allocations.find(start);
  if (found == allocations.end()) return fail(INVALID_VALUE);
  munmap(reinterpret_cast<void*>(start / PAGE * PAGE - PAGE), whole_pages(found->second) + 2 * PAGE);
  settings["allocated"] -= taken_by(found->second);
  allocations.erase(found);
  ordinals.erase(start);
  return Status(sticky);
}

Status cuMemsetD8Async(uintptr_t to, unsigned char value, size_t size, uintptr_t stream) {
  return on_device_range(stream, to, size, [&](void* device) { return [=] { memset(device, value, size); }; });
}

Status cuMemcpyHtoDAsync_v2(uintptr_t to, const char* from, size_t size, uintptr_t stream) {
  return on_device_range(stream, to, size, [&](void* device) -> std::function<void()> {
    settings["uploaded"] += size;
    if (holds(pinned, uintptr_t(from), size)) return [=] { memcpy(device, from, size); };
    // The driver reads pageable memory before it returns.
    return [=, staged = std::string(from, size)] { memcpy(device, staged.data(), size); };
  });
}

Status cuMemcpyDtoHAsync_v2(void* to, uintptr_t from, size_t size, uintptr_t stream) {
  return on_device_range(stream, from, size, [&](void* device) { return [=] { memcpy(to, device, size); }; });
}

Status cuMemcpyDtoH_v2(void* to, uintptr_t from, size_t size) {
  return on_device_range(0, from, size, [&](void* device) {
    settings["fetched"] += size;
    return [=] { memcpy(to, device, size); };
  });
}

Status cuLaunchKernel(const Kernel* kernel, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned,
                      unsigned, unsigned, uintptr_t stream, const char** params, void**) {
  return on_stream(stream, [&](auto& stream) {
    settings["launches"]++;
    if (settings["launches_left"]-- == 0) return fail(LAUNCH_FAILED);
    std::vector<char> args(params[0], params[0] + kernel->args_size);
    return queue(*stream, [=]() mutable {
      if (!emulator::run_grid(kernel->entry, args.data(), blocks, threads)) fail(LAUNCH_FAILED);
    });
  });
}

}  // extern "C"
#pragma GCC visibility pop
