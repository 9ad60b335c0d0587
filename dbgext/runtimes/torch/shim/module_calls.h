// Sees what the outermost module returns, through the C entry point of the functions behind Module.__call__.
// That pointer is invisible to Python, so nothing that the program can inspect changes.
#pragma once

#include <dlfcn.h>

#include "measure.h"

namespace dbgext {

constexpr char module_call[] = "_wrapped_call_impl", inner_module_call[] = "_call_impl";

template <class Result, class... Arguments>
Result python(const char* name, Arguments... arguments) {
  return ((Result(*)(Arguments...))dlsym(RTLD_DEFAULT, name))(arguments...);
}

class ModuleCalls {
  using Vectorcall = void* (*)(void*, void* const*, size_t, void*);
  static inline Vectorcall original_;
  static inline bool (*is_in_a_module_)();
  static inline void (*returned_)(void*);
  static inline thread_local uint64_t calls_, outermost_call_;

  static void* call(void* function, void* const* arguments, size_t count, void* names) {
    static thread_local int depth;
    // A call that began before the entry points were replaced is on the stack, but not counted.
    if (depth++ == 0 && !is_in_a_module_()) outermost_call_ = ++calls_;
    void* result = original_(function, arguments, count, names);
    if (--depth == 0) {
      outermost_call_ = 0;
      returned_(result);
    }
    return result;
  }

 public:
  // Returns a number that no other call on this thread has, or 0 if none was seen to begin.
  static uint64_t outermost_call() { return outermost_call_; }

  // Takes the GIL. It does nothing until torch.nn has been imported. `returned` gets null after an exception.
  static void watch(bool (*is_in_a_module)(), void (*returned)(void*)) {
    constexpr int type_at = 8, vectorcall_offset_at = 56, type_dict_at = 264;
    if (original_) return;
    int lock = python<int>("PyGILState_Ensure");
    is_in_a_module_ = is_in_a_module;
    auto item = [](const char* table, const char* key) {
      return table ? python<char*>("PyDict_GetItemString", table, key) : nullptr;
    };
    char* file = item(python<char*>("PyImport_GetModuleDict"), "torch.nn.modules.module");
    char* type = item(file ? python<char*>("PyModule_GetDict", file) : nullptr, "Module");
    // Python 3.11 runs `model.__call__(x)` without the first one's entry point. A compiled module may skip the second.
    for (const char* name : {module_call, inner_module_call}) {
      char* function = item(type ? load<char*>(type + type_dict_at) : nullptr, name);
      if (!function || load<void*>(function + type_at) != dlsym(RTLD_DEFAULT, "PyFunction_Type")) continue;
      auto* entry = (Vectorcall*)(function + load<size_t>(load<char*>(function + type_at) + vectorcall_offset_at));
      if (!original_ || *entry == original_) original_ = *entry, returned_ = returned, *entry = call;
    }
    python<void>("PyGILState_Release", lock);
  }
};

}  // namespace dbgext
