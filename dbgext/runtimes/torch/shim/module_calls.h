// Sees what the outermost module returns, through the C entry point of the functions behind Module.__call__.
// That pointer is invisible to Python, so nothing that the program can inspect changes.
#pragma once

#include "python_api.h"

namespace dbgext {

constexpr char module_call[] = "_wrapped_call_impl", inner_module_call[] = "_call_impl";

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
    constexpr int vectorcall_offset_at = 56;
    if (original_) return;
    python::Gil gil;
    is_in_a_module_ = is_in_a_module;
    returned_ = returned;
    // Python 3.11 runs `model.__call__(x)` without the first one's entry point. A compiled module may skip the second.
    for (const char* name : {module_call, inner_module_call}) {
      void* function = python::member(python::global("torch.nn.modules.module", "Module"), name);
      if (!function || python::type_of(function) != PYTHON_OBJECT(PyFunction_Type)) continue;
      auto* entry =
          (Vectorcall*)((char*)function + load<size_t>((char*)python::type_of(function) + vectorcall_offset_at));
      if (*entry != call && (!original_ || *entry == original_)) original_ = std::exchange(*entry, call);
    }
  }
};

}  // namespace dbgext
