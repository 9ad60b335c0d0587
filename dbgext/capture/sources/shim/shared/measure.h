// A tensor's statistics, checksum and sketch, in one pass over its memory. See tensor/measurement.py.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <memory>
#include <type_traits>

#include "sketch.h"

namespace dbgext {

enum class Element { Other, F32, F64, F16, BF16, I8, I16, I32, I64, U8, U16, U32, U64, E4M3, E5M2 };
constexpr int most_axes = 32;

struct Strided {
  const char* first;
  Element element;
  int rank;
  const int64_t* sizes;
  const int64_t* strides;  // in elements
};

struct Measurement {
  uint64_t checksum = 0;
  uint64_t low = 0, high = 0;  // the bits of a double, or of a 64-bit integer for integer types
  double mean = 0;
  int64_t nan = 0, inf = 0, negative_inf = 0, first_nan = -1;
  Sketched sketched;
};

// The program's traps, sticky flags and treatment of denormals are neither used nor changed.
class OwnFloatingPoint {
  unsigned saved_ = _mm_getcsr();

 public:
  OwnFloatingPoint() { _mm_setcsr(0x1F80); }
  ~OwnFloatingPoint() { _mm_setcsr(saved_); }
};

constexpr size_t block_bytes = 4096;
#ifdef __AVX2__
constexpr size_t vector_bytes = 32;
#else
constexpr size_t vector_bytes = 16;
#endif

template <class T, size_t lanes = vector_bytes / sizeof(T)>
struct VectorOf {
  typedef T type __attribute__((vector_size(lanes * sizeof(T))));
};

template <class T>
inline T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

constexpr uint64_t mix(uint64_t bits) {  // SplitMix64
  bits *= 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

alignas(64) constexpr auto keys = [] {
  std::array<uint64_t, block_bytes / 8> made{};
  for (size_t n = 0; n < made.size(); n++) made[n] = mix(n + 1);
  return made;
}();

// What block `number` adds to the checksum. Only the last block may be short.
inline uint64_t block_checksum(const char* data, size_t length, uint64_t number) {
  using Halves = VectorOf<uint32_t>::type;
  using Words = VectorOf<uint64_t>::type;
  Words sums{};
  size_t at = 0;
#pragma GCC unroll 4
  for (; at + vector_bytes <= length; at += vector_bytes) {
    auto keyed = (Words)(load<Halves>(data + at) + load<Halves>(&keys[at / 8]));
#ifdef __AVX2__
    sums += (Words)_mm256_mul_epu32((__m256i)keyed, (__m256i)(keyed >> 32));
#else
    sums += (Words)_mm_mul_epu32((__m128i)keyed, (__m128i)(keyed >> 32));
#endif
  }
  uint64_t sum = 0;
  for (size_t lane = 0; lane < vector_bytes / 8; lane++) sum += sums[lane];
  for (; at < length; at += 8) {
    uint64_t word = 0, key = keys[at / 8];
    std::memcpy(&word, data + at, std::min<size_t>(8, length - at));
    sum += uint64_t(uint32_t(word + key)) * uint32_t((word >> 32) + (key >> 32));
  }
  return mix(sum + mix(number + 1));
}

inline uint64_t checksum(const void* data, size_t length) {
  uint64_t sum = 0;
  for (size_t at = 0; at < length; at += block_bytes)
    sum += block_checksum((const char*)data + at, std::min(block_bytes, length - at), at / block_bytes);
  return sum;
}

template <class T, size_t most_at_once>
class Statistics {
  static constexpr bool is_float = std::is_floating_point_v<T>;
  static constexpr double shrink = 0x1p-64;  // keeps the sum of huge doubles finite
  T low_ = std::numeric_limits<T>::max(), high_ = std::numeric_limits<T>::lowest();
  double sum_ = 0, shrunk_sum_ = 0;
  int64_t seen_ = 0;
  Measurement made_;
  Sketch<T, most_at_once> sketch_;

  // False, with nothing added, if some value is not finite or is huge.
  bool add_ordinary(const T* values, size_t count) {
    using Values = typename VectorOf<T>::type;
    using Sums = VectorOf<double>::type;
    constexpr size_t lanes = vector_bytes / sizeof(T), wide = vector_bytes / 8, step = 2 * lanes;
    Values lows[2] = {Values{} + low_, Values{} + low_}, highs[2] = {Values{} + high_, Values{} + high_};
    Sums sums[4] = {};
    size_t at = 0;
    for (; at + step <= count; at += step) {
      __builtin_prefetch((const char*)(values + at) + block_bytes, 0, 2);  // the hardware stops at the end of a page
      for (size_t n = 0; n < 2; n++) {
        auto some = load<Values>(values + at + n * lanes);
        lows[n] = some < lows[n] ? some : lows[n];
        highs[n] = some > highs[n] ? some : highs[n];
      }
#pragma GCC unroll 16  // or the sums would lie in memory
      for (size_t n = 0; n < step / wide; n++) {
#ifdef __AVX2__
        if constexpr (std::is_same_v<T, float>)  // GCC would take three instructions
          sums[n % 4] += _mm256_cvtps_pd(_mm_loadu_ps(values + at + n * wide));
        else
#endif
          sums[n % 4] += __builtin_convertvector(load<typename VectorOf<T, wide>::type>(values + at + n * wide), Sums);
      }
    }
    T low = low_, high = high_;
    double sum = 0;
    Values least = lows[0] < lows[1] ? lows[0] : lows[1], most = highs[0] > highs[1] ? highs[0] : highs[1];
    Sums total = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    for (size_t n = 0; n < lanes; n++) low = std::min<T>(low, least[n]), high = std::max<T>(high, most[n]);
    for (size_t n = 0; n < wide; n++) sum += total[n];
    for (; at < count; at++) low = std::min(low, values[at]), high = std::max(high, values[at]), sum += values[at];
    if (!(std::abs(sum) < 1e290)) return false;
    low_ = low, high_ = high, sum_ += sum;
    return true;
  }

  void add_one(T value, int64_t index) {
    if (std::isnan(value)) {
      if (!made_.nan++) made_.first_nan = index;
    } else if (std::isinf(value)) {
      made_.inf++, made_.negative_inf += value < 0;
    } else {
      low_ = std::min(low_, value), high_ = std::max(high_, value);
      if (std::abs(double(value)) < 1e290) sum_ += value;
      else shrunk_sum_ += value * shrink;
    }
  }

 public:
  void add(const T* values, size_t count) {
    bool is_ordinary = add_ordinary(values, count);
    for (size_t n = 0; !is_ordinary && n < count; n++) add_one(values[n], seen_ + n);
    sketch_.add(values, count, is_ordinary ? std::max(-double(low_), double(high_)) : NAN);
    seen_ += count;
  }

  Measurement finish(uint64_t checksum) {
    using Wide = std::conditional_t<is_float, double, std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>>;
    Wide low = low_, high = high_;
    double finite = std::max<int64_t>(1, seen_ - made_.nan - made_.inf);
    made_.checksum = checksum, made_.low = load<uint64_t>(&low), made_.high = load<uint64_t>(&high);
    made_.mean = sum_ / finite + shrunk_sum_ / finite / shrink;
    made_.sketched = sketch_.finish();
    return made_;
  }
};

// Reading down a column uses one element of each cache line, so neighbouring columns are copied out together.
template <class T>
class Columns {
  static constexpr int64_t together = 64 / sizeof(T), longest = 1 << 18;
  int64_t length_, step_, count_, pitch_ = length_ + together;
  std::unique_ptr<T[]> copies_;

 public:
  Columns(int64_t length, int64_t step, int64_t count) : length_(length), step_(step), count_(count) {
    if (step >= together && count > 1 && length >= together && length <= longest) copies_.reset(new T[together * pitch_]);
  }

  explicit operator bool() const { return bool(copies_); }

  // They must be asked for in order.
  const T* copy_of(const T* column, int64_t number) {
    for (int64_t at = 0, width = std::min(together, count_ - number); number % together == 0 && at < length_; at++) {
      __builtin_prefetch(column + (at + 16) * step_);
      for (int64_t n = 0; n < width; n++) copies_[n * pitch_ + at] = column[at * step_ + n];
    }
    return &copies_[number % together * pitch_];
  }
};

// Calls `take(values, count)` with the elements in row-major order, `per_block` at a time.
template <class T, size_t per_block, class Take>
void for_each_block(const Strided& tensor, Take take) {
  int64_t sizes[most_axes + 1] = {1}, strides[most_axes + 1] = {1}, index[most_axes + 1] = {};
  int rank = 1;  // the innermost axis comes first, and axes that continue each other are merged
  for (int axis = tensor.rank - 1; axis >= 0; axis--) {
    int64_t size = tensor.sizes[axis], stride = tensor.strides[axis];
    if (size == 0) return;
    if (size == 1) continue;
    if (sizes[rank - 1] == 1) sizes[rank - 1] = size, strides[rank - 1] = stride;
    else if (stride == sizes[rank - 1] * strides[rank - 1]) sizes[rank - 1] *= size;
    else sizes[rank] = size, strides[rank++] = stride;
  }
  alignas(64) T block[per_block];
  size_t held = 0;
  const T* row = (const T*)tensor.first;
  Columns<T> columns(sizes[0], strides[0], rank > 1 && strides[1] == 1 ? sizes[1] : 0);
  const int64_t length = sizes[0], step = columns ? 1 : strides[0];
  for (int axis = 0; axis < rank;) {
    const T* values = columns ? columns.copy_of(row, index[1]) : row;
    for (int64_t at = 0; at < length;) {
      size_t count = std::min<size_t>(per_block - held, length - at);
      if (step == 1 && (count == per_block || rank == 1)) {
        take(values + at, count);
      } else {
        if (step == 1) std::memcpy(block + held, values + at, count * sizeof(T));
        else for (size_t n = 0; n < count; n++) block[held + n] = values[(at + n) * step];
        if ((held += count) == per_block) take(block, per_block), held = 0;
      }
      at += count;
    }
    for (axis = 1; axis < rank; axis++) {
      row += strides[axis];
      if (++index[axis] < sizes[axis]) break;
      row -= sizes[axis] * strides[axis], index[axis] = 0;
    }
  }
  if (held) take(block, held);
}

inline float from_half(uint16_t bits) {
  uint32_t magnitude = uint32_t(bits & 0x7FFF) << 13, sign = uint32_t(bits & 0x8000) << 16;
  float scaled = load<float>(&magnitude) * 0x1p112f;
  uint32_t widened = sign | load<uint32_t>(&scaled) | (magnitude >= 0x0F800000 ? 0x7F800000 : 0);
  return load<float>(&widened);
}

// A float8 NaN keeps only its sign, as in ml_dtypes.
template <Element element>
inline float widen(uint16_t bits) {
  if constexpr (element == Element::F16) {
    return from_half(bits);
  } else if constexpr (element == Element::BF16) {
    uint32_t shifted = uint32_t(bits) << 16;
    return load<float>(&shifted);
  } else {
    uint16_t size = bits & 0x7F;
    bool is_nan = element == Element::E4M3 ? size == 0x7F : size > 0x7C;
    float magnitude = is_nan ? NAN : element == Element::E4M3 ? 256 * from_half(size << 7) : from_half(size << 8);
    return bits & 0x80 ? -magnitude : magnitude;
  }
}

// The checksum covers the values as a run stores them: bfloat16 and float8 are widened, and float16 is not.
template <class T, Element element = Element::Other>
Measurement measure_as(const Strided& tensor) {
  constexpr bool is_narrow = element != Element::Other, is_stored_wide = is_narrow && element != Element::F16;
  constexpr size_t per_block = block_bytes / (is_stored_wide ? 4 : sizeof(T));
  Statistics<std::conditional_t<is_narrow, float, T>, per_block> statistics;
  uint64_t sum = 0, blocks = 0;
  for_each_block<T, per_block>(tensor, [&](const T* values, size_t count) {
    if constexpr (is_narrow) {
      alignas(64) float widened[per_block];
      for (size_t n = 0; n < count; n++) widened[n] = widen<element>(values[n]);
      if (is_stored_wide) sum += block_checksum((const char*)widened, 4 * count, blocks++);
      statistics.add(widened, count);
    } else {
      statistics.add(values, count);
    }
    if (!is_stored_wide) sum += block_checksum((const char*)values, count * sizeof(T), blocks++);
  });
  return statistics.finish(sum);
}

inline Measurement measure(const Strided& tensor) {
  OwnFloatingPoint guard;
  static constexpr Measurement (*by_element[])(const Strided&) = {
      [](const Strided&) { return Measurement{}; },
      measure_as<float>, measure_as<double>, measure_as<uint16_t, Element::F16>,
      measure_as<uint16_t, Element::BF16>, measure_as<int8_t>, measure_as<int16_t>, measure_as<int32_t>,
      measure_as<int64_t>, measure_as<uint8_t>, measure_as<uint16_t>, measure_as<uint32_t>,
      measure_as<uint64_t>, measure_as<uint8_t, Element::E4M3>, measure_as<uint8_t, Element::E5M2>};
  return by_element[int(tensor.element)](tensor);
}

}  // namespace dbgext
