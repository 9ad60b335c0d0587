// Queues the kernels of meter.cu behind the program's own work, and reads their results later.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "driver.h"
#include "meter_format.h"
#include "meter_trial.h"

namespace dbgext::cuda {

// One for each device. The caller serialises all calls.
// Its memory is never freed: that would wait for the device, and a graph may still hold its kernels.
class Meter {
 public:
  // The caller keeps fewer results than this outstanding.
  static constexpr size_t ring_size = kernel::ring_size;

  // Returns a number such as 90.
  static int architecture(int device) {
    return 10 * attribute(device_attribute_compute_capability_major, device) +
           attribute(device_attribute_compute_capability_minor, device);
  }

  static bool takes(const Strided& tensor) { return layout_of(tensor).has_value(); }

  // `image` is what compile.py made. Throws if it cannot be loaded, or does not measure as the CPU does.
  // It waits only on a stream of its own, and leaves any capture undisturbed.
  Meter(int device, std::string_view image) : device_(device) {
    InContext context(device);
    RelaxedCapture relaxed;
    load_kernels(std::string(image));
    OwnStream stream;
    allocate(stream.handle);
    check_itself(stream.handle);
  }
  Meter(const Meter&) = delete;

  // Launches one kernel, and never waits. A captured one reports under its tag at every replay.
  void measure(const Strided& tensor, void* stream, uint64_t tag, bool is_captured) {
    const auto layout = layout_of(tensor);
    if (!layout) throw std::runtime_error("the meter cannot read a tensor of this type or layout");
    const bool is_small = layout->count <= sketch_size;
    const uint64_t bytes = layout->count * element_types[int(tensor.element)].stored_bytes;
    const unsigned blocks = std::clamp<uint64_t>((bytes + bytes_per_block - 1) / bytes_per_block, 1, most_blocks_);
    InContext context(device_);
    const unsigned claim = blocks == 1 ? no_claim : new_claim(is_captured);
    kernel::Job job = {*layout, {tag, layout->count, unsigned(tensor.element), claim}, workspace_};
    void* parameters[] = {&job};
    void* function = is_small ? small_kernel_ : kernels_[int(tensor.element)];
    const int status =
        driver().cuLaunchKernel(function, blocks, 1, 1, kernel::threads, 1, 1, 0, stream, parameters, nullptr);
    if (status != success) release(claim);
    check(status, "launching the meter");
  }

  // Gives the next result, in the order in which the kernels ended. It makes no CUDA call.
  // A result may be held up, for microseconds, by one that another stream is still writing.
  bool take(uint64_t& tag, Measurement& result) {
    if (number_at(taken_) <= taken_) return false;
    const kernel::Result next = workspace_.ring[taken_ % ring_size];
    std::atomic_thread_fence(std::memory_order_acquire);
    if (number_at(taken_) != taken_ + 1 || number_at(taken_ - 1) > taken_) {
      throw std::runtime_error("the GPU's measurements came faster than they were read");
    }
    taken_++;
    release(next.label.claim);
    tag = next.label.tag;
    result = measurement_of(next);
    return true;
  }

 private:
  // A second page for each warp takes less time than a second block, whose totals must be exchanged.
  static constexpr uint64_t bytes_per_block = 2 * kernel::warps * kernel::page_bytes;
  // Claims below `ring_size` are used again once their result is taken. A captured launch keeps its own for good.
  static constexpr unsigned no_claim = ring_size, claim_count = 1 << 21;

  struct OwnStream {
    void* handle;
    OwnStream() { check(driver().cuStreamCreate(&handle, stream_non_blocking), "making a stream"); }
    ~OwnStream() { driver().cuStreamDestroy_v2(handle); }
  };

  int device_;
  unsigned most_blocks_;
  void* small_kernel_;
  void* kernels_[std::size(element_types)] = {};
  kernel::Workspace workspace_;
  std::vector<unsigned> free_claims_;
  unsigned last_captured_claim_ = no_claim;
  uint64_t taken_ = 0;

  static int attribute(int which, int device) {
    int value;
    check(driver().cuDeviceGetAttribute(&value, which, device), "asking what the GPU is");
    return value;
  }

