// A stand-in for CUDA's driver, libcuda.so.1. Functions whose names start with standin_ are aids for tests.
//
// A kernel NAME is `extern "C" void NAME(unsigned blocks, unsigned threads, void** parameters)`, beside
// `extern "C" const size_t NAME_parameters[]`, whose sizes end with 0, in a library of $STANDIN_KERNELS.
#include <dlfcn.h>

#include <algorithm>
#include <cstring>

#include "device.h"

using namespace standin;
using Time = std::chrono::steady_clock;

struct CUevent_st {
  CUcontext context;
  unsigned flags;
  std::vector<Point> points = {};
  std::shared_ptr<Time::time_point> time = {};
  std::shared_ptr<Capture> capture = {};
  Clock clock = {};
};

struct CUmod_st {
  CUcontext context;
};

// Without a context it is a CUkernel, which cuLaunchKernel takes too, but cuFuncGetName does not.
struct CUfunc_st {
  CUcontext context;
  std::string name;
  void (*run)(unsigned, unsigned, void**);
  std::vector<size_t> offsets = {}, sizes = {};
};

struct CUgraphExec_st {
  std::vector<Work> nodes;
};

namespace {

auto& exported = *new std::map<std::string, void*>;

// Runs a call under the lock and returns what it throws. As with the real driver, a forked child cannot use it.
template <class Body>
CUresult call(Body body) {
  if (state.pid != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
  std::lock_guard lock(state.mutex);
  try {
    body();
  } catch (CUresult error) {
    return error;
  }
  return CUDA_SUCCESS;
}

template <class T>
void store(T* where, std::type_identity_t<T> value) {
  if (where) *where = value;
}

CUcontext primary(CUdevice device) {
  require(device >= 0 && device < kDevices, CUDA_ERROR_INVALID_DEVICE);
  return &state.contexts[device];
}

void push_context(CUcontext context) {
  require(context && context_stack.size < int(std::size(context_stack.items)));
  context_stack.items[context_stack.size++] = context;
}

void add_allocation(void* start, size_t size, bool is_host) {
  state.allocations[CUdeviceptr(start)] = {CUdeviceptr(start), size, current_context(), is_host};
}

// Waits for the device, as freeing does, and returns the size of the allocation that is now forgotten.
size_t remove_allocation(CUdeviceptr start, bool is_host) {
  CUcontext context = current_context();
  unsafe_call();
  const Allocation* found = allocation_of(start);
  require(found && found->start == start && found->is_host == is_host);
  size_t size = found->size;
  if (!getenv("STANDIN_FREE_DOES_NOT_WAIT")) wait_for_all(context);  // cuda.h says only that it may wait
  state.allocations.erase(start);
  return size;
}

enum Side { Host, Device, Either };

// Returns whether a side of a copy is pageable memory.
bool check_side(CUdeviceptr address, size_t size, Side side) {
  bool is_known = allocation_of(address, size);
  require(is_on_device(address) ? is_known && side != Host : address && (is_known || side != Device));
  return !is_known;
}

CUresult copy(CUdeviceptr to, Side to_side, CUdeviceptr from, Side from_side, size_t size, CUstream handle,
              bool is_async) {
  return call([&] {
    current_context();
    CUstream stream = used(handle);
    if (!size) return;
    bool to_pageable = check_side(to, size, to_side);
    bool from_pageable = check_side(from, size, from_side);
    bool waits = is_async ? to_pageable && !stream->capture : !is_on_device(to) || !is_on_device(from);
    if (waits) unsafe_call();
    if (from_pageable && !waits && !stream->capture)
      enqueue(stream, [to, staged = std::string((char*)from, size)] { staged.copy(translate(to), staged.size()); });
    else
      enqueue(stream, [=] { memmove(translate(to), translate(from), size); });
    if (waits) wait_for(stream->context, {stream->end()});
  });
}

// Even the forms without a stream return before device memory is set.
template <class T>
CUresult fill(CUdeviceptr to, T value, size_t count, CUstream handle) {
  return call([&] {
    current_context();
    CUstream stream = used(handle);
    if (!count) return;
    require(allocation_of(to, count * sizeof(T)) && to % sizeof(T) == 0);
    enqueue(stream, [=] { std::fill_n((T*)translate(to), count, value); });
  });
}

// Called without the lock, since loading a library runs its constructors.
CUfunction find_kernel(const std::string& name) {
  std::string paths = getenv("STANDIN_KERNELS") ?: "";
  char* rest = paths.data();
  while (char* path = strsep(&rest, ":")) {
    void* library = *path ? dlopen(path, RTLD_NOW) : nullptr;
    auto sizes = library ? (const size_t*)dlsym(library, (name + "_parameters").c_str()) : nullptr;
    if (!sizes) continue;
    auto function = new CUfunc_st{nullptr, name, (decltype(CUfunc_st::run))dlsym(library, name.c_str())};
    for (size_t end = 0; *sizes; end += *sizes++) {
      size_t alignment = std::min<size_t>(*sizes & -*sizes, 8);
      end = (end + alignment - 1) / alignment * alignment;
      function->offsets.push_back(end);
      function->sizes.push_back(*sizes);
    }
    return function;
  }
  return nullptr;
}

CUresult name_of(CUfunction function, bool is_kernel, const char** name) {
  return call([&] {
    require(function && !function->context == is_kernel, CUDA_ERROR_INVALID_HANDLE);
    *name = function->name.c_str();
  });
}

CUresult parameter_of(CUfunction function, bool is_kernel, size_t index, size_t* offset, size_t* size) {
  return call([&] {
    require(function && !function->context == is_kernel, CUDA_ERROR_INVALID_HANDLE);
    require(index < function->sizes.size());
    store(offset, function->offsets[index]);
    store(size, function->sizes[index]);
  });
}

// Copies a launch's parameters, with each word that points into device memory translated.
std::vector<uint64_t> packed(CUfunction function, void** parameters, void** extra) {
  if (function->sizes.empty()) return {};
  require(!parameters != !extra);
  char* buffer = nullptr;
  for (; extra && *extra; extra += 2)
    if (*extra == CU_LAUNCH_PARAM_BUFFER_POINTER) buffer = (char*)extra[1];
  require(parameters || buffer);
  std::vector<uint64_t> words((function->offsets.back() + function->sizes.back() + 7) / 8);
  for (size_t index = 0; index < function->sizes.size(); index++) {
    size_t offset = function->offsets[index];
    memcpy((char*)words.data() + offset, buffer ? buffer + offset : parameters[index], function->sizes[index]);
  }
  for (uint64_t& word : words) word = uint64_t(translate(word));
  return words;
}

CUresult launch(const CUlaunchConfig& config, CUfunction function, void** parameters, void** extra) {
  return call([&] {
    CUcontext context = current_context();
    CUstream stream = used(config.hStream);
    require(function && stream->context == context, CUDA_ERROR_INVALID_HANDLE);
    require(!function->context || function->context == context, CUDA_ERROR_INVALID_HANDLE);
    unsigned blocks = config.gridDimX * config.gridDimY * config.gridDimZ;
    unsigned threads = config.blockDimX * config.blockDimY * config.blockDimZ;
    require(blocks && threads && threads <= 1024 && config.gridDimY < 65536 && config.gridDimZ < 65536);
    enqueue(stream, [=, words = packed(function, parameters, extra)] {
      std::vector<uint64_t> own = words;
      std::vector<void*> pointers;
      for (size_t offset : function->offsets) pointers.push_back((char*)own.data() + offset);
      function->run(blocks, threads, pointers.data());
    });
  });
}

bool is_open(const std::shared_ptr<Capture>& capture) { return std::ranges::count(state.captures, capture); }

// Checks a call that asks whether an event has happened.
void observe(CUevent event) {
  require(event, CUDA_ERROR_INVALID_HANDLE);
  healthy(event->context);
  forbid(CUDA_ERROR_CAPTURED_EVENT, [&](Capture& each) { return &each == event->capture.get(); });
  require(!event->capture);
  unsafe_call();
}

void join_capture(CUstream stream, CUevent event) {
  require(is_open(event->capture));
  auto either = [&](Capture& each) { return &each == event->capture.get() || &each == stream->capture.get(); };
  if (stream->is_legacy()) forbid(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, either);
  if (stream->capture && stream->capture != event->capture) forbid(CUDA_ERROR_STREAM_CAPTURE_MERGE, either);
  stream->capture = event->capture;
  Clock& clock = stream->capture->clocks[stream];
  for (auto [other, count] : event->clock) clock[other] = std::max(clock[other], count);
}

CUstream per_thread(CUstream handle) { return handle ?: CU_STREAM_PER_THREAD; }

}  // namespace

// Defines a function that is exported, and that cuGetProcAddress finds.
#define API(name, ...)                                                    \
  extern "C" [[gnu::visibility("default")]] CUresult name(__VA_ARGS__);   \
  static const auto name##_entry = exported.emplace(#name, (void*)&name); \
  CUresult name(__VA_ARGS__)
#define AID extern "C" [[gnu::visibility("default")]]

// The driver and its devices

API(cuInit, unsigned) {
  static CUresult result = [] {
    try {
      initialise();
    } catch (CUresult error) {
      return error;
    }
    return CUDA_SUCCESS;
  }();
  return result ?: call([] {});
}

// NVRTC asks for a private table, and does without its cache if there is none.
API(cuGetExportTable, const void**, const void*) { return CUDA_ERROR_INVALID_VALUE; }

API(cuDriverGetVersion, int* version) {
  *version = 12080;
  return CUDA_SUCCESS;
}

API(cuGetErrorName, CUresult error, const char** name) {
#define NAMED(error) {error, #error}
  static constexpr std::pair<CUresult, const char*> names[] = {
      NAMED(CUDA_SUCCESS),
      NAMED(CUDA_ERROR_INVALID_VALUE),
      NAMED(CUDA_ERROR_OUT_OF_MEMORY),
      NAMED(CUDA_ERROR_NOT_INITIALIZED),
      NAMED(CUDA_ERROR_INVALID_DEVICE),
      NAMED(CUDA_ERROR_INVALID_CONTEXT),
      NAMED(CUDA_ERROR_INVALID_HANDLE),
      NAMED(CUDA_ERROR_ILLEGAL_STATE),
      NAMED(CUDA_ERROR_NOT_FOUND),
      NAMED(CUDA_ERROR_NOT_READY),
      NAMED(CUDA_ERROR_ASSERT),
      NAMED(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED),
      NAMED(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED),
      NAMED(CUDA_ERROR_STREAM_CAPTURE_MERGE),
      NAMED(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED),
      NAMED(CUDA_ERROR_STREAM_CAPTURE_UNJOINED),
      NAMED(CUDA_ERROR_STREAM_CAPTURE_ISOLATION),
      NAMED(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT),
      NAMED(CUDA_ERROR_CAPTURED_EVENT),
      NAMED(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD),
  };
  *name = nullptr;
  for (auto [known, text] : names)
    if (known == error) *name = text;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

API(cuGetErrorString, CUresult error, const char** text) { return cuGetErrorName(error, text); }

API(cuGetProcAddress_v2, const char* symbol, void** function, int version, uint64_t flags,
    CUdriverProcAddressQueryResult* status) {
  std::string name = symbol;
  *function = nullptr;
  if (name.find('_') == name.npos) {
    if (name == "cuStreamGetCaptureInfo" && version >= 12030)
      name += "_v3";
    else if (exported.contains(name + "_v2") && (name != "cuGetProcAddress" || version >= 12000))
      name += "_v2";
    if (flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM && exported.contains(name + "_ptsz")) name += "_ptsz";
    if (exported.contains(name)) *function = exported.at(name);
  }
  store(status, *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND);
  return CUDA_SUCCESS;
}

API(cuGetProcAddress, const char* symbol, void** function, int version, uint64_t flags) {
  cuGetProcAddress_v2(symbol, function, version, flags, nullptr);
  return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

API(cuDeviceGetCount, int* count) {
  return call([&] { *count = kDevices; });
}

API(cuDeviceGet, CUdevice* device, int ordinal) {
  return call([&] { *device = primary(ordinal)->device; });
}

API(cuDeviceGetName, char* name, int size, CUdevice device) {
  return call([&] {
    primary(device);
    snprintf(name, size, "Stand-in GPU");
  });
}

API(cuDeviceGetAttribute, int* value, CUdevice_attribute attribute, CUdevice device) {
  return call([&] {
    primary(device);
    std::map<CUdevice_attribute, int> values = {
        {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024},
        {CU_DEVICE_ATTRIBUTE_WARP_SIZE, 32},
        {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 2},
        {CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY, 1},
        {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 2048},
        {CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 1},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 9},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0},
    };
    require(values.contains(attribute));
    *value = values[attribute];
  });
}

// Contexts

API(cuDevicePrimaryCtxRetain, CUcontext* context, CUdevice device) {
  return call([&] {
    *context = primary(device);
    (*context)->retained++;
  });
}

API(cuDevicePrimaryCtxRelease_v2, CUdevice device) {
  return call([&] {
    require(primary(device)->retained, CUDA_ERROR_INVALID_CONTEXT);
    primary(device)->retained--;
  });
}

API(cuDevicePrimaryCtxGetState, CUdevice device, unsigned* flags, int* is_active) {
  return call([&] {
    store(flags, 0);
    store(is_active, primary(device)->retained > 0);
  });
}

API(cuCtxGetCurrent, CUcontext* context) {
  return call([&] { *context = context_stack.size ? context_stack.items[context_stack.size - 1] : nullptr; });
}

API(cuCtxSetCurrent, CUcontext context) {
  return call([&] {
    if (context_stack.size) context_stack.size--;
    if (context) push_context(context);
  });
}

API(cuCtxPushCurrent_v2, CUcontext context) {
  return call([&] { push_context(context); });
}

API(cuCtxPopCurrent_v2, CUcontext* context) {
  return call([&] {
    require(context_stack.size, CUDA_ERROR_INVALID_CONTEXT);
    store(context, context_stack.items[--context_stack.size]);
  });
}

API(cuCtxGetDevice, CUdevice* device) {
  return call([&] { *device = current_context()->device; });
}

API(cuCtxSynchronize) {
  return call([] {
    CUcontext context = current_context();
    forbid(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, [&](Capture& each) { return each.origin->context == context; });
    wait_for_all(context);
  });
}

// Memory

API(cuMemAlloc_v2, CUdeviceptr* address, size_t size) {
  return call([&] {
    current_context();
    unsafe_call();
    require(size);
    size_t page = getpagesize();
    require(size < kMemory && state.used + size + 2 * page <= kMemory, CUDA_ERROR_OUT_OF_MEMORY);
    *address = CUdeviceptr(state.addresses + state.used);
    require(!mprotect(translate(*address), size, PROT_READ | PROT_WRITE), CUDA_ERROR_OUT_OF_MEMORY);
    memset(translate(*address), 0xA5, std::min<size_t>(size, 1 << 20));  // new memory is not promised to be zero
    state.used += (size + page - 1) / page * page + page;                // a kernel that overruns it crashes
    add_allocation((void*)*address, size, false);
  });
}

API(cuMemAllocAsync, CUdeviceptr* address, size_t size, CUstream) {
  return cuMemAlloc_v2(address, size) ?: call([&] { state.allocations[*address].is_pooled = true; });
}

API(cuMemFree_v2, CUdeviceptr address) {
  return call([&] {
    size_t size = remove_allocation(address, false);
    madvise(translate(address), size, MADV_DONTNEED);
    mprotect(translate(address), size, PROT_NONE);
  });
}

API(cuMemGetInfo_v2, size_t* free, size_t* total) {
  return call([&] {
    current_context();
    store(free, kMemory - state.used);
    store(total, kMemory);
  });
}

API(cuMemHostAlloc, void** address, size_t size, unsigned) {
  return call([&] {
    current_context();
    unsafe_call();
    *address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    require(*address != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
    add_allocation(*address, size, true);
  });
}

API(cuMemAllocHost_v2, void** address, size_t size) { return cuMemHostAlloc(address, size, 0); }

API(cuMemFreeHost, void* address) {
  return call([&] { munmap(address, remove_allocation(CUdeviceptr(address), true)); });
}

API(cuMemHostRegister_v2, void* address, size_t size, unsigned) {
  return call([&] {
    unsafe_call();
    add_allocation(address, size, true);
  });
}

API(cuMemHostUnregister, void* address) {
  return call([&] { remove_allocation(CUdeviceptr(address), true); });
}

API(cuMemHostGetDevicePointer_v2, CUdeviceptr* address, void* host, unsigned) {
  return call([&] {
    current_context();
    const Allocation* found = allocation_of(CUdeviceptr(host));
    require(found && found->is_host);
    *address = CUdeviceptr(host);
  });
}

API(cuMemGetAddressRange_v2, CUdeviceptr* start, size_t* size, CUdeviceptr address) {
  return call([&] {
    current_context();
    const Allocation* found = allocation_of(address);
    require(found, CUDA_ERROR_NOT_FOUND);
    store(start, found->start);
    store(size, found->size);
  });
}

API(cuPointerGetAttribute, void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  return call([&] {
    const Allocation* found = allocation_of(address);
    require(found);
    switch (attribute) {
      case CU_POINTER_ATTRIBUTE_CONTEXT:
        return store((CUcontext*)value, found->is_pooled ? nullptr : found->context);
      case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        return store((unsigned*)value, found->is_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
      case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
        return store((CUdeviceptr*)value, address);
      case CU_POINTER_ATTRIBUTE_IS_MANAGED:
        return store((unsigned*)value, 0);
      case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        return store((int*)value, found->context->device);
      case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        return store((CUdeviceptr*)value, found->start);
      case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        return store((size_t*)value, found->size);
      default:
        throw CUDA_ERROR_INVALID_VALUE;
    }
  });
}

API(cuMemcpy, CUdeviceptr to, CUdeviceptr from, size_t size) {
  return copy(to, Either, from, Either, size, nullptr, false);
}

API(cuMemcpyAsync, CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return copy(to, Either, from, Either, size, stream, true);
}

API(cuMemcpyHtoD_v2, CUdeviceptr to, const void* from, size_t size) {
  return copy(to, Device, CUdeviceptr(from), Host, size, nullptr, false);
}

API(cuMemcpyHtoDAsync_v2, CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  return copy(to, Device, CUdeviceptr(from), Host, size, stream, true);
}

API(cuMemcpyDtoH_v2, void* to, CUdeviceptr from, size_t size) {
  return copy(CUdeviceptr(to), Host, from, Device, size, nullptr, false);
}

API(cuMemcpyDtoHAsync_v2, void* to, CUdeviceptr from, size_t size, CUstream stream) {
  return copy(CUdeviceptr(to), Host, from, Device, size, stream, true);
}

API(cuMemcpyDtoD_v2, CUdeviceptr to, CUdeviceptr from, size_t size) {
  return copy(to, Device, from, Device, size, nullptr, false);
}

API(cuMemcpyDtoDAsync_v2, CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return copy(to, Device, from, Device, size, stream, true);
}

API(cuMemsetD8_v2, CUdeviceptr to, unsigned char value, size_t count) { return fill(to, value, count, nullptr); }

API(cuMemsetD32_v2, CUdeviceptr to, unsigned value, size_t count) { return fill(to, value, count, nullptr); }

API(cuMemsetD8Async, CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
  return fill(to, value, count, stream);
}

API(cuMemsetD32Async, CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  return fill(to, value, count, stream);
}

// Streams and events

API(cuStreamCreate, CUstream* stream, unsigned flags) {
  return call([&] { *stream = new_stream(current_context(), flags); });
}

API(cuStreamCreateWithPriority, CUstream* stream, unsigned flags, int) { return cuStreamCreate(stream, flags); }

API(cuStreamDestroy_v2, CUstream stream) {
  return call([&] {
    require(named(stream) == stream, CUDA_ERROR_INVALID_HANDLE);
    stream->is_destroyed = true;
  });
}

API(cuStreamGetCtx, CUstream stream, CUcontext* context) {
  return call([&] { *context = named(stream)->context; });
}

API(cuStreamGetFlags, CUstream stream, unsigned* flags) {
  return call([&] { *flags = named(stream)->flags; });
}

API(cuStreamGetId, CUstream stream, unsigned long long* id) {
  return call([&] { *id = named(stream)->id; });
}

API(cuStreamQuery, CUstream stream) {
  return call([&] { require(std::ranges::all_of(predecessors(observed(stream)), is_reached), CUDA_ERROR_NOT_READY); });
}

API(cuStreamSynchronize, CUstream handle) {
  return call([&] {
    CUstream stream = observed(handle);
    wait_for(stream->context, predecessors(stream));
  });
}

API(cuEventCreate, CUevent* event, unsigned flags) {
  return call([&] { *event = new CUevent_st{current_context(), flags}; });
}

API(cuEventDestroy_v2, CUevent event) {
  return call([&] { delete event; });
}

API(cuEventRecord, CUevent event, CUstream handle) {
  return call([&] {
    CUstream stream = used(handle);
    require(event && event->context == stream->context, CUDA_ERROR_INVALID_HANDLE);
    *event = {event->context, event->flags};
    if ((event->capture = stream->capture)) {
      require(!stream->capture->is_invalid, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
      event->clock = stream->capture->clocks[stream];
      return;
    }
    event->time = std::make_shared<Time::time_point>();
    enqueue(stream, [time = event->time] { *time = Time::now(); });
    event->points = {stream->end()};
  });
}

API(cuEventQuery, CUevent event) {
  return call([&] {
    observe(event);
    require(std::ranges::all_of(event->points, is_reached), CUDA_ERROR_NOT_READY);
  });
}

API(cuEventSynchronize, CUevent event) {
  return call([&] {
    observe(event);
    wait_for(event->context, event->points);
  });
}

API(cuEventElapsedTime, float* milliseconds, CUevent start, CUevent end) {
  return call([&] {
    for (CUevent event : {start, end}) {
      observe(event);
      require(event->time && !(event->flags & CU_EVENT_DISABLE_TIMING), CUDA_ERROR_INVALID_HANDLE);
      require(is_reached(event->points[0]), CUDA_ERROR_NOT_READY);
    }
    *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  });
}

API(cuStreamWaitEvent, CUstream handle, CUevent event, unsigned flags) {
  return call([&] {
    CUstream stream = used(handle);
    require(event, CUDA_ERROR_INVALID_HANDLE);
    require(!flags);
    if (event->capture) return join_capture(stream, event);
    if (event->points.empty()) return;
    forbid(CUDA_ERROR_STREAM_CAPTURE_ISOLATION, [&](Capture& each) { return &each == stream->capture.get(); });
    enqueue(stream, nullptr, event->points);
  });
}

// Kernels

API(cuModuleLoadData, CUmodule* module, const void* image) {
  return call([&] {
    require(image);
    unsafe_call();  // NVIDIA does not list the unsafe calls, and this one allocates
    *module = new CUmod_st{current_context()};
  });
}

API(cuModuleLoadDataEx, CUmodule* module, const void* image, unsigned, CUjit_option*, void**) {
  return cuModuleLoadData(module, image);
}

API(cuModuleUnload, CUmodule module) {
  return call([&] { delete module; });
}

API(cuModuleGetFunction, CUfunction* function, CUmodule module, const char* name) {
  CUfunction found = find_kernel(name);
  return call([&] {
    require(module && module->context == current_context(), CUDA_ERROR_INVALID_HANDLE);
    require(found, CUDA_ERROR_NOT_FOUND);
    found->context = module->context;
    *function = found;
  });
}

API(cuLibraryLoadData, CUlibrary* library, const void* image, CUjit_option*, void**, unsigned, CUlibraryOption*, void**,
    unsigned) {
  return call([&] {
    require(image);
    *library = (CUlibrary) new CUmod_st{nullptr};
  });
}

API(cuLibraryGetKernel, CUkernel* kernel, CUlibrary library, const char* name) {
  CUfunction found = find_kernel(name);
  return call([&] {
    require(library, CUDA_ERROR_INVALID_HANDLE);
    require(found, CUDA_ERROR_NOT_FOUND);
    *kernel = CUkernel(found);
  });
}

API(cuFuncGetName, const char** name, CUfunction function) { return name_of(function, false, name); }

API(cuKernelGetName, const char** name, CUkernel kernel) { return name_of(CUfunction(kernel), true, name); }

API(cuFuncGetParamInfo, CUfunction function, size_t index, size_t* offset, size_t* size) {
  return parameter_of(function, false, index, offset, size);
}

API(cuKernelGetParamInfo, CUkernel kernel, size_t index, size_t* offset, size_t* size) {
  return parameter_of(CUfunction(kernel), true, index, offset, size);
}

API(cuLaunchKernel, CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
    unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void** parameters, void** extra) {
  CUlaunchConfig config{grid_x, grid_y, grid_z, block_x, block_y, block_z, shared, stream, nullptr, 0};
  return launch(config, function, parameters, extra);
}

API(cuLaunchKernel_ptsz, CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
    unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void** parameters, void** extra) {
  CUlaunchConfig config{grid_x, grid_y, grid_z, block_x, block_y, block_z, shared, per_thread(stream), nullptr, 0};
  return launch(config, function, parameters, extra);
}

API(cuLaunchKernelEx, const CUlaunchConfig* config, CUfunction function, void** parameters, void** extra) {
  return launch(*config, function, parameters, extra);
}

API(cuLaunchHostFunc, CUstream stream, CUhostFn function, void* argument) {
  return call([&] { enqueue(used(stream), [=] { function(argument); }); });
}

// Graphs

API(cuThreadExchangeStreamCaptureMode, CUstreamCaptureMode* mode) {
  return call([&] { std::swap(*mode, thread_mode); });
}

API(cuStreamBeginCapture_v2, CUstream handle, CUstreamCaptureMode mode) {
  return call([&] {
    CUstream stream = named(handle);
    require(!stream->is_legacy(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    require(!stream->capture, CUDA_ERROR_ILLEGAL_STATE);
    stream->capture.reset(new Capture{++state.last_id, stream, mode, std::this_thread::get_id(), new CUgraph_st});
    stream->capture->clocks[stream] = {};
    state.captures.push_back(stream->capture);
  });
}

API(cuStreamGetCaptureInfo_v3, CUstream handle, CUstreamCaptureStatus* status, uint64_t* id, CUgraph* graph,
    const CUgraphNode** dependencies, const CUgraphEdgeData** edges, size_t* count) {
  return call([&] {
    CUstream stream = named(handle);
    for (auto& capture : state.captures)
      require(!stream->is_legacy() || !holds_up_legacy(*capture, stream->context), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    if (!stream->capture) return store(status, CU_STREAM_CAPTURE_STATUS_NONE);
    if (stream->capture->is_invalid) return store(status, CU_STREAM_CAPTURE_STATUS_INVALIDATED);
    store(status, CU_STREAM_CAPTURE_STATUS_ACTIVE);
    store(id, stream->capture->id);
    store(graph, stream->capture->graph);
    store(dependencies, nullptr);
    store(edges, nullptr);
    store(count, 0);
  });
}

API(cuStreamGetCaptureInfo_v2, CUstream stream, CUstreamCaptureStatus* status, uint64_t* id, CUgraph* graph,
    const CUgraphNode** dependencies, size_t* count) {
  return cuStreamGetCaptureInfo_v3(stream, status, id, graph, dependencies, nullptr, count);
}

API(cuStreamIsCapturing, CUstream stream, CUstreamCaptureStatus* status) {
  return cuStreamGetCaptureInfo_v2(stream, status, nullptr, nullptr, nullptr, nullptr);
}

API(cuStreamEndCapture, CUstream handle, CUgraph* graph) {
  return call([&] {
    store(graph, nullptr);
    CUstream stream = named(handle);
    std::shared_ptr<Capture> capture = stream->capture;
    require(capture != nullptr, CUDA_ERROR_ILLEGAL_STATE);
    if (capture->origin != stream)
      forbid(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED, [&](Capture& each) { return &each == capture.get(); });
    require(capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED || capture->thread == std::this_thread::get_id(),
            CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
    std::erase(state.captures, capture);
    for (auto& [member, clock] : capture->clocks) member->capture = nullptr;
    require(!capture->is_invalid, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    for (auto& [member, clock] : capture->clocks)
      require(capture->clocks[stream][member] == clock[member], CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
    store(graph, capture->graph);
  });
}

API(cuGraphGetNodes, CUgraph graph, CUgraphNode* nodes, size_t* count) {
  return call([&] {
    require(graph && !nodes);
    *count = graph->nodes.size();
  });
}

API(cuGraphInstantiateWithFlags, CUgraphExec* executable, CUgraph graph, unsigned long long) {
  return call([&] {
    current_context();
    require(graph);
    *executable = new CUgraphExec_st{graph->nodes};
  });
}

API(cuGraphLaunch, CUgraphExec executable, CUstream handle) {
  return call([&] {
    CUstream stream = used(handle);
    require(executable);
    forbid(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, [&](Capture& each) { return &each == stream->capture.get(); });
    for (Work& node : executable->nodes) enqueue(stream, node);
  });
}

API(cuGraphDestroy, CUgraph graph) {
  return call([&] { delete graph; });
}

API(cuGraphExecDestroy, CUgraphExec executable) {
  return call([&] { delete executable; });
}

// Aids for tests

// Holds up a stream's later work until standin_open_gates.
AID CUresult standin_close_gate(CUstream stream) {
  return call([&] {
    enqueue(used(stream), [openings = state.gate_openings] {
      std::unique_lock lock(state.mutex);
      state.changed.wait(lock, [&] { return state.gate_openings > openings; });
    });
  });
}

AID CUresult standin_open_gates() {
  return call([] {
    state.gate_openings++;
    state.changed.notify_all();
  });
}

// Returns how many calls have made the host wait for a device, on all threads or on this one.
AID uint64_t standin_waits(int on_this_thread) {
  std::lock_guard lock(state.mutex);
  return on_this_thread ? thread_waits : state.waits;
}

// Called by a kernel: no later work of its context runs, and the context's calls return CUDA_ERROR_ASSERT.
AID void standin_fail_kernel() {
  call([] { running_stream->context->fault = CUDA_ERROR_ASSERT; });
}

// Queues a kernel that fails.
AID CUresult standin_fault(CUstream stream) {
  return call([&] { enqueue(used(stream), standin_fail_kernel); });
}

// Returns where a kernel can reach an address that it did not get as a parameter.
AID void* standin_translate(CUdeviceptr address) { return translate(address); }
