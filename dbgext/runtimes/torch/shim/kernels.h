// Sees the kernels that torch.compile generates, which Python calls past the dispatcher.
// Each is an extension module with one function, whose C entry point is replaced as Python imports it.
#pragma once

#include <ATen/core/ivalue.h>
#include <dlfcn.h>

#include <string_view>
#include <unordered_map>

#include "module_calls.h"

namespace dbgext {

// What the writer says of each argument; see sites.py. The bits from 3 up are where in a Python tensor
// its at::Tensor lies, and are 0 for a number.
enum Role : uint8_t { Written = 1, Read = 2, Real = 4, TensorOffset = 0xf8 };

class Kernels {
 public:
  using Function = void* (*)(void* module, void* arguments);
  using Around = void* (*)(Function kernel, void* module, void* arguments);

 private:
  struct Method { const char* name; void* function; int flags; const char* help; };  // PyMethodDef
  using Importer = void* (*)(void*, void* const*, ssize_t);
  static inline Importer importer_;
  static inline Around around_;
  static inline auto& kernels_ = *new std::unordered_map<Method*, Function>;  // guarded by the GIL

  static Method* methods_of(void* module) {
    constexpr int methods_at = 64;
    char* definition = python<char*>("PyModule_GetDef", module);
    return definition ? load<Method*>(definition + methods_at) : nullptr;
  }

  static void* call(void* module, void* arguments) { return around_(kernels_.at(methods_of(module)), module, arguments); }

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
    if (!kernels_.count(method) && is_generated(method))
      kernels_[method] = Function(std::exchange(method->function, (void*)call));
    return module;
  }

 public:
  // Takes the GIL. Kernels are imported only once there are tensors, so the first operator is soon enough.
  static void watch(Around around) {
    if (around_) return;
    int lock = python<int>("PyGILState_Ensure");
    void* module = python<void*>("PyDict_GetItemString", python<void*>("PyImport_GetModuleDict"), "_imp");
    for (Method* method = module && !around_ ? methods_of(module) : nullptr; method && method->name; method++)
      if (!strcmp(method->name, "create_dynamic")) importer_ = Importer(std::exchange(method->function, (void*)import));
    around_ = around;
    python<void>("PyGILState_Release", lock);
  }

  static size_t count(void* arguments) { return load<size_t>((char*)arguments + 16); }

  static std::vector<c10::IValue> values(void* arguments, std::string_view roles) {
    static auto item = (char* (*)(void*, ssize_t))dlsym(RTLD_DEFAULT, "PyTuple_GetItem");
    std::vector<c10::IValue> found;
    for (uint8_t role : roles) {
      char* object = item(arguments, found.size());
      if (role & TensorOffset) found.emplace_back(*(at::Tensor*)(object + (role & TensorOffset)));
      else if (role & Real) found.emplace_back(python<double>("PyFloat_AsDouble", object));
      else found.emplace_back(python<int64_t>("PyLong_AsUnsignedLongLongMask", object));
    }
    return found;
  }
};

}  // namespace dbgext
