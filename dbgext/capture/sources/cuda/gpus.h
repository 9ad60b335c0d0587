// The GPUs that a process uses: it measures and copies tensors on their own streams, and collects the results.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <unordered_map>
#include <utility>

#include "driver.h"
#include "meter.h"

namespace dbgext::cuda {

struct Stream {
  int device = -1;  // -1 stands for the CPU
  void* handle = nullptr;
  uint64_t capture = 0;  // the id of the capture that it is in
  void* graph = nullptr;

  bool is_captured() const { return graph; }
};

// Pinned memory that copies arrive in. Its blocks are freed in the order in which they were taken.
class Staging {
  char* memory_ = nullptr;
  std::deque<std::pair<size_t, size_t>> blocks_;  // where each starts and ends

 public:
  static constexpr size_t capacity = 128 << 20;

  void allocate() {
    if (!memory_) check(driver().cuMemHostAlloc((void**)&memory_, capacity, memhostalloc_portable), "pinning memory");
  }

  // Returns null until there is room.
  char* take(size_t length) {
    size_t oldest = blocks_.empty() ? 0 : blocks_.front().first;
    size_t start = blocks_.empty() ? 0 : blocks_.back().second;
    bool has_wrapped = !blocks_.empty() && start <= oldest;
    if (!has_wrapped && start + length > capacity) {
      start = 0;
      has_wrapped = true;
    }
    if (has_wrapped && start + length > oldest) return nullptr;
    blocks_.emplace_back(start, start + length);
    return memory_ + start;
  }

  void free_oldest() { blocks_.pop_front(); }
};

class Gpus {
  struct Gpu {
    std::unique_ptr<Meter> meter;  // null if it did not work
    void* own_stream = nullptr;
    int architecture = 0;
    std::unordered_map<void*, int> stream_numbers;
  };
  std::map<int, Gpu> gpus_;
  std::unordered_map<uint64_t, std::deque<Measurement>> arrived_;  // by tag, one for each replay of a graph
  uint64_t tags_ = 0;
  size_t arrivals_ = 0;

  Gpu& opened(int device) {
    auto [found, is_new] = gpus_.try_emplace(device);
    Gpu& gpu = found->second;
    if (!is_new) return gpu;
    std::string failure;
    try {
      InContext inside(device);
      RelaxedCapture relaxed;
      gpu.architecture = Meter::architecture(device);
      check(driver().cuStreamCreate(&gpu.own_stream, stream_non_blocking), "making a stream");
      std::string image = meter_image(gpu.architecture);
      staging.allocate();
      gpu.meter = std::make_unique<Meter>(device, image);
    } catch (const std::exception& error) {
      failure = error.what();
    }
    on_opened(device, gpu.meter ? nullptr : failure.c_str());
    return gpu;
  }

 public:
  std::string (*meter_image)(int architecture) = nullptr;  // it throws if there is none
  void (*on_opened)(int device, const char* failure_of_its_meter) = nullptr;
  Staging staging;

  bool are_in_use() const { return !gpus_.empty(); }

  size_t count() const { return gpus_.size(); }

  Stream stream(int device, void* handle) {
    opened(device);
    InContext inside(device);
    Stream found{device, handle};
    int status = stream_capture_status_none;
    void* graph = nullptr;
    check(driver().cuStreamGetCaptureInfo_v2(handle, &status, &found.capture, &graph, nullptr, nullptr),
          "asking about a stream");
    if (status != stream_capture_status_none && status != stream_capture_status_active) {
      throw std::runtime_error("the program has ruined its capture");
    }
    if (status == stream_capture_status_active) found.graph = graph;
    return found;
  }

  int architecture(int device) { return opened(device).architecture; }

  // 0 is the default stream, and the others count up in the order of their first use.
  int number_of(const Stream& stream) {
    auto& numbers = opened(stream.device).stream_numbers;
    return stream.handle ? numbers.try_emplace(stream.handle, numbers.size() + 1).first->second : 0;
  }

  bool can_measure(int device, const Strided& tensor) { return opened(device).meter && Meter::takes(tensor); }

  // Queues the meter, and returns the tag that its result will have.
  uint64_t measure(const Strided& tensor, const Stream& stream) {
    opened(stream.device).meter->measure(tensor, stream.handle, tags_ + 1, stream.is_captured());
    return ++tags_;
  }

  // The copy has arrived once a later measurement on its stream has.
  void start_copy(char* to, const void* from, size_t length, const Stream& stream) {
    InContext inside(stream.device);
    check(driver().cuMemcpyDtoHAsync_v2(to, DeviceAddress(from), length, stream.handle), "copying from the GPU");
  }

  // Copies in either direction behind the stream's work, and waits for that.
  void copy(void* on_the_host, const void* on_the_gpu, size_t length, bool is_read, const Stream& stream) {
    if (stream.is_captured()) throw std::runtime_error("a stream that is being captured has no values");
    InContext inside(stream.device);
    RelaxedCapture relaxed;
    auto address = DeviceAddress(on_the_gpu);
    check(is_read ? driver().cuMemcpyDtoHAsync_v2(on_the_host, address, length, stream.handle)
                  : driver().cuMemcpyHtoDAsync_v2(address, on_the_host, length, stream.handle),
          "copying");
    check(driver().cuStreamSynchronize(stream.handle), "waiting for a copy");
  }

  // Takes in the results that have come, with no call into the driver.
  void collect() {
    uint64_t tag;
    Measurement result;
    for (auto& [device, gpu] : gpus_) {
      for (; gpu.meter && gpu.meter->take(tag, result); arrivals_++) arrived_[tag].push_back(result);
    }
  }

  size_t arrivals() const { return arrivals_; }

  bool has_arrived(uint64_t tag) const { return arrived_.contains(tag); }

  Measurement take(uint64_t tag) {
    auto found = arrived_.find(tag);
    Measurement oldest = found->second.front();
    found->second.pop_front();
    if (found->second.empty()) arrived_.erase(found);
    return oldest;
  }

  // Returns whether there were any.
  bool drop_unclaimed() { return !arrived_.empty() && !std::exchange(arrived_, {}).empty(); }

  // Throws if a kernel has failed, after which nothing more runs on its GPU.
  void check_health() {
    for (auto& [device, gpu] : gpus_) {
      if (!gpu.own_stream) continue;
      InContext inside(device);
      RelaxedCapture relaxed;
      int status = driver().cuStreamQuery(gpu.own_stream);
      if (status != error_not_ready) check(status, "the GPU");
    }
  }
};

template <class Value>
Value attribute_of(const void* address, int attribute) {
  Value value{};
  return driver().cuPointerGetAttribute(&value, attribute, DeviceAddress(address)) == success ? value : Value{};
}

// Returns the GPU that has an address, or -1.
inline int device_at(const void* address) {
  bool is_on_one = attribute_of<unsigned>(address, pointer_attribute_memory_type) == memorytype_device;
  return is_on_one ? attribute_of<int>(address, pointer_attribute_device_ordinal) : -1;
}

// Returns whether it is the host's memory, and the GPU can read it at the same address.
inline bool is_pinned(const void* address) {
  return attribute_of<unsigned>(address, pointer_attribute_memory_type) == memorytype_host &&
         attribute_of<const void*>(address, pointer_attribute_device_pointer) == address;
}

}  // namespace dbgext::cuda
