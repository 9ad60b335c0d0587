// Sees the C++ kernels that torch.compile generates, which Python calls past the dispatcher.
// Each is an extension module with one function, whose C entry point is replaced as Python imports it.
#pragma once

#include <c10/util/FunctionRef.h>

#include <unordered_map>
#include <vector>

#include "python_api.h"

namespace dbgext {

struct KernelCall {
  std::vector<c10::IValue> arguments;
  // These are empty for a kernel of torch.compile, which the writer finds in the generated module.
  std::string declaration = {};
  std::string file = {};
};

using AroundAKernel = void* (*)(c10::function_ref<void*()> kernel, const KernelCall& call);

class Kernels {
  using Importer = void* (*)(void*, void* const*, ssize_t);
  static inline Importer importer_;
  static inline AroundAKernel around_;
  static inline void (*missed_)();
  static inline auto& kernels_ = *new std::unordered_map<python::Method*, void*>;  // guarded by the GIL

  static void* call_with_tuple(void* module, void* tuple) {
    auto kernel = (void* (*)(void*, void*))kernels_.at(python::methods_of(module));
    return around_([&] { return kernel(module, tuple); }, {python::value_of(tuple).toListRef().vec()});
  }

  static void* call_with_array(void* module, void* const* items, ssize_t count) {
    auto kernel = (void* (*)(void*, void* const*, ssize_t))kernels_.at(python::methods_of(module));
    KernelCall call;
    for (ssize_t n = 0; n < count; n++) call.arguments.push_back(python::value_of(items[n]));
    return around_([&] { return kernel(module, items, count); }, call);
  }

  static bool is_generated(const python::Method* method) {
    constexpr size_t name_length = 52;
    Dl_info file;
    if (!method || !method->name || strcmp(method->name, "kernel") || !dladdr(method->function, &file)) return false;
    const char* name = strrchr(file.dli_fname, '/');
    return name && name[1] == 'c' && strcspn(name + 1, ".") == name_length;
  }

  static void* import(void* self, void* const* arguments, ssize_t count) {
    void* module = importer_(self, arguments, count);
    bool is_module = module && python::type_of(module) == PYTHON_OBJECT(PyModule_Type);
    python::Method* method = is_module ? python::methods_of(module) : nullptr;
    if (kernels_.count(method) || !is_generated(method)) return module;
    if (method->flags == python::takes_a_tuple) {
      kernels_[method] = std::exchange(method->function, (void*)call_with_tuple);
    } else if (method->flags == python::takes_an_array) {
      kernels_[method] = std::exchange(method->function, (void*)call_with_array);
    } else {
      missed_();
    }
    return module;
  }

 public:
  // Kernels are imported only once there are tensors, so the first operator is soon enough.
  // `missed` is called for a kernel that takes its arguments in an unknown way.
  static void watch(AroundAKernel around, void (*missed)()) {
    around_ = around;
    missed_ = missed;
    importer_ = Importer(python::replace_function("_imp", "create_dynamic", (void*)import));
  }
};

}  // namespace dbgext
