// Sees the kernels that torch.compile generates, which Python calls past the dispatcher.
// Each is an extension module with one function, whose C entry point is replaced as Python imports it.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>
#include <dlfcn.h>

#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "module_calls.h"

namespace dbgext {

// What the writer says of each argument; see sites.py. The bits from 3 up are where in a Python tensor
// its at::Tensor lies, and are 0 for a number.
enum Role : uint8_t { Written = 1, Read = 2, Real = 4, TensorOffset = 0xf8 };

class Kernels {
 public:
  using Arguments = c10::ArrayRef<void*>;  // Python objects
  using Around = void* (*)(c10::function_ref<void*()> kernel, Arguments arguments);

 private:
  struct Method { const char* name; void* function; int flags; const char* help; };  // PyMethodDef
  using Importer = void* (*)(void*, void* const*, ssize_t);
  static inline Importer importer_;
  static constexpr int takes_a_tuple = 0x1, takes_an_array = 0x80;  // METH_VARARGS and METH_FASTCALL
  static inline Around around_;
  static inline void (*missed_)();
  static inline auto& kernels_ = *new std::unordered_map<Method*, void*>;  // guarded by the GIL

  static Method* methods_of(void* module) {
    constexpr int methods_at = 64;
    char* definition = python<char*>("PyModule_GetDef", module);
    return definition ? load<Method*>(definition + methods_at) : nullptr;
  }

  static void* call_with_tuple(void* module, void* tuple) {
    static auto item = (void* (*)(void*, ssize_t))dlsym(RTLD_DEFAULT, "PyTuple_GetItem");
    constexpr int size_at = 16;
    auto kernel = (void* (*)(void*, void*))kernels_.at(methods_of(module));
    std::vector<void*> items(load<size_t>((char*)tuple + size_at));
    for (size_t n = 0; n < items.size(); n++) items[n] = item(tuple, n);
    return around_([&] { return kernel(module, tuple); }, items);
  }

  static void* call_with_array(void* module, void* const* items, ssize_t count) {
    auto kernel = (void* (*)(void*, void* const*, ssize_t))kernels_.at(methods_of(module));
    return around_([&] { return kernel(module, items, count); }, Arguments(items, count));
  }

  static bool is_generated(const Method* method) {
    constexpr size_t name_length = 52;
    Dl_info file;
    if (!method || !method->name || strcmp(method->name, "kernel") || !dladdr(method->function, &file)) return false;
    const char* name = strrchr(file.dli_fname, '/');
    return name && name[1] == 'c' && strcspn(name + 1, ".") == name_length;
  }

  static void* import(void* self, void* const* arguments, ssize_t count) {
    void* module = importer_(self, arguments, count);
    bool is_module = module && load<void*>((char*)module + 8) == dlsym(RTLD_DEFAULT, "PyModule_Type");
    Method* method = is_module ? methods_of(module) : nullptr;
    if (kernels_.count(method) || !is_generated(method)) return module;
    if (method->flags == takes_a_tuple) {
      kernels_[method] = std::exchange(method->function, (void*)call_with_tuple);
    } else if (method->flags == takes_an_array) {
      kernels_[method] = std::exchange(method->function, (void*)call_with_array);
    } else {
      missed_();
    }
    return module;
  }

 public:
  // Takes the GIL. Kernels are imported only once there are tensors, so the first operator is soon enough.
  // `missed` is called for a kernel that takes its arguments in an unknown way.
  static void watch(Around around, void (*missed)()) {
    if (around_) return;
    int lock = python<int>("PyGILState_Ensure");
    void* module = python<void*>("PyDict_GetItemString", python<void*>("PyImport_GetModuleDict"), "_imp");
    for (Method* method = module && !around_ ? methods_of(module) : nullptr; method && method->name; method++)
      if (!strcmp(method->name, "create_dynamic")) importer_ = Importer(std::exchange(method->function, (void*)import));
    missed_ = missed;
    around_ = around;
    python<void>("PyGILState_Release", lock);
  }

  static std::vector<c10::IValue> values(Arguments arguments, std::string_view roles) {
    std::vector<c10::IValue> found;
    for (uint8_t role : roles) {
      char* object = (char*)arguments.at(found.size());
      if (role & TensorOffset) found.emplace_back(*(at::Tensor*)(object + (role & TensorOffset)));
      else if (role & Real) found.emplace_back(python<double>("PyFloat_AsDouble", object));
      else found.emplace_back(python<int64_t>("PyLong_AsUnsignedLongLongMask", object));
    }
    return found;
  }
};

}  // namespace dbgext
