// The little of Python's C interface that the shim uses, without its headers. Callers hold the GIL.
#pragma once

#include <ATen/core/ivalue.h>
#include <dlfcn.h>

#include <string>
#include <utility>

#include "measure.h"

// Calls a function of Python's, which is looked up once.
#define PYTHON(Result, name, ...)                                                         \
  [](auto... arguments) {                                                                 \
    static auto function = (Result(*)(decltype(arguments)...))dlsym(RTLD_DEFAULT, #name); \
    return function(arguments...);                                                        \
  }(__VA_ARGS__)
#define PYTHON_OBJECT(name)                           \
  [] {                                                \
    static void* object = dlsym(RTLD_DEFAULT, #name); \
    return object;                                    \
  }()

namespace dbgext::python {

struct Method {  // PyMethodDef
  const char* name;
  void* function;
  int flags;
  const char* help;
};
constexpr int takes_a_tuple = 0x1, takes_keywords = 0x2, takes_an_array = 0x80;  // its flags

class Gil {
  int before_ = PYTHON(int, PyGILState_Ensure);

 public:
  ~Gil() { PYTHON(void, PyGILState_Release, before_); }
};

// An attribute, or null if the object is null or has none.
class Attribute {
  void* value_;

 public:
  Attribute(void* object, const char* name)
      : value_(object ? PYTHON(void*, PyObject_GetAttrString, object, name) : nullptr) {
    if (object && !value_) PYTHON(void, PyErr_Clear);
  }
  Attribute(const Attribute&) = delete;
  ~Attribute() { PYTHON(void, Py_DecRef, value_); }
  operator void*() const { return value_; }
};

inline void* type_of(void* object) { return load<void*>((char*)object + 8); }

inline size_t length_of(void* tuple_or_list) { return load<size_t>((char*)tuple_or_list + 16); }

inline bool is_a(void* object, void* type) {
  return object && type && PYTHON(int, PyType_IsSubtype, type_of(object), type);
}

inline void* item(void* table, const char* key) {
  return table ? PYTHON(void*, PyDict_GetItemString, table, key) : nullptr;
}

inline void* module_named(const char* name) {
  void* module = item(PYTHON(void*, PyImport_GetModuleDict), name);
  return is_a(module, PYTHON_OBJECT(PyModule_Type)) ? module : nullptr;
}

// A name in a module that has been imported.
inline void* global(const char* module, const char* name) {
  void* found = module_named(module);
  return found ? item(PYTHON(void*, PyModule_GetDict, found), name) : nullptr;
}

// What a class itself defines.
inline void* member(void* type, const char* name) {
  constexpr int dict_at = 264;
  return is_a(type, PYTHON_OBJECT(PyType_Type)) ? item(load<void*>((char*)type + dict_at), name) : nullptr;
}

inline Method* methods_of(void* module) {
  constexpr int methods_at = 64;
  char* definition = module ? PYTHON(char*, PyModule_GetDef, module) : nullptr;
  return definition ? load<Method*>(definition + methods_at) : nullptr;
}

// Replaces the C entry point of a built-in module's function, which Python code cannot see. Returns the old one.
inline void* replace_function(const char* module, const char* name, void* instead) {
  for (Method* method = methods_of(module_named(module)); method && method->name; method++) {
    if (!strcmp(method->name, name)) return std::exchange(method->function, instead);
  }
  return nullptr;
}

// Has `before` called with the object each time that a method of one of PyTorch's C classes is.
template <void (*before)(void* self)>
void watch_method(const char* type, const char* name) {
  constexpr int definition_at = 40;
  using Function = void* (*)(void*, void*, void*);
  void* descriptor = member(global("torch._C", type), name);
  if (!descriptor || type_of(descriptor) != PYTHON_OBJECT(PyMethodDescr_Type)) return;
  Method* method = load<Method*>((char*)descriptor + definition_at);
  if (method->flags & takes_an_array) return;
  static auto original = Function(method->function);
  method->function = (void*)+[](void* self, void* arguments, void* keywords) {
    before(self);
    return original(self, arguments, keywords);
  };
}

inline std::string text_of(void* object) {
  const char* text = is_a(object, PYTHON_OBJECT(PyUnicode_Type)) ? PYTHON(const char*, PyUnicode_AsUTF8, object) : "";
  if (!text) PYTHON(void, PyErr_Clear);
  return text ? text : "";
}

// Returns the C++ object in a tensor or a storage. Older releases keep it in a MaybeOwned, which starts with a flag.
template <class Held>
const Held& held_in(void* object) {
  char* inside = (char*)object + 16;
  return *(const Held*)(load<uint64_t>(inside) > 1 ? inside : inside + 8);
}

inline bool is_a_tensor(void* object) {
  static void* type = global("torch._C", "TensorBase");
  return is_a(object, type);
}

// A kernel's argument. What is no tensor, number, text or tuple of those counts as None.
inline c10::IValue value_of(void* object, int depth = 0) {
  if (!object || depth > 3 || object == PYTHON_OBJECT(_Py_NoneStruct)) return {};
  if (is_a_tensor(object)) return held_in<at::Tensor>(object);
  if (type_of(object) == PYTHON_OBJECT(PyBool_Type)) return object == PYTHON_OBJECT(_Py_TrueStruct);
  if (is_a(object, PYTHON_OBJECT(PyLong_Type))) return PYTHON(int64_t, PyLong_AsUnsignedLongLongMask, object);
  if (is_a(object, PYTHON_OBJECT(PyFloat_Type))) return PYTHON(double, PyFloat_AsDouble, object);
  if (is_a(object, PYTHON_OBJECT(PyUnicode_Type))) return text_of(object);
  if (is_a(object, PYTHON_OBJECT(PyTuple_Type))) {
    c10::impl::GenericList items(c10::AnyType::get());
    for (size_t n = 0; n < length_of(object); n++)
      items.push_back(value_of(PYTHON(void*, PyTuple_GetItem, object, n), depth + 1));
    return items;
  }
  // Triton's descriptors and reinterpreted tensors have a `base`, and its constants a `value`.
  Attribute base(object, "base");
  return base ? value_of(base, depth + 1) : value_of(Attribute(object, "value"), depth + 1);
}

}  // namespace dbgext::python
