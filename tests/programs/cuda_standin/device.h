// The stand-in's devices: their memory, their streams, each a thread with a queue, and the rules of capture.
#pragma once
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "types.h"

using Work = std::function<void()>;

// The moment at which a stream has done `count` tasks.
struct Point {
  CUstream stream;
  uint64_t count;
};

struct Task {
  std::vector<Point> after;
  Work work;
};

// How many of each stream's captured nodes come before some point of a capture.
using Clock = std::map<CUstream, uint64_t>;

struct Capture {
  uint64_t id;
  CUstream origin;
  CUstreamCaptureMode mode;
  std::thread::id thread;
  CUgraph graph;
  std::map<CUstream, Clock> clocks = {};
  bool is_invalid = false;
};

struct CUctx_st {
  CUdevice device;
  int retained = 0;
  CUresult fault = CUDA_SUCCESS;
  std::vector<CUstream> streams = {};  // the legacy stream is the first
};

struct CUstream_st {
  CUcontext context;
  unsigned flags;
  uint64_t id;
  bool is_destroyed = false;
  std::deque<Task> tasks = {};
  uint64_t queued = 0, done = 0;
  std::shared_ptr<Capture> capture = {};

  bool is_legacy() const { return this == context->streams[0]; }
  bool is_blocking() const { return !(flags & CU_STREAM_NON_BLOCKING); }
  Point end() { return {this, queued}; }
};

// A replay runs the nodes in the order of their capture, which every dependency allows.
struct CUgraph_st {
  std::vector<Work> nodes;
};

namespace standin {

constexpr int kDevices = 2;
constexpr size_t kMemory = size_t(16) << 30;

struct Allocation {
  CUdeviceptr start;
  size_t size;
  CUcontext context;
  bool is_host;
  bool is_pooled = false;  // then it belongs to no context
};

// One lock guards all of it. It is never destroyed, since streams outlive main.
struct State {
  std::mutex mutex;
  std::condition_variable_any changed;
  pid_t pid = 0;
  CUctx_st contexts[kDevices] = {{0}, {1}};
  std::vector<std::shared_ptr<Capture>> captures;
  std::map<CUdeviceptr, Allocation> allocations;
  char* addresses = nullptr;  // what the program is given, and cannot read
  char* contents = nullptr;
  size_t used = 0;
  uint64_t last_id = 0, waits = 0, gate_openings = 0;
};

inline State& state = *new State;
inline thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
inline thread_local uint64_t thread_waits = 0;
inline thread_local CUstream running_stream = nullptr;

// Plain data, so that exit handlers can still call the driver.
inline thread_local struct {
  CUcontext items[64];
  int size;
} context_stack;

inline void require(bool condition, CUresult otherwise = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) throw otherwise;
}

inline CUcontext healthy(CUcontext context) {
  require(!context->fault, context->fault);
  return context;
}

inline CUcontext current_context() {
  require(context_stack.size, CUDA_ERROR_INVALID_CONTEXT);
  return healthy(context_stack.items[context_stack.size - 1]);
}

inline CUstream new_stream(CUcontext context, unsigned flags) {
  return context->streams.emplace_back(new CUstream_st{context, flags, ++state.last_id});
}

