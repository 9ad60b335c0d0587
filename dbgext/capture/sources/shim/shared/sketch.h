// A tensor's sketch and norm, as tensor/sketch.py defines them.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

namespace dbgext {

constexpr size_t sketch_size = 32;

struct Sketched {
  double norm = 0;
  int64_t zeros = 0;
  uint64_t outliers = 0;                            // 0 if there are none
  char numbers[sketch_size * sizeof(double)] = {};  // floats for a tensor of floats, and else doubles
};

// For one number, or for a vector of them.
template <class Bits>
constexpr void scramble(Bits& bits) {
  bits = (bits + 1) * 0x9E3779B1;
  bits = (bits ^ bits >> 16) * 0x85EBCA6B;
  bits = (bits ^ bits >> 13) * 0xC2B2AE35;
  bits ^= bits >> 16;
}

constexpr size_t sketch_group = 8;

alignas(64) constexpr auto sketch_weights = [] {
  std::array<std::array<double, sketch_group>, 256> table{};
  for (uint32_t row = 0; row < table.size(); row++) {
    for (uint32_t lane = 0; lane < sketch_group; lane++) {
      uint32_t bits = sketch_group * std::min(row, 255 - row) + lane;
      scramble(bits);
      table[row][lane] = (row >> lane & 1 ? -1.0 : 1.0) * (192 + (bits & 127)) / 256;
    }
  }
  return table;
}();

// Takes the values in blocks of at most `most_at_once`. Only the last may end within a group.
template <class T, size_t most_at_once>
class Sketch {
  using Quad [[gnu::vector_size(32), gnu::aligned(8), gnu::may_alias]] = double;
  using Words [[gnu::vector_size(32)]] = uint32_t;
  static constexpr double huge = 0x1p60;

  Quad sums_[sketch_size] = {};
  T first_values_[sketch_size];
  double squares_ = 0;
  size_t count_ = 0;
  Sketched made_;

  static void widen(const T* values, Quad& wide) {
#ifdef __AVX2__
    if constexpr (std::is_same_v<T, float>) {  // GCC would take three instructions
      wide = _mm256_cvtps_pd(_mm_loadu_ps(values));
      return;
    }
#endif
    wide = Quad{double(values[0]), double(values[1]), double(values[2]), double(values[3])};
  }

  // Returns the sum of their squares.
  double add_groups(const T* values, size_t groups) {
    uint32_t bits[most_at_once / sketch_group];
    for (size_t at = 0; at < groups; at += 8) {
      Words some = Words{0, 1, 2, 3, 4, 5, 6, 7} + uint32_t(count_ / sketch_group + at);
      scramble(some);
      std::memcpy(bits + at, &some, sizeof some);
    }
    Quad squares = {};
    for (size_t at = 0; at < groups; at++) {
      auto* weights = reinterpret_cast<const Quad*>(&sketch_weights[bits[at] & 255]);
      Quad low, high;
      widen(values + at * sketch_group, low);
      widen(values + at * sketch_group + 4, high);
      sums_[bits[at] >> 8 & (sketch_size - 1)] += low * weights[0] + high * weights[1];
      squares += low * low + high * high;
    }
    return squares[0] + squares[1] + squares[2] + squares[3];
  }

  void leave_out_outliers(T* values, size_t count) {
    for (size_t at = 0; at < count; at++) {
      double value = values[at];
      if (std::abs(value) < huge) continue;
      uint32_t code = 3 * (count_ + at) + (value > 0) + 2 * (value < 0);
      scramble(code);
      made_.outliers += code;
      values[at] = 0;
    }
  }

  void count_zeros(const T* values, size_t count) {
    constexpr size_t lanes = 32 / sizeof(T);
    using Values [[gnu::vector_size(32), gnu::aligned(1), gnu::may_alias]] = T;
    static_assert(sizeof(T) > 1 || most_at_once / lanes <= 128, "a lane of bytes would overflow");
    decltype(Values{} == 0) negated = {};
    size_t at = 0;
    for (; at + lanes <= count; at += lanes) negated += *reinterpret_cast<const Values*>(values + at) == 0;
    for (size_t lane = 0; lane < lanes; lane++) made_.zeros -= negated[lane];
    for (; at < count; at++) made_.zeros += values[at] == 0;
  }

 public:
  // `extent` bounds their magnitudes, or is NaN.
  void add(const T* values, size_t count, double extent) {
    if (count_ + count <= sketch_size) std::copy_n(values, count, first_values_ + count_);
    count_zeros(values, count);
    size_t groups = (count + sketch_group - 1) / sketch_group;
    T plain[most_at_once];
    if (!(extent < huge) || count % sketch_group) {
      std::fill(std::copy_n(values, count, plain), plain + groups * sketch_group, T(0));
      if (!(extent < huge)) leave_out_outliers(plain, count);
      values = plain;
    }
    squares_ += add_groups(values, groups);
    count_ += count;
  }

  const Sketched& finish() {
    using Stored = std::conditional_t<std::is_same_v<T, float>, float, double>;
    for (size_t at = 0; at < std::min(count_, sketch_size); at++) {
      const Quad& sum = sums_[at];
      Stored number = count_ <= sketch_size ? Stored(first_values_[at]) : sum[0] + sum[1] + sum[2] + sum[3];
      std::memcpy(made_.numbers + at * sizeof number, &number, sizeof number);
    }
    made_.norm = std::sqrt(squares_);
    return made_;
  }
};

}  // namespace dbgext
