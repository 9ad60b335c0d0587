// Stands in for CUDA's driver, libcuda.so.1, with the calls and error codes of cuda.h that a copy needs.
// As on a GPU, a pointer cannot be read, a context belongs to a thread, and work is done only when waited for.
#include <sys/mman.h>

#include <cstdint>
#include <cstring>
#include <mutex>
#include <vector>

enum { Success = 0, InvalidValue = 1, InvalidContext = 201 };

struct Allocation {
  uintptr_t pointer;
  bool is_pooled;
  std::vector<char> contents, queued;
};
static std::vector<Allocation> allocations;
static int context, retained;
static thread_local void* current;
static std::mutex driver;

static Allocation* holding(uintptr_t pointer, size_t size) {
  for (Allocation& each : allocations)
    if (each.pointer <= pointer && pointer + size <= each.pointer + each.contents.size()) return &each;
  return nullptr;
}

extern "C" {
void* lookalike_upload(const void* values, size_t size, bool is_pooled) {
  void* pointer = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  allocations.push_back({uintptr_t(pointer), is_pooled, std::vector<char>(size), {(char*)values, (char*)values + size}});
  return pointer;
}
void lookalike_hold(bool is_held) { is_held ? driver.lock() : driver.unlock(); }
int lookalike_retained() { return std::lock_guard(driver), retained; }

int cuPointerGetAttribute(void* answer, int attribute, uintptr_t pointer) {
  Allocation* found = holding(pointer, 1);
  if (!found || (attribute != 1 && attribute != 9)) return InvalidValue;
  if (attribute == 1) *(void**)answer = found->is_pooled ? nullptr : &context;
  else *(int*)answer = 3;
  return Success;
}
int cuDevicePrimaryCtxRetain(void** answer, int device) { return device == 3 ? *answer = &context, retained++, Success : InvalidValue; }
int cuDevicePrimaryCtxRelease_v2(int device) { return retained--, Success; }
int cuCtxSetCurrent(void* wanted) { return current = wanted, Success; }

int cuCtxSynchronize() {
  std::lock_guard guard(driver);
  if (current != &context) return InvalidContext;
  for (Allocation& each : allocations) each.contents = each.queued;
  return Success;
}

int cuMemcpyDtoH_v2(void* target, uintptr_t pointer, size_t size) {
  std::lock_guard guard(driver);
  Allocation* found = holding(pointer, size);
  if (current != &context) return InvalidContext;
  if (found) memcpy(target, found->contents.data() + (pointer - found->pointer), size);
  return found ? Success : InvalidValue;
}
}
