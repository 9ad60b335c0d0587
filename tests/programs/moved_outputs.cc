// Functions whose result is not where its name pointed on entry. The program prints each result.
#include <array>
#include <cstdio>
#include <memory>
#include <utility>
#include <vector>

#define APART __attribute__((noinline))

using Vector = std::vector<float>;

float gain = 2;

struct Span {
  float* data;
  int size;
};

struct Layer {
  float* result = nullptr;
  int rows = 0;
  Vector front = {9, 9, 9};
  Vector back = {0, 0, 0};

  APART void regrow(const float* x, int count) {
    delete[] result;
    rows = count;
    result = new float[2 * count];
    for (int at = 0; at < 2 * count; at++) result[at] = gain * x[at / 2];
  }

  APART void exchange() {
    for (int at = 0; at < 3; at++) back[at] = front[at] + gain;
    front.swap(back);
  }
};

struct Rings {
  float buffers[2][3] = {{1, 2, 3}, {}};
  int turn = 0;
  float* cursor = nullptr;
};

APART Vector consumed(Vector x) {
  for (float& each : x) each *= gain;
  return x;
}

APART void make_row(float** out, int count) {
  *out = new float[count];
  for (int at = 0; at < count; at++) (*out)[at] = gain + at;
}

APART void flip(Rings& rings) {
  for (int at = 0; at < 3; at++) rings.buffers[1 - rings.turn][at] = rings.buffers[rings.turn][at] * gain;
  rings.turn = 1 - rings.turn;
}

APART void emit(Rings* rings) {
  for (int at = 0; at < 3; at++) *rings->cursor++ = gain * at + 1;
}

APART void both(float** first, float** second) {
  (*first)[0] += gain;
  (*second)[0] -= gain;
  std::swap(*first, *second);
}

APART Span tail(float* data, int size) {
  data[size - 1] += gain;
  return {data + 1, size - 1};
}

APART std::array<float, 3> triple(float x) { return {x, x * gain, x + gain}; }
APART std::unique_ptr<Vector> boxed(int size) { return std::make_unique<Vector>(size, gain); }
APART double half(double x) { return x / gain; }

APART void idle(const float* x, float* wrong, Vector& empty, float* right) {
  right[0] = x[0] * gain + empty.size();
  asm volatile("" : : "r"(wrong) : "memory");
}

APART void show(const char* name, const float* data, int count) {
  printf("result %s", name);
  for (int at = 0; at < count; at++) printf(" %g", data[at]);
  puts("");
}

int main(int argc, char**) {
  gain += argc - 1;
  Vector x = {1, 2, 3, 4, 5, 6, 7, 8, 9};
  show("consumed", consumed(x).data(), 9);
  Layer layer;
  for (int count : {2, 9}) {
    layer.regrow(x.data(), count);
    show("Layer::regrow", layer.result, 2 * count);
  }
  layer.exchange();
  show("Layer::exchange", layer.front.data(), 3);
  float* made = nullptr;
  make_row(&made, 4);
  show("make_row", made, 4);
  Rings rings;
  flip(rings);
  show("flip", rings.buffers[rings.turn], 3);
  rings.cursor = &x[3];
  emit(&rings);
  show("emit", &x[3], 3);
  show("tail", tail(made, 4).data, 3);
  show("triple", triple(gain).data(), 3);
  show("boxed", boxed(5)->data(), 5);
  float halved = half(gain + 5);
  show("half", &halved, 1);
  float* other = x.data();
  both(&made, &other);
  Vector empty;
  float unseen = 0;
  idle(x.data(), &x[1], empty, &unseen);
}
