// The calls into CUDA's driver that a shim may watch.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum CudaCallKind {
  FindsAFunction,
  LaunchesAKernel,
  LaunchesAConfiguredKernel,
  WritesMemory,  // at the address that is its first argument
  InstantiatesAGraph,
  LaunchesAGraph,
  DestroysAGraph,
  DestroysAnInstance,
};

enum { most_cuda_arguments = 11 };

struct CudaCall {
  const char* name;  // without a suffix such as _v2 or _ptsz
  enum CudaCallKind kind;
  int stream_at;            // among the arguments; -1 if it has none
  int extra_at;             // for a launch, whose parameters come just before; 0 if it has none
  bool has_threads_stream;  // a null stream means the thread's own
  void* function;
};

// All of these calls take only integers and pointers, so one signature forwards each.
static inline int forward_cuda_call(const struct CudaCall* call, const uint64_t* given) {
  typedef uint64_t Word;
  typedef int (*Function)(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word);
  return ((Function)call->function)(given[0], given[1], given[2], given[3], given[4], given[5], given[6], given[7],
                                    given[8], given[9], given[10]);
}

// Makes the call in the program's place, if it is set.
extern int (*dbgext_around_cuda_call)(const struct CudaCall* call, const uint64_t* given);

#ifdef __cplusplus
}
#endif
