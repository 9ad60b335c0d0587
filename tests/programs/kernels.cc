// Kernels in the styles that engines are written in. The program prints each tensor that it gives or gets.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <vector>

#ifndef KERNEL
#define KERNEL __attribute__((noinline))
#endif

using Vector = std::vector<float>;

template <typename T>
__attribute__((noinline)) void show(const char* function, const char* role, const char* name, const T* data,
                                    std::vector<int> shape) {
  int count = 1;
  printf("result [\"%s\", \"%s\", \"%s\", [", function, role, name);
  for (size_t axis = 0; axis < shape.size(); axis++) {
    count *= shape[axis];
    printf("%s%d", axis ? ", " : "", shape[axis]);
  }
  printf("], [");
  for (int at = 0; at < count; at++) printf("%s%.9g", at ? ", " : "", double(data[at]));
  puts("]]");
}

__attribute__((noinline)) Vector numbers(int count) {
  Vector made(count);
  for (float& each : made) each = rand() % 2001 / 1000.0f - 1;
  return made;
}

KERNEL void k_matmul(float* out, const float* x, const float* w, int rows, int inner, int columns) {
#pragma omp parallel for
  for (int row = 0; row < rows; row++) {
    for (int column = 0; column < columns; column++) {
      float sum = 0;
      for (int at = 0; at < inner; at++) sum += x[row * inner + at] * w[at * columns + column];
      out[row * columns + column] = sum;
    }
  }
}

KERNEL void k_relu(float* x, int count) {
  for (int at = 0; at < count; at++) {
    if (x[at] < 0) x[at] = 0;
  }
}

KERNEL void k_add_bias(float* out, const float* x, const float* bias, int count, int channels) {
  for (int at = 0; at < count; at++) out[at] = x[at] + bias[at % channels];
}

KERNEL void k_softmax(float* out, const float* x, int count) {
  float largest = *std::max_element(x, x + count);
  float sum = 0;
  for (int at = 0; at < count; at++) sum += out[at] = expf(x[at] - largest);
  for (int at = 0; at < count; at++) out[at] /= sum;
}

KERNEL void k_embed(float* out, const int* tokens, const float* table, int length, int width) {
  for (int at = 0; at < length; at++) memcpy(out + at * width, table + tokens[at] * width, 4 * width);
}

KERNEL void k_append(float* cache, const float* key, int position, int width) {
  for (int at = 0; at < width; at++) cache[position * width + at] = 2 * key[at];
}

// Debug info gives the last two parameters a wrong place if Clang makes the frame only after the check.
__attribute__((noinline)) void k_blur(double* out, const double* image, int channels, int height, int step, int is_on,
                                      int kept, int width) {
  if (!is_on) return;
#pragma omp parallel for schedule(dynamic) if (step > 1)
  for (int channel = 0; channel < channels; channel++) {
    for (int y = 0; y < height; y++) {
      for (int x = 0; x < kept; x++) {
        double sum = 0;
        for (int near = std::max(x - step, 0); near <= std::min(x + step, width - 1); near++) {
          sum += image[(channel * height + y) * width + near];
        }
        out[(channel * height + y) * kept + x] = std::sin(sum);
      }
    }
  }
}

struct Quantised {
  int8_t* values;
  float* scales;
  int group;
};

KERNEL void k_dequantise(float* out, const Quantised* q, int count) {
  for (int start = 0; start < count; start += q->group) {
    for (int at = 0; at < q->group; at++) out[start + at] = q->values[start + at] * q->scales[start / q->group];
  }
}

struct Dense {
  Vector weights;
  Vector result;
  int outputs;

  __attribute__((noinline)) void k_forward(const Vector& x) {
    result.assign(outputs, 0);
    for (int row = 0; row < outputs; row++) {
      for (size_t at = 0; at < x.size(); at++) result[row] += weights[row * x.size() + at] * x[at];
    }
  }
};

float state[12];
float gains[12];

KERNEL void k_globals() {
  for (int at = 0; at < 12; at++) state[at] = std::tanh(state[at] * gains[at]);
}

__attribute__((noinline)) Vector k_squares(const Vector& x) {
  Vector made(x.size());
  std::transform(x.begin(), x.end(), made.begin(), [](float each) { return each * each; });
  return made;
}

