// An operator's arguments as JSON, which calls.py reads. A tensor is {"t": layout}, in the order of `tensors`.
#pragma once

#include <ATen/core/ivalue.h>

#include <charconv>
#include <string>
#include <vector>

#include "seen.h"

namespace dbgext {

// Whether it is or holds a Python subclass that keeps its values in other tensors, as a DTensor does.
inline bool has_wrapper(const c10::IValue& given) {
  if (given.isList()) return std::any_of(given.toListRef().begin(), given.toListRef().end(), has_wrapper);
  auto* impl = given.isTensor() ? given.unsafeToTensorImpl() : nullptr;
  if (!impl || !impl->key_set().has(c10::DispatchKey::Python) || impl->has_symbolic_sizes_strides()) return false;
  auto* storage = impl->unsafe_storage().unsafeGetStorageImpl();
  bool is_real = storage && storage->device_type() != c10::kMeta;
  return is_real && impl->numel() && !storage->_mutable_data_ptr_no_checks().get();
}

// The C++ object behind an instance of a custom class.
inline void* held_by(const c10::IValue& object) {
  const auto& slots = object.toObjectRef().slots();
  return !slots.empty() && slots[0].isCapsule() ? slots[0].toCapsule().get() : nullptr;
}

struct Description {
  std::string text;
  std::vector<Seen> tensors = {};

  template <class Integer>
  void number(Integer value) {
    char digits[24];
    text.append(digits, std::to_chars(digits, digits + sizeof digits, value).ptr);
  }

  void string(std::string_view value) {
    text += '"';
    for (unsigned char each : value) {
      if (each < ' ' || each == '"' || each == '\\') {
        text += {'\\', 'u', '0', '0', "0123456789abcdef"[each >> 4], "0123456789abcdef"[each & 15]};
      } else {
        text += each;
      }
    }
    text += '"';
  }

  template <class Items, class Add>
  void list(const Items& items, Add add) {
    text += '[';
    for (const auto& item : items) {
      add(item);
      text += ',';
    }
    if (text.back() == ',') text.pop_back();
    text += ']';
  }

  template <class Numbers>
  void numbers(const Numbers& all) {
    list(all, [&](auto each) { number(each); });
  }

  void tagged(const char* tag, std::initializer_list<int64_t> parts) {
    text.append("{\"").append(tag).append("\":");
    numbers(parts);
    text += '}';
  }

  void tensor(Seen seen) {
    text += "{\"t\":";
    if (seen.is_plain()) {
      text += '[';
      numbers(std::array<int64_t, 4>{int(seen.type), seen.device, seen.offset, int64_t(seen.storage_bytes)});
      text += ',';
      numbers(seen.sizes);
      text += ',';
      numbers(seen.strides);
      if (uint64_t bits = 0; seen.is_number) {
        std::memcpy(&bits, seen.first, seen.span);
        text += ',';
        number(bits);
      }
      text += ']';
    } else {
      text += "null";
    }
    text += '}';
    tensors.push_back(std::move(seen));
  }

  // Takes no reference to a tensor: that may need the GIL.
  void value(const c10::IValue& given) {
    auto bits = [](double real) { return load<int64_t>(&real); };
    if (given.isTensor()) {
      c10::TensorImpl* impl = given.unsafeToTensorImpl();
      return impl == c10::UndefinedTensorImpl::singleton() ? tagged("undefined", {}) : tensor(look_at(impl));
    }
    if (given.isNone()) return void(text += "null");
    if (given.isInt()) return number(given.toInt());
    if (given.isBool()) return void(text += given.toBool() ? "true" : "false");
    if (given.isDouble()) return tagged("real", {bits(given.toDouble())});
    if (given.isList()) return list(given.toListRef(), [&](const c10::IValue& item) { value(item); });
    if (given.isString()) return string(given.toStringRef());
    if (given.isDevice()) return tagged("device", {int(given.toDevice().type()), given.toDevice().index()});
    if (given.isComplexDouble()) {
      return tagged("complex", {bits(given.toComplexDouble().real()), bits(given.toComplexDouble().imag())});
    }
    if (given.isSymInt() || given.isSymFloat() || given.isSymBool()) return tagged("symbolic", {});
    if (given.isObject() && given.toObjectRef().name() == "__torch__.torch.classes.c10d.ReduceOp") {
      return tagged("reduction", {((const uint8_t*)held_by(given))[sizeof(c10::intrusive_ptr_target)]});
    }
    string(given.isGenerator() ? "generator" : given.isStorage() ? "storage" : "object");
  }
};

}  // namespace dbgext
