// PyTorch's current CUDA stream, through a C function that needs none of CUDA's headers.
#pragma once

#include <c10/core/DeviceType.h>
#include <dlfcn.h>

#include <cstdint>
#include <stdexcept>

namespace dbgext {

using StreamGetter = int32_t (*)(int32_t device, void** stream);

inline StreamGetter stream_getter() {
  static auto getter = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    bool has_a_driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    return StreamGetter(library && has_a_driver ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr);
  }();
  return getter;
}

// For a device that has a storage. PyTorch for AMD calls its devices CUDA too.
inline bool is_nvidias(c10::DeviceType type) { return type == c10::kCUDA && stream_getter(); }

inline void* current_stream(int device) {
  void* stream = nullptr;
  if (stream_getter()(device, &stream)) throw std::runtime_error("PyTorch has no stream for a GPU");
  return stream;
}

}  // namespace dbgext
