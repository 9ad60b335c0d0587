// Every dispatch first calls at::getStepCallbacksUnlessEmpty, so the first call starts the shim in time.
#define _GNU_SOURCE
#include "trigger.h"

#include <link.h>
#include <stdbool.h>
#include <stddef.h>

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

#define CASTER "_ZN8pybind116detail11type_casterIN2at6TensorEvE4loadENS_6handleEb"

void (*dbgext_torch_tensor_passed)(void* python_tensor);

struct Segment {
  size_t start, length;
};

static int widen_to_its_segment(struct dl_phdr_info* file, size_t size, void* data) {
  struct Segment* segment = data;
  for (int n = 0; n < file->dlpi_phnum && size; n++) {
    struct Segment each = {file->dlpi_addr + file->dlpi_phdr[n].p_vaddr, file->dlpi_phdr[n].p_memsz};
    if (file->dlpi_phdr[n].p_type == PT_LOAD && segment->start - each.start < each.length) {
      *segment = each;
      return 1;
    }
  }
  return 0;
}

// pybind11 calls this to turn a Python tensor into an argument of an extension's function.
bool load_tensor(void* caster, void* object, bool converts) __asm__(CASTER);

bool load_tensor(void* caster, void* object, bool converts) {
  static bool (*original)(void*, void*, bool);
  static struct Segment own_code;
  if (!original) {
    void* library = dlopen("libtorch_python.so", RTLD_LAZY | RTLD_NOLOAD);
    void* found = dlsym(library ? library : RTLD_NEXT, CASTER);
    struct Segment segment = {(size_t)found, 0};
    dl_iterate_phdr(widen_to_its_segment, &segment);
    own_code = segment;
    original = found;
  }
  bool is_loaded = original(caster, object, converts);
  bool is_pytorchs_own = (size_t)__builtin_return_address(0) - own_code.start < own_code.length;
  if (is_loaded && !is_pytorchs_own && dbgext_torch_tensor_passed) dbgext_torch_tensor_passed(object);
  return is_loaded;
}
