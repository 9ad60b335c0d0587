// The tensors on which a meter is tried before it is trusted, and how its results are compared with the CPU's.
#pragma once

#include <vector>

#include "meter_format.h"

namespace dbgext::cuda {

struct TrialView {
  int64_t sizes[2], strides[2];

  Strided of(const char* first, Element element) const { return {first, element, 2, sizes, strides}; }
};

// Returns views of `count` values that take each way through the kernels.
inline std::vector<TrialView> trial_views(int64_t count) {
  return {{{1, count - 3}, {0, 1}}, {{80, 64}, {72, 1}}, {{37, 70}, {1, 37}}, {{3, 5}, {1, 4}}};
}

// Writes values that are mostly ordinary. Those at 2048 and after begin with NaN and both infinities.
inline void fill_trial(char* values, int64_t count, const ElementType& type) {
  const uint64_t sign = uint64_t(1) << (8 * type.bytes - 1);
  const uint64_t specials[] = {~uint64_t(0), type.infinity, type.infinity | sign, sign, ~sign};
  for (int64_t n = 0; n < count; n++) {
    uint64_t bits = n % 11 ? mix(n) : 0;
    if (type.kind == Kind::Float) bits &= ~(sign >> 1);  // so it is below 2
    if (size_t(n - 2048) < std::size(specials)) bits = specials[n - 2048];
    std::memcpy(values + n * type.bytes, &bits, type.bytes);
  }
}

// Returns the name of something that differs by more than rounding, or null.
inline const char* disagreement(const Measurement& ours, const Measurement& cpu, const ElementType& type) {
  OwnFloatingPoint guard;
  auto is_near = [&](double one, double other) {
    return std::abs(one - other) <= 0x1p-22 * (cpu.sketched.norm + std::abs(other));
  };
  auto is_same_extreme = [&](uint64_t one, uint64_t other) {
    return type.kind == Kind::Float ? load<double>(&one) == load<double>(&other) : one == other;
  };
  auto number = [&](const Measurement& of, size_t n) -> double {
    return has_float_sketch(type) ? load<float>(of.sketched.numbers + 4 * n)
                                  : load<double>(of.sketched.numbers + 8 * n);
  };
  if (ours.checksum != cpu.checksum) return "checksum";
  if (!is_same_extreme(ours.low, cpu.low)) return "minimum";
  if (!is_same_extreme(ours.high, cpu.high)) return "maximum";
  if (ours.nan != cpu.nan || ours.first_nan != cpu.first_nan) return "NaNs";
  if (ours.inf != cpu.inf || ours.negative_inf != cpu.negative_inf) return "infinities";
  if (ours.sketched.zeros != cpu.sketched.zeros) return "zeros";
  if (ours.sketched.outliers != cpu.sketched.outliers) return "outliers";
  if (!(std::abs(ours.mean - cpu.mean) <= 0x1p-40 * (cpu.sketched.norm + std::abs(cpu.mean)))) return "mean";
  if (!is_near(ours.sketched.norm, cpu.sketched.norm)) return "norm";
  for (size_t n = 0; n < sketch_size; n++) {
    if (!is_near(number(ours, n), number(cpu, n))) return "sketch";
  }
  return nullptr;
}

}  // namespace dbgext::cuda
