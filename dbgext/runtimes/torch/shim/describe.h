// An operator's arguments as JSON, which calls.py reads. A tensor is {"t": layout}, in the order of `tensors`.
#pragma once

#include <ATen/core/ivalue.h>

#include <charconv>
#include <string>
#include <typeinfo>
#include <vector>

#include "measure.h"
#include "mirrors.h"

namespace dbgext {

constexpr int64_t vast_elements = 1 << 28, vast_repeats = 16;  // see TensorView.is_vast

// A tensor is plain if it lies in ordinary memory, in a type that `measure` knows, and is not vast.
// The writer reads the rest.
struct Seen {
  c10::TensorImpl* impl;
  Element element = Element::Other;
  const char* data = nullptr;  // of the storage
  size_t storage_bytes = 0;
  const char* first = nullptr;
  size_t span = 0;     // the bytes from the first element to the end of the last
  uint64_t layout = 0;  // a hash
  c10::TensorImpl* original = impl;  // on a device, if `impl` is its mirror

  bool is_plain() const { return element != Element::Other; }
  std::pair<const char*, size_t> range() const { return is_plain() ? std::pair(first, span) : std::pair(data, storage_bytes); }
  size_t bytes() const { return impl->numel() * impl->itemsize(); }
  Strided strided() const {
    return {first, element, int(impl->dim()), impl->sizes().data(), impl->strides().data()};
  }
};

inline Element element_of(c10::TensorImpl* impl) {
  using Key = c10::DispatchKey;
  auto keys = impl->key_set();
  if (typeid(*impl) != typeid(c10::TensorImpl) || keys.has(Key::Python) || keys.has(Key::Conjugate) ||
      keys.has(Key::Negative) || keys.has(Key::ZeroTensor) || impl->has_symbolic_sizes_strides() ||
      impl->dim() > most_axes || !impl->dtype().isScalarType())
    return Element::Other;
  switch (c10::typeMetaToScalarType(impl->dtype())) {
    case c10::kFloat: return Element::F32;
    case c10::kDouble: return Element::F64;
    case c10::kHalf: return Element::F16;
    case c10::kBFloat16: return Element::BF16;
    case c10::kChar: return Element::I8;
    case c10::kShort: return Element::I16;
    case c10::kInt: return Element::I32;
    case c10::kLong: return Element::I64;
    case c10::kByte: case c10::kBool: return Element::U8;
    case c10::kUInt16: return Element::U16;
    case c10::kUInt32: return Element::U32;
    case c10::kUInt64: return Element::U64;
    default: return Element::Other;
  }
}

inline Seen look_at(c10::TensorImpl* impl) {
  Seen seen{impl};
  auto* storage = impl->unsafe_storage().unsafeGetStorageImpl();
  if (!storage || storage->device_type() != c10::kCPU || storage->sym_nbytes().is_heap_allocated()) return seen;
  seen.data = (const char*)storage->_mutable_data_ptr_no_checks().get();  // never copies on write
  seen.storage_bytes = storage->nbytes(), seen.element = element_of(impl);
  if (!seen.is_plain()) return seen;
  int64_t last = 0, offset = impl->storage_offset() * impl->itemsize();
  seen.layout = mix(offset * 16 + int(seen.element));
  for (int64_t axis = 0; axis < impl->dim(); axis++) {
    int64_t size = impl->sizes()[axis], stride = impl->strides()[axis];
    if (stride < 0) return {impl};
    last += (size - 1) * stride, seen.layout = mix(seen.layout + size) + stride;
  }
  seen.first = seen.data + offset, seen.span = impl->numel() ? (last + 1) * impl->itemsize() : 0;
  if (seen.span && (!seen.data || offset + seen.span > seen.storage_bytes)) return {impl};
  bool is_vast = impl->numel() > vast_elements && impl->numel() > vast_repeats * (last + 1);
  return is_vast ? Seen{impl, Element::Other, seen.data, seen.storage_bytes} : seen;
}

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
  std::vector<Seen> tensors;
  bool has_mirrors = false;  // it has ever had one

  template <class Integer>
  void number(Integer value) {
    char digits[24];
    text.append(digits, std::to_chars(digits, digits + sizeof digits, value).ptr);
  }

  void string(std::string_view value) {
    text += '"';
    for (unsigned char each : value) {
      if (each < ' ' || each == '"' || each == '\\')
        text += {'\\', 'u', '0', '0', "0123456789abcdef"[each >> 4], "0123456789abcdef"[each & 15]};
      else
        text += each;
    }
    text += '"';
  }

  template <class Items, class Add>
  void list(const Items& items, Add add) {
    text += '[';
    for (const auto& item : items) add(item), text += ',';
    if (text.back() == ',') text.pop_back();
    text += ']';
  }

  void tagged(const char* tag, std::initializer_list<int64_t> numbers) {
    text += "{\"", text += tag, text += "\":", list(numbers, [&](int64_t each) { number(each); }), text += '}';
  }

  void tensor(c10::TensorImpl* impl) {
    if (impl == c10::UndefinedTensorImpl::singleton()) return tagged("undefined", {});
    auto* mirror = Mirrors::is_on_a_device(impl) ? mirrors->of(impl) : nullptr;
    Seen& seen = tensors.emplace_back(look_at(mirror ? mirror : impl));
    seen.original = std::exchange(impl, seen.impl), has_mirrors |= bool(mirror);
    if (!seen.is_plain()) return void(text += "{\"t\":null}");
    text += "{\"t\":[", number(int(c10::typeMetaToScalarType(impl->dtype())));
    text += ',', number(impl->storage_offset()), text += ',', number(seen.storage_bytes);
    for (auto numbers : {impl->sizes(), impl->strides()}) text += ',', list(numbers, [&](int64_t each) { number(each); });
    if (impl->is_wrapped_number()) {
      uint64_t bits = 0;
      std::memcpy(&bits, seen.first, seen.span);
      text += ',', number(bits);
    }
    text += "]}";
  }

  // Takes no reference to a tensor: that may need the GIL.
  void value(const c10::IValue& given) {
    auto bits = [](double real) { return load<int64_t>(&real); };
    if (given.isTensor()) tensor(given.unsafeToTensorImpl());
    else if (given.isNone()) text += "null";
    else if (given.isInt()) number(given.toInt());
    else if (given.isBool()) text += given.toBool() ? "true" : "false";
    else if (given.isDouble()) tagged("real", {bits(given.toDouble())});
    else if (given.isList()) list(given.toListRef(), [&](const c10::IValue& item) { value(item); });
    else if (given.isString()) string(given.toStringRef());
    else if (given.isDevice()) tagged("device", {int(given.toDevice().type()), given.toDevice().index()});
    else if (given.isComplexDouble()) tagged("complex", {bits(given.toComplexDouble().real()), bits(given.toComplexDouble().imag())});
    else if (given.isSymInt() || given.isSymFloat() || given.isSymBool()) tagged("symbolic", {});
    else if (given.isObject() && given.toObjectRef().name() == "__torch__.torch.classes.c10d.ReduceOp")
      tagged("reduction", {((const uint8_t*)held_by(given))[sizeof(c10::intrusive_ptr_target)]});
    else string(given.isGenerator() ? "generator" : given.isStorage() ? "storage" : "object");
  }
};

}  // namespace dbgext
