// Every dispatch first calls at::getStepCallbacksUnlessEmpty, so the first call starts the shim in time.
#include "trigger.h"

#include "preload.h"

#define SYMBOL "_ZN2at27getStepCallbacksUnlessEmptyENS_11RecordScopeE"

void (*dbgext_torch_callbacks_chosen)(void* callbacks, int scope);

void* step_callbacks(void* result, int scope) __asm__(SYMBOL);

void* step_callbacks(void* result, int scope) {
  static void* original;
  void* next = __atomic_load_n(&original, __ATOMIC_ACQUIRE);
  if (!next) next = dbgext_trigger("torch", "libtorch_cpu.so", SYMBOL, &original);
  ((void* (*)(void*, int))next)(result, scope);
  if (dbgext_torch_callbacks_chosen) dbgext_torch_callbacks_chosen(result, scope);
  return result;
}
