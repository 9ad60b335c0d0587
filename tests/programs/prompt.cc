// Values that are named through expressions, scales and registers, and some that are easy to misread.
#include <array>
#include <map>
#include <memory>
#include <numeric>

#include "expect.h"

int GS = 4;
namespace config {
int rows = 2;
}

typedef struct {
  int8_t* q;
  float* s;
} Quantized;
struct Packed {
  std::vector<int8_t> codes;
  std::vector<float> scales;
  int rows, cols;
};
struct Counting {
  float* values;
  int calls;
  float* data() { return values + 0 * ++calls; }
  int rows() { return 2 + 0 * ++calls; }
  float& operator[](int index) { return values[index + 0 * ++calls]; }
};
struct Layer {
  std::vector<float> weights;
};

struct Point {
  float x, y, z;
};
struct alignas(16) Padded : Point {};
struct Scored {
  int id;
  float score;
  Point place;
};
struct Hiding : Point {
  float y;
};
struct Bits {
  int whole, part : 3;
};

// The first four can be described from their members alone.
struct View {
  std::shared_ptr<std::vector<float>> storage;
  size_t offset;
  std::vector<int> shape, strides;
};
struct Range {
  float *begin, *end;
};
typedef struct {
  const char* name;
  float* data;
  int width, height;
} Plane;
struct Ranked {
  float* data;
  int64_t dims[4];
  int ndim;
};
struct Flagged {
  float* data;
  int rows, cols;
  bool transposed;
};
struct InBytes {
  float* data;
  int rows, cols, pitch;
};
struct ByteSteps {
  float* data;
  std::vector<int> shape, strides;
};
struct Planar {
  int w, h, c;
  float* data;
};

extern "C" __attribute__((noinline)) void quantize(Quantized* out, const float* x, int n, float step) {
  for (int i = 0; i < n; i++) {
    out->s[i / GS] = step * (1 + i / GS);
    out->q[i] = x[i] / out->s[i / GS];
  }
}

extern "C" __attribute__((noinline)) void rows_of(float** rows, void** untyped, float grid[4][8]) {
  keep(rows, untyped, grid);
  checkpoint();
}

// LLDB finds no prologue in a function of one line.
extern "C" void one_line(float* row) { keep(row); }

typedef float Lanes __attribute__((vector_size(32)));
typedef float Half __attribute__((vector_size(16)));

extern "C" __attribute__((target("avx"))) Lanes divide(Lanes top, Lanes bottom) {
  register Half held asm("xmm5") = {0, 1, 2, 3};
  asm volatile("vdivps %2, %1, %0" : "=x"(top) : "Yz"(top), "x"(bottom), "x"(held));
  return top;
}

__attribute__((target("avx"))) int main() {
  alignas(Lanes) float grid[4][8];
  float* x = grid[0];
  std::iota(x, x + 32, 0.f);
  expect("grid", "<f4", {4, 8}, x);
  int pos = 2;
  int step = 2;
  int dims[] = {4, 8};
  int* to_dims = dims;
  float tolerance = 0.25f;

  int8_t codes[32];
  float scales[8];
  Quantized quantized{codes, scales};
  Quantized* w = &quantized;
  quantize(w, x, 32, 0.25f);
  float restored[32];
  for (int i = 0; i < 32; i++) restored[i] = w->q[i] * w->s[i / GS];
  expect("restored", "<f4", {4, 8}, restored);
  expect("codes", "|i1", {4, 8}, codes);
  expect("scales", "<f4", {8}, scales);
  std::vector<float> by_row{1, 2, 4, 8};
  std::array<int, 4> zeros{0, 1, -2, 3};
  Packed packed{{codes, codes + 32}, by_row, 4, 8};

  Counting counting{x, 0};
  keep(counting.data(), counting.rows(), counting[0]);
  counting.calls = 0;
  std::vector<float> flat(x, x + 32);
  std::vector<std::shared_ptr<Layer>> layers{nullptr, nullptr, std::make_shared<Layer>(Layer{flat})};
  std::map<int, std::vector<float>> by_number{{7, flat}, {1, {8, 9}}};
  auto current = layers.begin() + 2;

  std::vector<Point> points{{0, 1, 2}, {3, 4, 5}};
  Padded padded[2] = {{{0, 1, 2}}, {{3, 4, 5}}};
  Point* to_points = points.data();
  std::vector<Scored> scored{{7, 0, {0, 1, 2}}, {9, 1, {3, 4, 5}}};
  std::vector<Hiding> hiding{{{0, 1, 2}, 8}, {{3, 4, 5}, 9}};
  std::vector<std::pair<float, float>> pairs{{0, 1}, {2, 3}};
  Bits bits[1] = {{1, 1}};

  View view{std::make_shared<std::vector<float>>(flat), 9, {2, 3}, {8, 1}};
  Range range{x + 8, x + 16};
  Plane plane{"plane", x, 8, 4};
  Ranked ranked{x, {4, 8, 1, 1}, 2};
  Flagged flagged{x, 8, 4, true};
  InBytes in_bytes{x, 2, 3, 32};
  ByteSteps byte_steps{x, {2, 2}, {32, 4}};
  Planar planar{4, 4, 2, x};

  keep(pos, step, to_dims, tolerance, zeros, current, padded, to_points, bits);
  keep(range, plane, ranked, flagged, in_bytes, planar);

  float* rows[2] = {grid[0], grid[3]};
  rows_of(rows, (void**)rows, grid);
  one_line(grid[1]);
  divide(*(Lanes*)grid[1], *(Lanes*)grid[0]);
}
