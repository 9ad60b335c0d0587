// Inlined kernels for AVX2. The program prints each tensor that it gives or gets.
#include <immintrin.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>

template <typename T>
__attribute__((noinline)) void show(const char* function, const char* role, const T* data, int count) {
  printf("result [\"%s\", \"%s\", null, null, [", function, role);
  for (int at = 0; at < count; at++) printf("%s%.9g", at ? ", " : "", double(data[at]));
  puts("]]");
}

static inline void k_widen(float* out, const uint16_t* halves, int count) {
  for (int at = 0; at < count; at += 8) {
    _mm256_storeu_ps(out + at, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(halves + at))));
  }
}

static inline void k_relu(float* x, int count) {
  for (int at = 0; at < count; at++) {
    if (x[at] < 0) x[at] = 0;
  }
}

int main(int argc, char**) {
  static uint16_t halves[128];
  static float x[128];
  for (int at = 0; at < 128; at++) halves[at] = _cvtss_sh(rand() % 200 / 100.0f - 1, 0);
  for (int round = 0; round < 2 * argc; round++) {
    show("k_widen", "input", halves + 8 * round, 24 * argc);
    k_widen(x, halves + 8 * round, 24 * argc);
    show("k_widen", "output", x, 24 * argc);
    show("k_relu", "input", x, 20 + argc);
    k_relu(x, 20 + argc);
    show("k_relu", "output", x, 20 + argc);
  }
}
