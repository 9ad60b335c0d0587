// What cudart and c10_cuda are to PyTorch: the driver's functions, devices, streams, events and allocators.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ParallelGuard.h>
#include <dlfcn.h>

#include <atomic>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <sstream>

#include "types.h"

namespace standin {

constexpr int kDevices = 2;

// Returns a function of the driver. Like cudart, this finds all of them at its first use, through cuGetProcAddress.
inline void* driver_function(const std::string& name) {
  static auto& functions = *[] {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    TORCH_CHECK(library, dlerror());
    auto find = (CUresult(*)(const char*, void**, int, uint64_t, void*))dlsym(library, "cuGetProcAddress_v2");
    find("cuGetProcAddress", (void**)&find, 12000, 0, nullptr);
    std::istringstream names(
        "cuInit cuGetErrorName cuDevicePrimaryCtxRetain cuDevicePrimaryCtxGetState cuCtxGetCurrent cuCtxSetCurrent "
        "cuCtxSynchronize cuMemAlloc cuMemHostAlloc cuMemcpyHtoDAsync cuMemcpyDtoHAsync cuMemcpyDtoDAsync "
        "cuPointerGetAttribute cuStreamCreate cuStreamQuery cuStreamSynchronize cuStreamWaitEvent cuEventCreate "
        "cuEventDestroy cuEventRecord cuEventQuery cuEventSynchronize cuEventElapsedTime cuModuleLoadData "
        "cuModuleGetFunction cuFuncGetParamInfo cuLaunchKernel cuThreadExchangeStreamCaptureMode cuStreamBeginCapture "
        "cuStreamIsCapturing cuStreamGetCaptureInfo cuStreamEndCapture cuGraphGetNodes cuGraphInstantiateWithFlags "
        "cuGraphLaunch cuGraphDestroy cuGraphExecDestroy");
    auto found = new std::map<std::string, void*>;
    for (std::string each; names >> each;) find(each.c_str(), &(*found)[each], 12000, 0, nullptr);
    for (auto aid : {"standin_translate", "standin_fail_kernel"}) (*found)[aid] = dlsym(library, aid);
    ((CUresult(*)(unsigned))found->at("cuInit"))(0);
    return found;
  }();
  return functions.at(name);
}

template <class Result = CUresult, class... Arguments>
Result unchecked(const char* name, Arguments... arguments) {
  return ((Result(*)(Arguments...))driver_function(name))(arguments...);
}

// Returns whether the work that a call asked about is done, and throws any error.
inline bool check(const char* name, CUresult result) {
  const char* error = nullptr;
  if (result) unchecked("cuGetErrorName", result, &error);
  TORCH_CHECK(!result || result == CUDA_ERROR_NOT_READY, "CUDA error: ", error, " in ", name);
  return !result;
}

inline std::atomic<CUcontext> contexts[kDevices];

inline void set_device(int device) {
  TORCH_CHECK(device >= 0 && device < kDevices, "CUDA error: invalid device ordinal");
  CUcontext context = contexts[device];
  if (!context) check("cuDevicePrimaryCtxRetain", unchecked("cuDevicePrimaryCtxRetain", &context, device));
  unchecked("cuCtxSetCurrent", contexts[device] = context);
}

inline CUcontext current_context() {
  CUcontext context = nullptr;
  unchecked("cuCtxGetCurrent", &context);
  return context;
}

inline c10::DeviceIndex current_device() {
  CUcontext context = current_context();
  return context && context == contexts[1];
}

// A thread has no context until its first call that needs one.
inline void bind_context() {
  if (!current_context()) set_device(0);
}

template <class... Arguments>
bool cuda(const char* name, Arguments... arguments) {
  bind_context();
  return check(name, unchecked(name, arguments...));
}

// Lets this thread allocate during a capture.
struct RelaxedCapture {
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  RelaxedCapture() { unchecked("cuThreadExchangeStreamCaptureMode", &mode); }
  ~RelaxedCapture() { unchecked("cuThreadExchangeStreamCaptureMode", &mode); }
};

// A c10::Stream's id is the driver's handle, so the default stream is the legacy one.
inline thread_local CUstream current_streams[kDevices];

inline CUstream current_stream() { return current_streams[current_device()]; }

inline CUfunction kernel_named(const std::string& name) {
  static thread_local std::map<std::pair<int, std::string>, CUfunction> loaded;
  CUfunction& function = loaded[{current_device(), name}];
  if (!function) {
    RelaxedCapture relaxed;
    CUmodule module;
    cuda("cuModuleLoadData", &module, "");
    cuda("cuModuleGetFunction", &function, module, name.c_str());
  }
  return function;
}

// Hands out pieces of large segments. A freed block is reused at once, on its stream and within its capture's pool.
class CachingAllocator : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    c10::Device device(c10::kCUDA, current_device());
    if (!size) return {nullptr, nullptr, release, device};
    size = (size + 511) / 512 * 512;
    CUstreamCaptureStatus status;
    uint64_t capture = 0;
    if (captures_underway)
      cuda("cuStreamGetCaptureInfo", current_stream(), &status, &capture, nullptr, nullptr, nullptr);
    std::unique_lock lock(mutex_);
    Pool& pool = pools_[{device.index(), current_stream(), capture}];
    std::vector<CUdeviceptr>& unused = pool.unused[size];
    if (unused.empty()) unused.push_back(carve(pool, size));
    void* address = (void*)unused.back();
    unused.pop_back();
    homes_[address] = &unused;
    return {address, address, release, device};
  }

  // Keeps a block that another stream uses from being reused.
  void retire(void* address) {
    std::lock_guard lock(mutex_);
    homes_.erase(address);
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    cuda("cuMemcpyDtoDAsync", to, from, size, current_stream());
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  static CachingAllocator& instance() {
    static auto* allocator = new CachingAllocator;
    return *allocator;
  }

  std::atomic<int> captures_underway = 0;

 private:
  struct Pool {
    CUdeviceptr next = 0;
    size_t left = 0;
    std::map<size_t, std::vector<CUdeviceptr>> unused;
  };

  static CUdeviceptr carve(Pool& pool, size_t size) {
    if (size > pool.left) {
      RelaxedCapture relaxed;
      size_t segment = std::max<size_t>(size, 2 << 20);
      cuda("cuMemAlloc", &pool.next, segment);
      pool.left = segment;
    }
    pool.left -= size;
    return std::exchange(pool.next, pool.next + size);
  }

  static void release(void* address) {
    std::lock_guard lock(instance().mutex_);
    if (auto home = instance().homes_.extract(address)) home.mapped()->push_back(CUdeviceptr(address));
  }

  std::mutex mutex_;
  std::map<std::tuple<int, CUstream, uint64_t>, Pool> pools_;
  std::map<void*, std::vector<CUdeviceptr>*> homes_;
};

