// Kernels that the compiler inlines, and templates. Every value follows from x = 0.
#include <cstdio>
#include <cstdlib>

#define APART __attribute__((noinline))
#define INLINE static inline __attribute__((always_inline))

enum Mode { kPlain, kFused };

INLINE void add_one(float* data, int n) {
  for (int i = 0; i < n; i++) data[i] += 1;
}

INLINE void advance(float* cursor, int n) {
  while (n--) *cursor++ += 10;
}

INLINE void bump(float* data) { data[0] += 1; }

APART void scale(float* out, const float* in, int n, float factor, bool is_last, Mode mode) {
  for (int i = 0; i < n; i++) out[i] = in[i] * factor * 10;
  asm volatile("" : : "r"(is_last), "r"(mode) : "memory");
}

APART void look(float* data, int n) { asm volatile("" : : "r"(data), "r"(n) : "memory"); }

APART void layers(float* x, float* y, int count) {
  for (int layer = 0; layer < count; layer++) {
    add_one(x, 4);
    look(x, 4);  // after add_one
    scale(y, x, 4, 0.1f, layer == 2, kFused);
  }
}

APART void back_to_back(float* from, float* x, int size) {
  scale(x, from, size, 0.1f, false, kPlain);
  advance(x, size);
  add_one(x, size);
  look(x, size);
}

APART void merged(float* x) {
  bump(x);
  bump(x);
}

namespace phi {
struct CPU {};
template <class T, class Context>
APART void ConvKernel(T* x, int n) {
  x[0] += n;
}
template <class T>
APART void PoolKernel(T* x, int n) {
  x[0] *= n;
}
}  // namespace phi

int main(int argc, char** argv) {
  float *x = (float*)calloc(4, 4), *y = (float*)calloc(4, 4);
  int* whole = (int*)calloc(1, 4);
  layers(x, y, argc + 2);
  back_to_back(x, y, argc + 3);
  merged(x);
  phi::ConvKernel<float, phi::CPU>(x, argc);
  phi::PoolKernel(x, argc + 1);
  phi::ConvKernel<int, phi::CPU>(whole, argc);
  printf("result %g %g %d\n", x[0], y[0], *whole);
}