__attribute__((noinline)) float* k_reversed(const float* x, int count) {
  float* made = static_cast<float*>(malloc(count * sizeof(float)));
  for (int at = 0; at < count; at++) made[at] = x[count - 1 - at];
  return made;
}

__attribute__((noinline)) float k_dot(const float* left, const float* right, int count) {
  float sum = 0;
  for (int at = 0; at < count; at++) sum += left[at] * right[at];
  return sum;
}

__attribute__((noinline)) int k_argmax(const float* x, int count) {
  int best = 0;
  for (int at = 1; at < count; at++) {
    if (x[at] > x[best]) best = at;
  }
  return best;
}

__attribute__((noinline)) void k_pool(float* sums, const float* x, const int* segments, int count) {
  for (int at = 0; at < count; at++) sums[segments[at]] += x[at];
}

struct Arena {
  char* base;
  size_t used;
};

__attribute__((noinline)) float* k_doubled(Arena* arena, const float* x, int count) {
  float* made = reinterpret_cast<float*>(arena->base + arena->used);
  arena->used += count * sizeof(float);
  for (int at = 0; at < count; at++) made[at] = 2 * x[at];
  return made;
}

struct Block {
  float scale;
  int8_t values[12];
};

struct Untyped {
  void* data;
  int count;
};

__attribute__((noinline)) void k_unpack(Untyped* out, const Block* blocks) {
  float* made = static_cast<float*>(out->data);
  for (int block = 0; block < out->count / 12; block++) {
    for (int at = 0; at < 12; at++) made[block * 12 + at] = blocks[block].scale * blocks[block].values[at];
  }
}

// All on one line, so that a debugger takes the first load for a part of the prologue.
// clang-format off
__attribute__((noinline)) void k_prefix(float* out, const float* x, const int* count) { for (int at = 0; at < *count; at++) out[at] = x[at] + 1; }
// clang-format on

// Clang does not return the result's address from a function that only its own file calls.
__attribute__((noinline)) static Vector k_ramp(const Vector& x) {
  Vector made(x.size());
  for (size_t at = 0; at < made.size(); at++) made[at] = x[at] * int(at);
  return made;
}

struct Layer {
  int settings[300];
  float* result;
  int count;
};

__attribute__((noinline)) void halve(Layer layer, const float* x) {
  int skipped[40] = {};
  asm volatile("" : : "r"(skipped) : "memory");
  for (int at = skipped[20]; at < layer.count; at++) layer.result[at] = x[at] / 2;
}

__attribute__((noinline)) void k_layer(const Layer* layer, const float* x) { halve(*layer, x); }