inline void initialise() {
  // An empty file, because a debugger can read anonymous memory whatever its protection.
  int empty = memfd_create("cuda-standin", MFD_CLOEXEC);
  state.addresses = (char*)mmap(nullptr, kMemory, PROT_NONE, MAP_SHARED, empty, 0);
  close(empty);
  state.contents = (char*)mmap(nullptr, kMemory, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(state.addresses != MAP_FAILED && state.contents != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  madvise(state.addresses, kMemory, MADV_DONTDUMP);
  madvise(state.contents, kMemory, MADV_DONTDUMP);
  for (CUctx_st& context : state.contexts) new_stream(&context, 0);
  state.pid = getpid();
}

inline bool is_on_device(CUdeviceptr address) { return address - CUdeviceptr(state.addresses) < kMemory; }

// Returns where the bytes of an address really are.
inline char* translate(CUdeviceptr address) {
  return is_on_device(address) ? state.contents + (address - CUdeviceptr(state.addresses)) : (char*)address;
}

// Returns the device or pinned allocation that holds all of a range, or null.
inline const Allocation* allocation_of(CUdeviceptr address, size_t size = 1) {
  auto next = state.allocations.upper_bound(address);
  if (next == state.allocations.begin()) return nullptr;
  const Allocation& found = std::prev(next)->second;
  return address + size <= found.start + found.size ? &found : nullptr;
}

inline bool is_reached(Point point) { return point.stream->done >= point.count; }

inline void serve(CUstream stream) {
  pthread_setname_np(pthread_self(), "cuda-stream");
  running_stream = stream;
  std::unique_lock lock(state.mutex);
  while (true) {
    state.changed.wait(lock, [&] { return !stream->tasks.empty(); });
    Task task = std::move(stream->tasks.front());
    stream->tasks.pop_front();
    for (Point point : task.after) state.changed.wait(lock, [&] { return is_reached(point); });
    bool runs = task.work && !stream->context->fault;
    lock.unlock();
    if (runs) task.work();
    task.work = nullptr;
    lock.lock();
    stream->done++;
    state.changed.notify_all();
  }
}

// Returns what the next task of a stream waits for: the legacy stream and the blocking ones wait for each other.
inline std::vector<Point> predecessors(CUstream stream) {
  std::vector<Point> points{stream->end()};
  if (!stream->is_blocking()) return points;
  for (CUstream other : stream->context->streams)
    if (other->is_blocking() && other->is_legacy() != stream->is_legacy()) points.push_back(other->end());
  return points;
}

// Queues work on a stream, or adds it to the stream's capture.
inline void enqueue(CUstream stream, Work work, std::vector<Point> after = {}) {
  if (Capture* capture = stream->capture.get()) {
    require(!capture->is_invalid, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    capture->graph->nodes.push_back(std::move(work));
    capture->clocks[stream][stream]++;
    return;
  }
  for (Point point : predecessors(stream)) after.push_back(point);
  stream->tasks.push_back({std::move(after), std::move(work)});
  if (!stream->queued++) std::thread(serve, stream).detach();
  state.changed.notify_all();
}

// Makes the host wait. It counts even if the work is done already, so that the count does not depend on timing.
inline void wait_for(CUcontext context, std::vector<Point> points) {
  state.waits++;
  thread_waits++;
  for (Point point : points) state.changed.wait(state.mutex, [&] { return context->fault || is_reached(point); });
  healthy(context);
}

inline void wait_for_all(CUcontext context) {
  std::vector<Point> points;
  for (CUstream stream : context->streams) points.push_back(stream->end());
  wait_for(context, points);
}

// Fails the call if it conflicts with any capture, and invalidates each such capture.
template <class Test>
void forbid(CUresult error, Test conflicts) {
  bool is_forbidden = false;
  for (auto& capture : state.captures)
    if (conflicts(*capture)) is_forbidden = capture->is_invalid = true;
  require(!is_forbidden, error);
}

// Applies the rule of cuThreadExchangeStreamCaptureMode to a call that is "potentially unsafe".
inline void unsafe_call() {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  forbid(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, [](Capture& capture) {
    if (capture.thread == std::this_thread::get_id()) return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
  });
}

inline bool holds_up_legacy(const Capture& capture, CUcontext context) {
  for (auto& [stream, clock] : capture.clocks)
    if (stream->context == context && stream->is_blocking()) return true;
  return false;
}

// Returns the stream that a handle means.
inline CUstream named(CUstream handle) {
  if (!handle || handle == CU_STREAM_LEGACY) return current_context()->streams[0];
  if (handle == CU_STREAM_PER_THREAD) {
    static thread_local CUstream own[kDevices];
    CUstream& stream = own[current_context()->device];
    return stream ? stream : stream = new_stream(current_context(), 0);
  }
  require(!handle->is_destroyed, CUDA_ERROR_INVALID_HANDLE);
  healthy(handle->context);
  return handle;
}

// Returns the stream that a handle means, for a call that queues work on it or waits for it.
inline CUstream used(CUstream handle) {
  CUstream stream = named(handle);
  if (stream->is_legacy())
    forbid(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, [&](Capture& each) { return holds_up_legacy(each, stream->context); });
  return stream;
}

// Returns the stream that a handle means, for a call that asks whether its work is done.
inline CUstream observed(CUstream handle) {
  CUstream stream = used(handle);
  forbid(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, [&](Capture& each) { return &each == stream->capture.get(); });
  unsafe_call();
  return stream;
}

}  // namespace standin
