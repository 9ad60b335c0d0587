// Three layers, of which the second has the flaw that the argument names: none, noise, race, heap, tail or clock.
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <mutex>
#include <random>
#include <string>
#include <thread>
#include <vector>

using Values = std::vector<float>;
constexpr int ROWS = 48, WIDTH = 64;
std::string flaw;
const int threads = getenv("OMP_NUM_THREADS") ? atoi(getenv("OMP_NUM_THREADS")) : 4;

// Uneven work, so that threads interleave in a new way each time even on one core. It touches no value.
void dawdle() { usleep(std::random_device()() % 400); }

template <class Work>
void for_rows(Work work) {
  int share = flaw == "tail" ? (ROWS - 16) / threads : ROWS, end = flaw == "tail" ? share * threads + 16 : ROWS;
  std::vector<std::thread> pool;
  for (int thread = 0; thread < threads; thread++)
    pool.emplace_back([=] {
      for (int row = thread; row < end; row += threads) work(row);
    });
  for (auto& each : pool) each.join();
}

void mix(const Values& in, Values& out) {
  out.assign(in.size(), 0);
  Values scratch(WIDTH);
  std::mutex lock;
  for_rows([&](int row) {
    Values own(WIDTH);
    Values& squares = flaw == "race" ? scratch : own;
    for (int i = 0; i < WIDTH; i++) squares[i] = in[row * WIDTH + i] * in[row * WIDTH + i];
    dawdle();
    std::lock_guard held(lock);
    for (int i = 0; i < WIDTH; i++) out[(flaw == "noise" ? 0 : row * WIDTH) + i] += squares[i];
  });
  if (flaw == "clock") out[5] = std::random_device()() % 1000000;
  if (flaw == "heap") {
    std::random_device random;
    float* earlier = (float*)malloc(WIDTH * sizeof(float));
    for (int i = 0; i < WIDTH; i++) earlier[i] = random() % 1000;
    free(earlier);
    float* bias = (float*)malloc(WIDTH * sizeof(float));
    for (int i = 8; i < WIDTH; i++) out[i] += bias[i];
  }
}

extern "C" __attribute__((noipa)) void layer(const std::string& name, const Values& in, Values& out) {
  if (name == "mix") return mix(in, out);
  out = in;
  for (float& value : out) value = name == "wave" ? std::sin(value) : value / 3;
}

int main(int, char** argv) {
  flaw = argv[1];
  Values input(ROWS * WIDTH), first, second, third;
  for (size_t i = 0; i < input.size(); i++) input[i] = i;
  layer("wave", input, first);
  layer("mix", first, second);
  layer("shrink", second, third);
}