// Never frees, since a queued copy may still use a block.
struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    RelaxedCapture relaxed;
    void* address = nullptr;
    if (size) cuda("cuMemHostAlloc", &address, size, 0u);
    return {address, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};

struct Guard : c10::impl::DeviceGuardImplInterface {
  // Makes a device current for a scope.
  struct On {
    c10::Device before;
    explicit On(c10::Device device) : before(Guard().exchangeDevice(device)) {}
    ~On() { Guard().setDevice(before); }
  };

  static CUstream handle(const c10::Stream& stream) { return CUstream(stream.id()); }
  static c10::DeviceIndex index(c10::Device device) { return device.has_index() ? device.index() : current_device(); }
  static c10::Stream wrapped(c10::Device device, CUstream stream) {
    return c10::Stream(c10::Stream::UNSAFE, {c10::kCUDA, index(device)}, c10::StreamId(stream));
  }

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return {c10::kCUDA, current_device()}; }
  void setDevice(c10::Device device) const override {
    if (index(device) != current_device()) set_device(device.index());
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override { setDevice(device); }
  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device before = getDevice();
    setDevice(device);
    return before;
  }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    On on({c10::kCUDA, device});
    cuda("cuCtxSynchronize");
  }

  c10::Stream getStream(c10::Device device) const override { return wrapped(device, current_streams[index(device)]); }
  c10::Stream getDefaultStream(c10::Device device) const override { return wrapped(device, nullptr); }
  c10::Stream getNewStream(c10::Device device, int) const override {
    On on(device);
    CUstream stream;
    cuda("cuStreamCreate", &stream, unsigned(CU_STREAM_NON_BLOCKING));
    return wrapped(device, stream);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return wrapped(stream.device(), std::exchange(current_streams[stream.device_index()], handle(stream)));
  }
  void* getStreamNativeHandle(c10::Stream stream) const override { return handle(stream); }
  bool queryStream(const c10::Stream& stream) const override {
    On on(stream.device());
    return cuda("cuStreamQuery", handle(stream));
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    On on(stream.device());
    cuda("cuStreamSynchronize", handle(stream));
  }
  bool isStreamCapturing(const c10::Stream& stream) const override {
    CUstreamCaptureStatus status;
    cuda("cuStreamIsCapturing", handle(stream), &status);
    return status != CU_STREAM_CAPTURE_STATUS_NONE;
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream&) const override {
    CachingAllocator::instance().retire(data.get());
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    On on(stream.device());
    if (!*event) cuda("cuEventCreate", event, 0u);
    cuda("cuEventRecord", *event, handle(stream));
  }
  void block(void* event, const c10::Stream& stream) const override {
    On on(stream.device());
    if (event) cuda("cuStreamWaitEvent", handle(stream), event, 0u);
  }
  bool queryEvent(void* event) const override { return !event || cuda("cuEventQuery", event); }
  void synchronizeEvent(void* event) const override {
    if (event) cuda("cuEventSynchronize", event);
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    float milliseconds;
    TORCH_CHECK(cuda("cuEventElapsedTime", &milliseconds, start, end), "Both events must be completed");
    return milliseconds;
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { unchecked("cuEventDestroy", event); }
};

