// Every dispatch first calls at::getStepCallbacksUnlessEmpty, so the first call starts the shim in time.
#include "preload.h"

#define SYMBOL "_ZN2at27getStepCallbacksUnlessEmptyENS_11RecordScopeE"

void* step_callbacks(void* result, int scope) __asm__(SYMBOL);

void* step_callbacks(void* result, int scope) {
  static void* original;
  void* next = __atomic_load_n(&original, __ATOMIC_ACQUIRE);
  if (!next) next = dbgext_trigger("torch", "libtorch_cpu.so", SYMBOL, &original);
  return ((void* (*)(void*, int))next)(result, scope);
}
