// Sees the launches of Triton's kernels, through the `run` methods of the classes that Triton and Inductor keep
// them in. The wrappers are written in C, so they add no frame to a traceback, and Dynamo does not trace them.
#pragma once

#include "kernels.h"

namespace dbgext {

class Triton {
  static inline AroundAKernel around_;
  using ClassBuilder = void* (*)(void*, void* const*, ssize_t, void*);
  static inline ClassBuilder build_class_;

  static void* forward(void* original, void* arguments, void* keywords) {
    return PYTHON(void*, PyObject_Call, original, arguments, keywords);
  }

  static void* run_generated(void* original, void* arguments, void* keywords) {
    KernelCall call;
    for (size_t n = 1; n < python::length_of(arguments); n++) {
      call.arguments.push_back(python::value_of(PYTHON(void*, PyTuple_GetItem, arguments, n)));
    }
    return around_([&] { return forward(original, arguments, keywords); }, call);
  }

  // Each decorator keeps what it wraps as `fn`. The result is borrowed from the outermost.
  static void* function_in(void* kernel) {
    for (int depth = 0; kernel && python::type_of(kernel) != PYTHON_OBJECT(PyFunction_Type); depth++) {
      kernel = depth < 16 ? (void*)python::Attribute(kernel, "fn") : nullptr;
    }
    return kernel;
  }

  static void* run_users(void* original, void* arguments, void* keywords) {
    size_t given = python::length_of(arguments);
    void* kernel = given ? PYTHON(void*, PyTuple_GetItem, arguments, size_t(0)) : nullptr;
    void* function = function_in(kernel);
    python::Attribute names(kernel, "arg_names");
    bool only_compiles = python::item(keywords, "warmup") == PYTHON_OBJECT(_Py_TrueStruct);
    if (only_compiles || !function || !python::is_a(names, PYTHON_OBJECT(PyList_Type))) {
      return forward(original, arguments, keywords);
    }
    KernelCall call;
    call.declaration = "kernel::" + python::text_of(python::Attribute(function, "__name__")) + '(';
    call.file = python::text_of(python::Attribute(python::Attribute(function, "__code__"), "co_filename"));
    for (size_t n = 0; n < python::length_of(names); n++) {
      std::string name = python::text_of(PYTHON(void*, PyList_GetItem, (void*)names, n));
      void* argument =
          n + 1 < given ? PYTHON(void*, PyTuple_GetItem, arguments, n + 1) : python::item(keywords, name.c_str());
      if (!argument) continue;
      call.declaration += (call.arguments.empty() ? "Any(a!) " : ", Any(a!) ") + name;
      call.arguments.push_back(python::value_of(argument));
    }
    call.declaration += ") -> ()";
    return around_([&] { return forward(original, arguments, keywords); }, call);
  }

  struct Launcher {
    const char* module;
    const char* type;
    python::Method run;
  };
  static constexpr int flags = python::takes_a_tuple | python::takes_keywords;
  // An Autotuner's trials are inside its call, and so are left out.
  static inline Launcher launchers_[] = {
      {"triton.runtime.jit", "JITFunction", {"run", (void*)run_users, flags, nullptr}},
      {"triton.runtime.interpreter", "InterpretedFunction", {"run", (void*)run_users, flags, nullptr}},
      {"triton.runtime.autotuner", "Autotuner", {"run", (void*)run_users, flags, nullptr}},
      {"torch._inductor.runtime.triton_heuristics", "CachingAutotuner", {"run", (void*)run_generated, flags, nullptr}},
  };

  static void wrap(void* type, Launcher& launcher) {
    void* original = python::member(type, "run");
    if (!original) return;
    void* function = PYTHON(void*, PyCFunction_NewEx, &launcher.run, original, (void*)nullptr);
    void* method = function ? PYTHON(void*, PyInstanceMethod_New, function) : nullptr;
    if (!method || PYTHON(int, PyObject_SetAttrString, type, "run", method)) PYTHON(void, PyErr_Clear);
    PYTHON(void, Py_DecRef, function);
    PYTHON(void, Py_DecRef, method);
  }

  static void* build_class(void* self, void* const* arguments, ssize_t count, void* keywords) {
    void* type = build_class_(self, arguments, count, keywords);
    if (!type || count < 2) return type;
    std::string name = python::text_of(arguments[1]);
    for (Launcher& each : launchers_) {
      if (name == each.type && python::text_of(python::member(type, "__module__")) == each.module) wrap(type, each);
    }
    return type;
  }

 public:
  // Wraps the classes that exist, and the others as they are defined.
  static void watch(AroundAKernel around) {
    around_ = around;
    for (Launcher& each : launchers_) wrap(python::global(each.module, each.type), each);
    build_class_ = ClassBuilder(python::replace_function("builtins", "__build_class__", (void*)build_class));
  }
};

}  // namespace dbgext