inline auto* generators = new at::Generator[kDevices];

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  int getNumGPUs() const override { return kDevices; }
  c10::DeviceIndex deviceCount() const override { return kDevices; }
  c10::DeviceIndex current_device() const override { return standin::current_device(); }
  c10::DeviceIndex getCurrentDevice() const override { return standin::current_device(); }
  bool hasPrimaryContext(c10::DeviceIndex device) const override { return contexts[device]; }
  void deviceSynchronize(c10::DeviceIndex device) const override { Guard().synchronizeDevice(device); }
  c10::Allocator* getCUDADeviceAllocator() const override { return &CachingAllocator::instance(); }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    static auto* allocator = new PinnedAllocator;
    return allocator;
  }
  bool isPinnedPtr(const void* address) const override {
    unsigned type = 0;
    unchecked("cuPointerGetAttribute", &type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address);
    return type == CU_MEMORYTYPE_HOST;
  }
  // The CPU's kernels draw the numbers, but not from the CPU's own sequence.
  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return generators[Guard::index({c10::kCUDA, device})];
  }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::detail::createCPUGenerator(); }
};

// Makes a stream wait for what is queued on another.
inline void follow(const c10::Stream& stream, const c10::Stream& other) {
  void* event = nullptr;
  Guard().record(&event, other, 0, {});
  Guard().block(event, stream);
  Guard().destroyEvent(event, 0);
}

// Marks the CPU's operators as a device's work: a recorder ignores a thread that has a ParallelGuard.
struct Unseen {
  c10::ParallelGuard parallel{true};
  at::AutoDispatchBelowADInplaceOrView plain;
};

// Host code that runs as a kernel. One that may be in a graph is never freed.
struct Job {
  std::function<void()> work;
  bool may_be_captured;
};

inline std::shared_mutex running;
inline bool has_stopped = false;

inline void launch_job(const char* kernel, std::function<void()> work) {
  Job* job = new Job{std::move(work), CachingAllocator::instance().captures_underway > 0};
  void* parameters[] = {&job};
  cuda("cuLaunchKernel", kernel_named(kernel), 1u, 1u, 1u, 1u, 1u, 1u, 0u, current_stream(), parameters, nullptr);
}

// Runs a job on its stream's thread. An exception is a failed assertion on the device.
inline void run_job(void** parameters) {
  Job* job = *static_cast<Job**>(parameters[0]);
  std::shared_lock lock(running);
  if (has_stopped) return;
  try {
    Unseen unseen;
    job->work();
  } catch (const std::exception& error) {
    fprintf(stderr, "a kernel failed: %.*s\n", int(strcspn(error.what(), "\n")), error.what());
    unchecked<void>("standin_fail_kernel");
  }
  if (!job->may_be_captured) delete job;
}

}  // namespace standin
