// Sees the tensors that are pickled, as torch.save does it. That runs no operator, but it calls each tensor's
// `storage_offset` once, whose C entry point is invisible to Python.
#pragma once

#include <utility>

#include "module_calls.h"

namespace dbgext {

class Pickling {
  using Method = void* (*)(void* self, void* arguments);
  static inline Method original_;
  static inline void (*asked_)(void*);

  static void* call(void* tensor, void* arguments) {
    asked_(tensor);
    return original_(tensor, arguments);
  }

  static char* item(const char* table, const char* key) {
    return table ? python<char*>("PyDict_GetItemString", table, key) : nullptr;
  }

 public:
  // Takes the GIL. `asked` gets each tensor whose `storage_offset` is called.
  static void watch(void (*asked)(void*)) {
    constexpr int type_at = 8, type_dict_at = 264, definition_at = 40, function_at = 8;
    if (asked_) return;
    int lock = python<int>("PyGILState_Ensure");
    char* module = item(python<char*>("PyImport_GetModuleDict"), "torch._C");
    char* type = item(module ? python<char*>("PyModule_GetDict", module) : nullptr, "TensorBase");
    char* method = item(type ? load<char*>(type + type_dict_at) : nullptr, "storage_offset");
    bool is_native = method && load<void*>(method + type_at) == dlsym(RTLD_DEFAULT, "PyMethodDescr_Type");
    if (!std::exchange(asked_, asked) && is_native) {
      auto* entry = reinterpret_cast<Method*>(load<char*>(method + definition_at) + function_at);
      original_ = std::exchange(*entry, call);
    }
    python<void>("PyGILState_Release", lock);
  }
};

}  // namespace dbgext
