// Seen: where a tensor lies. It holds no reference to the tensor, so it outlasts it, as a CUDA graph needs.
#pragma once

#include <ATen/core/ivalue.h>

#include <typeinfo>

#include "measure.h"
#include "mirrors.h"

namespace dbgext {

constexpr int64_t vast_elements = 1 << 28, vast_repeats = 16;  // see TensorView.is_vast

// A tensor is plain if it lies in ordinary memory or on a GPU, in a type that `measure` knows, and is not vast.
// The writer reads the rest.
struct Seen {
  c10::TensorImpl* handle = nullptr;
  c10::StorageImpl* storage = nullptr;
  int device = -1;             // of a GPU
  const char* data = nullptr;  // of the storage
  size_t storage_bytes = 0;
  Element element = Element::Other;
  c10::ScalarType type = c10::ScalarType::Undefined;
  int64_t offset = 0;
  c10::SmallVector<int64_t, 5> sizes = {}, strides = {};
  const char* first = nullptr;
  size_t span = 0;      // the bytes from the first element to the end of the last
  size_t bytes = 0;     // of its elements
  uint64_t layout = 0;  // a hash
  bool is_number = false;
  bool is_contiguous = false;

  // Its part in an operator.
  bool may_be_written = false;
  bool is_unread = false;  // the operator only overwrites it
  bool is_measured = false;
  bool is_out_of_reach = false;  // its present values are not those that the operator had
  bool is_pinned = false;        // the host's, but a GPU's stream is writing it
  bool is_in_doubt = false;      // another stream may still be writing it
  uint64_t tag = 0;              // of its measurement in a CUDA graph
  // Views of the same values in the same order share one measurement, which only the first takes.
  std::shared_ptr<Measurement> shared = {};
  bool is_measured_earlier = false;

  bool is_plain() const { return element != Element::Other; }
  bool is_on_a_gpu() const { return device >= 0; }
  bool is_whole() const { return is_plain() && bytes == storage_bytes; }
  bool contains(const Seen& other) const { return first <= other.first && other.first + other.span <= first + span; }
  bool overlaps(const Seen& other) const { return first < other.first + other.span && other.first < first + span; }
  std::pair<const char*, size_t> range() const {
    return {is_plain() ? first : data, is_plain() ? span : storage_bytes};
  }
  Strided strided() const { return {first, element, int(sizes.size()), sizes.data(), strides.data()}; }

  Seen without_a_part() const {
    Seen copy = *this;
    copy.may_be_written = copy.is_unread = copy.is_measured = copy.is_out_of_reach = copy.is_in_doubt = false;
    copy.tag = 0;
    copy.shared = nullptr;
    copy.is_measured_earlier = false;
    return copy;
  }
};

inline Element element_of(c10::TensorImpl* impl) {
  using Key = c10::DispatchKey;
  auto keys = impl->key_set();
  if (typeid(*impl) != typeid(c10::TensorImpl) || keys.has(Key::Python) || keys.has(Key::Conjugate) ||
      keys.has(Key::Negative) || keys.has(Key::ZeroTensor) || impl->has_symbolic_sizes_strides() ||
      impl->dim() > most_axes || !impl->dtype().isScalarType()) {
    return Element::Other;
  }
  constexpr std::pair<c10::ScalarType, Element> elements[] = {
      {c10::kFloat, Element::F32},        {c10::kBFloat16, Element::BF16},
      {c10::kHalf, Element::F16},         {c10::kLong, Element::I64},
      {c10::kDouble, Element::F64},       {c10::kBool, Element::U8},
      {c10::kByte, Element::U8},          {c10::kChar, Element::I8},
      {c10::kShort, Element::I16},        {c10::kInt, Element::I32},
      {c10::kUInt16, Element::U16},       {c10::kUInt32, Element::U32},
      {c10::kUInt64, Element::U64},       {c10::kFloat8_e4m3fn, Element::E4M3},
      {c10::kFloat8_e5m2, Element::E5M2},
  };
  c10::ScalarType wanted = c10::typeMetaToScalarType(impl->dtype());
  for (auto [type, element] : elements) {
    if (type == wanted) return element;
  }
  return Element::Other;
}

inline Seen seen_in_place(c10::TensorImpl* impl) {
  Seen seen{impl};
  c10::StorageImpl* storage = impl->unsafe_storage().unsafeGetStorageImpl();
  if (!storage || storage->sym_nbytes().is_heap_allocated()) return seen;
  bool is_on_a_gpu = is_nvidias(storage->device_type());
  if (storage->device_type() != c10::kCPU && !is_on_a_gpu) return seen;
  seen.storage = storage;
  seen.device = is_on_a_gpu ? storage->device().index() : -1;
  seen.data = (const char*)storage->_mutable_data_ptr_no_checks().get();  // never copies on write
  seen.storage_bytes = storage->nbytes();
  Element element = element_of(impl);
  if (element == Element::Other) return seen;
  int64_t last = 0, start = impl->storage_offset() * impl->itemsize();
  seen.layout = mix(start * 32 + int(element));
  seen.sizes.assign(impl->sizes().begin(), impl->sizes().end());
  seen.strides.assign(impl->strides().begin(), impl->strides().end());
  for (size_t axis = 0; axis < seen.sizes.size(); axis++) {
    if (seen.strides[axis] < 0) return {impl};
    last += (seen.sizes[axis] - 1) * seen.strides[axis];
    seen.layout = mix(seen.layout + seen.sizes[axis]) + seen.strides[axis];
  }
  size_t span = impl->numel() ? (last + 1) * impl->itemsize() : 0;
  if (span && (!seen.data || start + span > seen.storage_bytes)) return {impl};
  if (impl->numel() > vast_elements && impl->numel() > vast_repeats * (last + 1)) return seen;
  seen.element = element;
  seen.type = c10::typeMetaToScalarType(impl->dtype());
  seen.offset = impl->storage_offset();
  seen.first = seen.data + start;
  seen.span = span;
  seen.bytes = impl->numel() * impl->itemsize();
  seen.is_number = impl->is_wrapped_number();
  seen.is_contiguous = impl->is_contiguous();
  return seen;
}

// A tensor on a device that has no meter is seen in its mirror.
inline Seen look_at(c10::TensorImpl* impl) {
  c10::TensorImpl* mirror = Mirrors::is_needed_by(impl) ? mirrors->of(impl) : nullptr;
  Seen seen = seen_in_place(mirror ? mirror : impl);
  seen.handle = impl;
  if (mirror) seen.storage = nullptr;  // it changes at each copy, which is no kernel's doing
  return seen;
}

}  // namespace dbgext
