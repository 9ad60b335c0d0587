#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <complex>
#include <cstring>
#include <memory>
#include <numeric>
#include <span>
#include <valarray>

#include "expect.h"

#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif

struct Unknown {
  int rows;
  float* values;
};
struct Layer {
  std::vector<float> weights;
};

extern "C" __attribute__((noinline)) float arguments(const std::vector<float>& by_reference,
                                                     std::span<const float> by_value, int unused) {
  checkpoint();
  return by_reference[1] + by_value[by_value.size() - 1];
}

Layer layer;

int main(int argc, char**) {
  std::vector<float> vector(120);
  for (int i = 0; i < 120; i++) vector[i] = std::sin(i) * 100;
  expect("vector", "<f4", {120}, vector.data());
  float* pointer = vector.data();
  void* opaque = pointer;
  uintptr_t number = (uintptr_t)pointer;
  int count = 30;
  auto shared = std::make_shared<std::vector<float>>(vector);
  auto unique = std::make_unique<std::vector<float>>(vector);
  std::unique_ptr<float, void (*)(void*)> owned((float*)malloc(480), free);
  memcpy(owned.get(), pointer, 480);
  std::span<float> span(vector);
  std::span<float, 120> fixed_span(pointer, 120);
  std::valarray<float> valarray(pointer, 120);
  layer.weights = vector;
  std::vector<float>* to_vector = &vector;
  std::vector<float>& reference = vector;

  double cube[2][3][4];
  std::iota(&cube[0][0][0], &cube[0][0][0] + 24, -3.5);
  expect("cube", "<f8", {2, 3, 4}, cube);
  std::array<std::array<int16_t, 3>, 2> array{{{1, -2, 3}, {4, 5, -32768}}};
  expect("array", "<i2", {2, 3}, &array);
  std::vector<std::array<uint8_t, 2>> pairs{{1, 255}, {3, 4}, {5, 6}};
  expect("pairs", "|u1", {3, 2}, pairs.data());
  bool flags[3] = {true, false, true};
  expect("flags", "|b1", {3}, flags);
  int8_t codes[4] = {-128, 0, 3, 127};
  expect("codes", "|i1", {4}, codes);
  uint64_t big[2] = {UINT64_MAX, 1};
  expect("big", "<u8", {2}, big);
  std::vector<std::complex<float>> complexes{{1, 2}, {-3, 4}};
  expect("complexes", "<c8", {2}, complexes.data());
  Half halves[3] = {(Half)0.1f, (Half)-2, (Half)65504};
  expect("halves", "<f2", {3}, halves);
  float scalar = 2.5;
  expect("scalar", "<f4", {}, &scalar);
  std::vector<int> empty;
  expect("empty", "<i4", {0}, &scalar);
  uint16_t brain[2] = {0x3fc0, 0xc2f7};
  uint8_t bytes[2] = {0x38, 0xf1};
  float holes[2][3] = {{1, 2, 3}, {INFINITY, NAN, 6}};

  float* null = nullptr;
  auto page = [](int protection) { return (float*)mmap(0, 4096, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); };
  float* sealed = page(PROT_READ | PROT_WRITE);
  memcpy(sealed, pointer, 480);
  mprotect(sealed, 4096, PROT_NONE);
  float* reserved = page(PROT_NONE);
  float* dangling = page(PROT_READ);
  munmap(dangling, 4096);
  Unknown unknown{1, pointer};
  std::vector<bool> bits(3);
  std::vector<std::vector<float>> ragged{{1}, {2, 3}};

  auto keep_all = [&]() __attribute__((always_inline)) {
    keep(vector, pointer, opaque, number, count, shared, unique, owned, span, fixed_span, layer, to_vector, cube,
         array, pairs, flags, codes, big, complexes, halves, scalar, empty, brain, bytes, holes, null, sealed,
         reserved, dangling, unknown, bits, ragged, valarray);
  };
  keep_all();
  if (argc > 1) {
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    puts("waiting");
    fflush(stdout);
    while (access("go", F_OK)) {
      checkpoint();
      usleep(1000);
    }
  }
  checkpoint();
  float sum = arguments(vector, span, rand());
  keep_all();
  printf("done %.9g\n", std::accumulate(vector.begin(), vector.end(), sum));
}
