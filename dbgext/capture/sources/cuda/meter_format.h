// Describes a tensor to the kernels of meter.cu, and reads what they send back.
#pragma once

#include <optional>

#include "../shim/shared/measure.h"
#include "meter.cu"

namespace dbgext::cuda {

enum class Kind { Float, Signed, Unsigned };

struct ElementType {
  const char* name;
  Kind kind;
  unsigned bytes;
  unsigned stored_bytes;  // in a run, and so in the checksum
  uint64_t infinity = 0;  // its bits, if it has one
};

// In the order of `Element`. A tensor of the first can only be empty.
constexpr ElementType element_types[] = {
    {"other", Kind::Unsigned, 1, 1},
    {"f32", Kind::Float, 4, 4, 0x7F800000},
    {"f64", Kind::Float, 8, 8, 0x7FF0000000000000},
    {"f16", Kind::Float, 2, 2, 0x7C00},
    {"bf16", Kind::Float, 2, 4, 0x7F80},
    {"i8", Kind::Signed, 1, 1},
    {"i16", Kind::Signed, 2, 2},
    {"i32", Kind::Signed, 4, 4},
    {"i64", Kind::Signed, 8, 8},
    {"u8", Kind::Unsigned, 1, 1},
    {"u16", Kind::Unsigned, 2, 2},
    {"u32", Kind::Unsigned, 4, 4},
    {"u64", Kind::Unsigned, 8, 8},
    {"e4m3", Kind::Float, 1, 4},
    {"e5m2", Kind::Float, 1, 4, 0x7C},
};
static_assert(std::size(element_types) == int(Element::E5M2) + 1);
static_assert(kernel::page_bytes == block_bytes && kernel::buckets == sketch_size);

// Returns nothing for a tensor that the kernels cannot read.
inline std::optional<kernel::Layout> layout_of(const Strided& tensor) {
  constexpr uint64_t most_values = uint64_t(1) << 38;  // a thread counts in 32 bits
  const int64_t bytes = element_types[int(tensor.element)].bytes;
  kernel::Layout layout = {tensor.first, 0, unsigned(bytes), 0, false, {}};
  if (std::count(tensor.sizes, tensor.sizes + tensor.rank, 0)) return layout;
  if (tensor.element == Element::Other || uintptr_t(tensor.first) % bytes) return {};
  layout.count = 1;
  for (int n = tensor.rank - 1; n >= 0; n--) {
    const uint64_t size = tensor.sizes[n];
    if (size == 1) continue;
    if (__builtin_mul_overflow(layout.count, size, &layout.count) || layout.count > most_values) return {};
    const int64_t stride = tensor.strides[n] * bytes;
    kernel::Axis* inner = layout.rank ? &layout.axes[layout.rank - 1] : nullptr;
    if (inner && stride == int64_t(inner->size) * inner->stride) {
      inner->size *= size;
    } else if (layout.rank < kernel::most_axes) {
      layout.axes[layout.rank++] = {size, 0, stride};
    } else {
      return {};
    }
  }
  if (!layout.rank) layout.axes[layout.rank++] = {1, 0, bytes};
  const int64_t alignment = bytes == 1 ? 8 : 16;
  layout.has_whole_groups = layout.axes[0].stride == bytes && uintptr_t(tensor.first) % alignment == 0 &&
                            (layout.rank == 1 || layout.axes[0].size % kernel::group_size == 0);
  for (unsigned n = 1; n < layout.rank; n++) {
    layout.axes[n - 1].reciprocal = ~uint64_t(0) / layout.axes[n - 1].size;
    layout.has_whole_groups &= layout.axes[n].stride % alignment == 0;
  }
  return layout;
}

// Undoes the kernels' `ordered`.
inline uint64_t extreme_of(uint64_t ordered, Kind kind) {
  constexpr uint64_t sign = uint64_t(1) << 63;
  if (kind == Kind::Unsigned) return ordered;
  return kind == Kind::Float && !(ordered & sign) ? ~ordered : ordered ^ sign;
}

inline bool has_float_sketch(const ElementType& type) { return type.kind == Kind::Float && type.bytes < 8; }

inline Measurement measurement_of(const kernel::Result& result) {
  const int64_t count = result.label.count, dense = 1;
  if (count <= int64_t(sketch_size)) {
    alignas(8) char values[sketch_size * sizeof(double)];
    std::memcpy(values, result.totals, sizeof values);
    return measure({values, Element(result.label.element), 1, &count, &dense});
  }
  OwnFloatingPoint guard;
  const ElementType& type = element_types[result.label.element];
  const auto& totals = result.totals;
  auto real = [&](int total) { return load<double>(&totals[total]); };
  Measurement made;
  made.checksum = totals[kernel::checksum_at];
  made.low = extreme_of(~totals[kernel::inverted_low_at], type.kind);
  made.high = extreme_of(totals[kernel::high_at], type.kind);
  made.nan = totals[kernel::nan_at];
  made.inf = totals[kernel::inf_at];
  made.negative_inf = totals[kernel::negative_inf_at];
  made.first_nan = ~totals[kernel::inverted_first_nan_at];
  const double finite = std::max<int64_t>(1, count - made.nan - made.inf);
  made.mean = real(kernel::sum_at) / finite + real(kernel::shrunk_outliers_at) / finite / kernel::shrink;
  made.sketched.norm = std::sqrt(real(kernel::squares_at));
  made.sketched.zeros = totals[kernel::zeros_at];
  made.sketched.outliers = totals[kernel::outliers_at];
  if (has_float_sketch(type)) {
    float numbers[sketch_size];
    for (size_t n = 0; n < sketch_size; n++) numbers[n] = real(n);
    std::memcpy(made.sketched.numbers, numbers, sizeof numbers);
  } else {
    std::memcpy(made.sketched.numbers, totals, sizeof made.sketched.numbers);
  }
  return made;
}

}  // namespace dbgext::cuda
