// Hands out wrappers for a few of the driver's functions, so that a shim sees kernels and graphs being launched.
// CUDA's runtime finds them through dlsym and cuGetProcAddress. CUPTI would show them too, but it serves only one
// subscriber, which must be the program's own profiler.
#define _GNU_SOURCE
#include "cuda_calls.h"

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

int (*dbgext_around_cuda_call)(const struct CudaCall* call, const uint64_t* given);

#define WATCHED(name, kind, stream_at, extra_at) {#name, kind, stream_at, extra_at, false, NULL}
static const struct CudaCall watched[] = {
    WATCHED(cuGetProcAddress, FindsAFunction, -1, 0),
    WATCHED(cuLaunchKernel, LaunchesAKernel, 8, 10),
    WATCHED(cuLaunchCooperativeKernel, LaunchesAKernel, 8, 0),
    WATCHED(cuLaunchKernelEx, LaunchesAConfiguredKernel, -1, 3),
    WATCHED(cuMemcpy, WritesMemory, -1, 0),
    WATCHED(cuMemcpyAsync, WritesMemory, 3, 0),
    WATCHED(cuMemcpyHtoD, WritesMemory, -1, 0),
    WATCHED(cuMemcpyHtoDAsync, WritesMemory, 3, 0),
    WATCHED(cuMemcpyDtoD, WritesMemory, -1, 0),
    WATCHED(cuMemcpyDtoDAsync, WritesMemory, 3, 0),
    WATCHED(cuMemsetD8, WritesMemory, -1, 0),
    WATCHED(cuMemsetD8Async, WritesMemory, 3, 0),
    WATCHED(cuMemsetD32, WritesMemory, -1, 0),
    WATCHED(cuMemsetD32Async, WritesMemory, 3, 0),
    WATCHED(cuGraphInstantiate, InstantiatesAGraph, -1, 0),
    WATCHED(cuGraphInstantiateWithFlags, InstantiatesAGraph, -1, 0),
    WATCHED(cuGraphInstantiateWithParams, InstantiatesAGraph, -1, 0),
    WATCHED(cuGraphLaunch, LaunchesAGraph, 1, 0),
    WATCHED(cuGraphDestroy, DestroysAGraph, -1, 0),
    WATCHED(cuGraphExecDestroy, DestroysAnInstance, -1, 0),
};

// A name may stand for several functions, by version and by kind of default stream. Each gets a slot.
#define EIGHT(EACH, n) EACH(n##0) EACH(n##1) EACH(n##2) EACH(n##3) EACH(n##4) EACH(n##5) EACH(n##6) EACH(n##7)
#define SIXTY_FOUR(EACH, n) \
  EIGHT(EACH, n##0)         \
  EIGHT(EACH, n##1)         \
  EIGHT(EACH, n##2) EIGHT(EACH, n##3) EIGHT(EACH, n##4) EIGHT(EACH, n##5) EIGHT(EACH, n##6) EIGHT(EACH, n##7)
#define SLOTS(EACH) SIXTY_FOUR(EACH, 00) SIXTY_FOUR(EACH, 01)  // numbered in octal
enum { slot_count = 128 };
static struct CudaCall slots[slot_count];

static int call_slot(const struct CudaCall* call, const uint64_t* given);

typedef uint64_t Word;
#define PARAMETERS Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j, Word k
#define ARGUMENTS a, b, c, d, e, f, g, h, i, j, k
#define DEFINE_WRAPPER(n) \
  static int wrapper_##n(PARAMETERS) { return call_slot(&slots[n], (Word[]){ARGUMENTS}); }
#define NAME_WRAPPER(n) wrapper_##n,
SLOTS(DEFINE_WRAPPER)
typedef int (*Wrapper)(PARAMETERS);
static const Wrapper wrappers[slot_count] = {SLOTS(NAME_WRAPPER)};

static const struct CudaCall* watched_as(const char* name) {
  size_t length = strcspn(name, "_");
  for (size_t n = 0; n < sizeof watched / sizeof *watched; n++) {
    if (!strncmp(watched[n].name, name, length) && !watched[n].name[length]) return &watched[n];
  }
  return NULL;
}

static void* wrapped(const char* name, void* function, bool has_threads_stream) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  const struct CudaCall* call = watched_as(name);
  if (!call || !function) return function;
  pthread_mutex_lock(&lock);
  size_t n = 0;
  while (n < slot_count && slots[n].function && slots[n].function != function && (void*)wrappers[n] != function) n++;
  if (n < slot_count && !slots[n].function) {
    slots[n] = *call;
    slots[n].has_threads_stream = has_threads_stream;
    slots[n].function = function;
  }
  pthread_mutex_unlock(&lock);
  return n < slot_count ? (void*)wrappers[n] : function;
}

static int call_slot(const struct CudaCall* call, const uint64_t* given) {
  enum { per_thread_default_stream = 2 };  // a flag of cuGetProcAddress
  if (call->kind != FindsAFunction) {
    return dbgext_around_cuda_call ? dbgext_around_cuda_call(call, given) : forward_cuda_call(call, given);
  }
  int status = forward_cuda_call(call, given);
  void** found = (void**)given[1];
  if (!status && given[0] && found)
    *found = wrapped((const char*)given[0], *found, given[3] & per_thread_default_stream);
  return status;
}

typedef void* (*Lookup)(void* library, const char* name);

static Lookup next_dlsym(void) {
  static Lookup next;
  if (!next) next = (Lookup)dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
  return next;
}

static void* find_and_wrap(void* library, const char* name) {
  return wrapped(name, next_dlsym()(library, name), strstr(name, "_pt"));
}

__attribute__((used)) static Lookup lookup_for(void* library, const char* name) {
  bool is_the_drivers = library != RTLD_DEFAULT && library != RTLD_NEXT && name[0] == 'c' && watched_as(name);
  return is_the_drivers ? find_and_wrap : next_dlsym();
}

// It jumps, since the real dlsym goes by its return address to tell what RTLD_NEXT and RTLD_DEFAULT mean.
__asm__(
    ".pushsection .text\n"
    ".globl dlsym\n"
    ".type dlsym, @function\n"
    "dlsym:\n"
    "  .cfi_startproc\n"
    "  endbr64\n"
    "  sub $24, %rsp\n"
    "  .cfi_adjust_cfa_offset 24\n"
    "  mov %rdi, (%rsp)\n"
    "  mov %rsi, 8(%rsp)\n"
    "  call lookup_for\n"
    "  mov (%rsp), %rdi\n"
    "  mov 8(%rsp), %rsi\n"
    "  add $24, %rsp\n"
    "  .cfi_adjust_cfa_offset -24\n"
    "  jmp *%rax\n"
    "  .cfi_endproc\n"
    ".size dlsym, . - dlsym\n"
    ".popsection");

static Wrapper linked(Wrapper* known, const char* name) {
  void* library = *known ? NULL : dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  if (library) *known = (Wrapper)find_and_wrap(library, name);
  return *known;
}

// For a library that is linked against the driver itself.
#define DEFINE_LINKED(name)                                            \
  int name(PARAMETERS) {                                               \
    enum { not_initialized = 3 };                                      \
    static Wrapper known;                                              \
    return linked(&known, #name) ? known(ARGUMENTS) : not_initialized; \
  }
DEFINE_LINKED(cuLaunchKernel)
DEFINE_LINKED(cuLaunchKernelEx)