  template <class T>
  static T* on_device(size_t count, void* stream) {
    DeviceAddress address;
    check(driver().cuMemAlloc_v2(&address, count * sizeof(T)), "allocating the meter's memory on the GPU");
    check(driver().cuMemsetD8Async(address, 0, count * sizeof(T), stream), "clearing the meter's memory");
    return reinterpret_cast<T*>(address);
  }

  uint64_t number_at(uint64_t place) const {
    return __atomic_load_n(&workspace_.ring[place % ring_size].number, __ATOMIC_ACQUIRE);
  }

  unsigned new_claim(bool is_captured) {
    if (is_captured) {
      if (last_captured_claim_ + 1 == claim_count)
        throw std::runtime_error("graphs have captured too many measurements");
      return ++last_captured_claim_;
    }
    if (free_claims_.empty()) throw std::runtime_error("too many measurements are queued on the GPU");
    const unsigned claim = free_claims_.back();
    free_claims_.pop_back();
    return claim;
  }

  void release(unsigned claim) {
    if (claim < no_claim) free_claims_.push_back(claim);
  }

  void load_kernels(const std::string& aligned_image) {
    void* module;
    check(driver().cuModuleLoadData(&module, aligned_image.data()), "loading the meter");
    auto find = [&](const std::string& name) {
      void* function;
      check(driver().cuModuleGetFunction(&function, module, ("dbgext_meter_" + name).c_str()),
            "finding the meter's kernel");
      return function;
    };
    small_kernel_ = find("small");
    for (size_t element = 1; element < std::size(kernels_); element++)
      kernels_[element] = find(element_types[element].name);
  }

  void allocate(void* stream) {
    const int processors = attribute(device_attribute_multiprocessor_count, device_);
    most_blocks_ = std::min(processors * kernel::blocks_per_processor, kernel::team_size * kernel::team_size);
    workspace_.counters = on_device<kernel::Counters>(1, stream);
    workspace_.claims = on_device<kernel::u32>(claim_count, stream);
    workspace_.slot_words = (most_blocks_ + kernel::team_size) * kernel::total_count;
    workspace_.slots = on_device<kernel::u64>(kernel::slot_count * workspace_.slot_words, stream);
    // Addresses are unified, so the device reaches this by the same pointer.
    void* ring;
    const size_t bytes = ring_size * sizeof(kernel::Result);
    check(driver().cuMemHostAlloc(&ring, bytes, memhostalloc_portable | memhostalloc_devicemap),
          "allocating pinned memory");
    workspace_.ring = static_cast<kernel::Result*>(std::memset(ring, 0, bytes));
    for (unsigned claim = no_claim; claim--;) free_claims_.push_back(claim);
  }

  void check_itself(void* stream) {
    const size_t most_bytes = (std::min<size_t>(most_blocks_, kernel::team_size) + 2) * bytes_per_block;
    std::vector<char> values(most_bytes);
    const char* copy = on_device<char>(most_bytes, stream);
    for (size_t n = 1; n < std::size(element_types); n++) {
      const Element element = Element(n);
      const ElementType& type = element_types[n];
      // The blocks exchange totals in the same way for every type, so only one needs several teams of them.
      const int64_t count = (element == Element::BF16 ? most_bytes : 2 * bytes_per_block) / type.stored_bytes;
      fill_trial(values.data(), count, type);
      check(driver().cuMemcpyHtoDAsync_v2(DeviceAddress(copy), values.data(), count * type.bytes, stream),
            "copying to the GPU");
      const auto views = trial_views(count);
      for (const TrialView& view : views) measure(view.of(copy, element), stream, n, false);
      check(driver().cuStreamSynchronize(stream), "trying the meter");
      for (const TrialView& view : views) {
        uint64_t tag;
        Measurement result;
        if (!take(tag, result) || tag != n) throw std::runtime_error("the meter gave no result in its trial");
        if (const char* what = disagreement(result, dbgext::measure(view.of(values.data(), element)), type)) {
          throw std::runtime_error(std::string("the GPU and the CPU disagree on the ") + what +
                                   " of a trial tensor of " + type.name);
        }
      }
    }
  }
};

}  // namespace dbgext::cuda
