// The calls into NVIDIA's driver. It needs no CUDA header, and never loads the driver into a program that lacks it.
#pragma once

#include <dlfcn.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace dbgext::cuda {

using DeviceAddress = unsigned long long;

// Each has the value of the name in cuda.h that is its own in capitals, behind CU_ or CUDA_.
constexpr int success = 0;
constexpr int error_not_ready = 600;
constexpr int device_attribute_multiprocessor_count = 16;
constexpr int device_attribute_compute_capability_major = 75;
constexpr int device_attribute_compute_capability_minor = 76;
constexpr int pointer_attribute_memory_type = 2;
constexpr int pointer_attribute_device_pointer = 3;
constexpr int pointer_attribute_device_ordinal = 9;
constexpr unsigned memorytype_host = 1;
constexpr unsigned memorytype_device = 2;
constexpr int stream_capture_status_none = 0;
constexpr int stream_capture_status_active = 1;
constexpr int stream_capture_mode_relaxed = 2;
constexpr unsigned stream_non_blocking = 1;
constexpr unsigned memhostalloc_portable = 1;
constexpr unsigned memhostalloc_devicemap = 2;

// Every handle is a void*, and every enumeration an int. Each call returns a status.
#define DBGEXT_CUDA_CALLS(CALL)                                                                                      \
  CALL(cuGetErrorName, int status, const char** name)                                                                \
  CALL(cuDeviceGetAttribute, int* value, int attribute, int device)                                                  \
  CALL(cuDevicePrimaryCtxRetain, void** context, int device)                                                         \
  CALL(cuCtxGetCurrent, void** context)                                                                              \
  CALL(cuCtxGetDevice, int* device)                                                                                  \
  CALL(cuCtxPushCurrent_v2, void* context)                                                                           \
  CALL(cuCtxPopCurrent_v2, void** context)                                                                           \
  CALL(cuThreadExchangeStreamCaptureMode, int* mode)                                                                 \
  CALL(cuStreamCreate, void** stream, unsigned flags)                                                                \
  CALL(cuStreamDestroy_v2, void* stream)                                                                             \
  CALL(cuStreamQuery, void* stream)                                                                                  \
  CALL(cuStreamSynchronize, void* stream)                                                                            \
  CALL(cuStreamGetCaptureInfo_v2, void* stream, int* status, uint64_t* id, void** graph, void* const** dependencies, \
       size_t* dependency_count)                                                                                     \
  CALL(cuMemAlloc_v2, DeviceAddress* address, size_t bytes)                                                          \
  CALL(cuMemHostAlloc, void** address, size_t bytes, unsigned flags)                                                 \
  CALL(cuMemsetD8Async, DeviceAddress to, unsigned char value, size_t bytes, void* stream)                           \
  CALL(cuMemcpyDtoHAsync_v2, void* to, DeviceAddress from, size_t bytes, void* stream)                               \
  CALL(cuMemcpyHtoDAsync_v2, DeviceAddress to, const void* from, size_t bytes, void* stream)                         \
  CALL(cuPointerGetAttribute, void* value, int attribute, DeviceAddress address)                                     \
  CALL(cuModuleLoadData, void** module, const void* image)                                                           \
  CALL(cuModuleGetFunction, void** function, void* module, const char* name)                                         \
  CALL(cuLaunchKernel, void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,          \
       unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream, void** parameters, void** extra)     \
  CALL(cuFuncGetName, const char** name, void* function)                                                             \
  CALL(cuFuncGetParamInfo, void* function, size_t index, size_t* offset, size_t* bytes)                              \
  CALL(cuKernelGetName, const char** name, void* kernel)                                                             \
  CALL(cuKernelGetParamInfo, void* kernel, size_t index, size_t* offset, size_t* bytes)

// A call that this driver lacks is null.
struct Driver {
  void* library;
#define DBGEXT_CUDA_MEMBER(name, ...) \
  int (*name)(__VA_ARGS__) = reinterpret_cast<int (*)(__VA_ARGS__)>(dlsym(library, #name));
  DBGEXT_CUDA_CALLS(DBGEXT_CUDA_MEMBER)
#undef DBGEXT_CUDA_MEMBER
};

// Throws for as long as the program has not loaded the driver.
inline const Driver& driver() {
  static Driver found = [] {
    void* library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (!library) throw std::runtime_error("the program has not loaded libcuda.so.1");
    return Driver{library};
  }();
  return found;
}

inline void check(int status, const char* what) {
  if (status == success) return;
  const char* name = nullptr;
  driver().cuGetErrorName(status, &name);
  throw std::runtime_error(std::string(what) + " failed with " + (name ? name : "error " + std::to_string(status)));
}

// Returns the context that CUDA's runtime uses for a device. It is retained for good.
inline void* primary_context(int device) {
  constexpr unsigned most_devices = 256;
  static std::atomic<void*> retained[most_devices];
  if (unsigned(device) >= most_devices) throw std::runtime_error("there is no GPU " + std::to_string(device));
  void* context = retained[device];
  if (!context) {
    check(driver().cuDevicePrimaryCtxRetain(&context, device), "opening the GPU");
    retained[device] = context;
  }
  return context;
}

// Makes a device's primary context the thread's current one.
class InContext {
  bool is_pushed_;

 public:
  explicit InContext(int device) {
    void* wanted = primary_context(device);
    void* current = nullptr;
    check(driver().cuCtxGetCurrent(&current), "finding the current GPU");
    is_pushed_ = current != wanted;
    if (is_pushed_) check(driver().cuCtxPushCurrent_v2(wanted), "choosing the GPU");
  }
  InContext(const InContext&) = delete;
  ~InContext() {
    void* popped;
    if (is_pushed_) driver().cuCtxPopCurrent_v2(&popped);
  }
};

// Lets the thread allocate, and wait on streams that are not being captured, without ruining a graph's capture.
class RelaxedCapture {
  int mode_ = stream_capture_mode_relaxed;

 public:
  RelaxedCapture() { check(driver().cuThreadExchangeStreamCaptureMode(&mode_), "setting the mode of capture"); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
};

}  // namespace dbgext::cuda
