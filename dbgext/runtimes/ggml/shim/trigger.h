// ggml's functions that the preloaded library stands in for, and where the shim takes them over.
#pragma once

#include <stdint.h>

#define DBGEXT_GGML_FUNCTIONS(each)                                                                \
  each(ggml_backend_sched_graph_compute_async) each(ggml_backend_graph_compute_async)              \
  each(ggml_graph_compute) each(ggml_cpu_extra_compute_forward)                                    \
  each(ggml_compute_forward_rms_norm_mul_fused) each(ggml_backend_tensor_set)

// None of them has more than four arguments, or one that is a float.
typedef uintptr_t (*dbgext_ggml_function)(char*, char*, char*, char*);
typedef uintptr_t (*dbgext_ggml_hook)(dbgext_ggml_function original, char*, char*, char*, char*);

#define DBGEXT_GGML_MEMBER(name) dbgext_ggml_hook name;
struct dbgext_ggml_hooks {
  DBGEXT_GGML_FUNCTIONS(DBGEXT_GGML_MEMBER)
};

#ifdef __cplusplus
extern "C"
#else
extern
#endif
    struct dbgext_ggml_hooks dbgext_ggml_hooks;