int main(int argc, char**) {
  const int rows = 4 + argc;
  const int inner = 36 + argc;
  const int columns = 22 + argc;
  Vector x = numbers(rows * inner);
  Vector w = numbers(inner * columns);
  Vector y = numbers(rows * columns);
  Vector z = numbers(rows * columns);

  show("k_matmul", "input", "x", x.data(), {rows, inner});
  show("k_matmul", "input", "w", w.data(), {inner, columns});
  k_matmul(y.data(), x.data(), w.data(), rows, inner, columns);
  show("k_matmul", "output", "out", y.data(), {rows, columns});

  show("k_relu", "input", "x", y.data(), {rows * columns});
  k_relu(y.data(), rows * columns);
  show("k_relu", "output", "x", y.data(), {rows * columns});

  show("k_add_bias", "input", "x", y.data(), {rows * columns});
  show("k_add_bias", "input", "bias", w.data(), {columns});
  k_add_bias(z.data(), y.data(), w.data(), rows * columns, columns);
  show("k_add_bias", "output", "out", z.data(), {rows * columns});

  for (int row = 0; row < 3; row++) {
    show("k_softmax", "input", "x", &z[row * columns], {columns});
    k_softmax(&y[row * columns], &z[row * columns], columns);
    show("k_softmax", "output", "out", &y[row * columns], {columns});
  }

  std::vector<int> tokens = {30, 2, 17, 9, 11};
  show("k_embed", "input", "tokens", tokens.data(), {rows});
  k_embed(z.data(), tokens.data(), w.data(), rows, columns);
  show("k_embed", "output", "out", z.data(), {rows, columns});

  for (int position = 0; position < 3; position++) {
    show("k_append", "input", "key", &x[position], {columns});
    k_append(y.data(), &x[position], position, columns);
    show("k_append", "output", "cache", &y[position * columns], {columns});
  }

  std::vector<double> image(w.begin(), w.end());
  std::vector<double> blurred(image.size());
  show("k_blur", "input", "image", image.data(), {rows, 7, columns});
  k_blur(blurred.data(), image.data(), rows, 7, argc, argc, columns - 1, columns);
  show("k_blur", "output", "out", blurred.data(), {rows, 7, columns - 1});

  std::vector<int8_t> bytes(96);
  for (int8_t& each : bytes) each = rand();
  Quantised q = {bytes.data(), x.data(), 15 + argc};
  show("k_dequantise", "input", "q->scales", q.scales, {6});
  show("k_dequantise", "input", "q->values", q.values, {96});
  k_dequantise(y.data(), &q, 95 + argc);
  show("k_dequantise", "output", "out", y.data(), {96});

  Dense dense = {numbers(rows * inner), {}, rows};
  Vector row = numbers(inner);
  show("Dense::k_forward", "input", "weights", dense.weights.data(), {rows, inner});
  show("Dense::k_forward", "input", "x", row.data(), {inner});
  dense.k_forward(row);
  show("Dense::k_forward", "output", "result", dense.result.data(), {rows});

  std::copy_n(x.begin(), 12, state);
  std::copy_n(w.begin(), 12, gains);
  show("k_globals", "input", "gains", gains, {12});
  show("k_globals", "input", "state", state, {12});
  k_globals();
  show("k_globals", "output", "state", state, {12});

  show("k_squares", "input", "x", row.data(), {inner});
  Vector squares = k_squares(row);
  show("k_squares", "output", "return", squares.data(), {inner});

  show("k_reversed", "input", "x", row.data(), {inner});
  float* reversed = k_reversed(row.data(), inner);
  show("k_reversed", "output", "return", reversed, {inner});

  show("k_dot", "input", "left", row.data(), {inner});
  show("k_dot", "input", "right", reversed, {inner});
  float dot = k_dot(row.data(), reversed, inner);
  show("k_dot", "output", "return", &dot, {});

  show("k_argmax", "input", "x", row.data(), {inner});
  int best = k_argmax(row.data(), inner);
  show("k_argmax", "output", "return", &best, {});

  std::vector<int> segments(inner);  // its two ends are alike
  std::copy_n(std::array{1, 2, 3}.begin(), 3, &segments[17]);
  show("k_pool", "input", "sums", z.data(), {4});
  show("k_pool", "input", "x", row.data(), {inner});
  show("k_pool", "input", "segments", segments.data(), {inner});
  k_pool(z.data(), row.data(), segments.data(), inner);
  show("k_pool", "output", "sums", z.data(), {4});

  Arena arena = {reinterpret_cast<char*>(w.data()), 40};
  show("k_doubled", "input", "x", row.data(), {inner});
  float* doubled = k_doubled(&arena, row.data(), inner);
  show("k_doubled", "output", "return", doubled, {inner});

  std::vector<Block> blocks(8);
  for (int at = 0; at < 96; at++) {
    blocks[at / 12].scale = x[at / 12];
    blocks[at / 12].values[at % 12] = bytes[at];
  }
  Untyped untyped = {y.data(), 96};
  show("k_unpack", "input", "blocks->scale", x.data(), {8});
  show("k_unpack", "input", "blocks->values", bytes.data(), {8, 12});
  k_unpack(&untyped, blocks.data());
  show("k_unpack", "output", "out->data", y.data(), {96});

  show("k_ramp", "input", "x", row.data(), {inner});
  Vector ramp = k_ramp(row);
  show("k_ramp", "output", "return", ramp.data(), {inner});

  Layer layer = {{}, y.data(), inner};
  show("k_layer", "input", "x", row.data(), {inner});
  k_layer(&layer, row.data());
  show("k_layer", "output", "layer->result", y.data(), {inner});

  for (int count : {10, 17}) {
    show("k_prefix", "input", "x", x.data(), {count});
    show("k_prefix", "input", "count", &count, {1});
    k_prefix(y.data(), x.data(), &count);
    show("k_prefix", "output", "out", y.data(), {count});
  }
}
