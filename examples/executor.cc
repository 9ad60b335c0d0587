// A small inference engine with one planted bug: built with -DOPTIMISED, its blur kernel gets the last
// column wrong. scripts/demo finds that without changing this file.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <vector>

constexpr int channels = 4, height = 16, width = 16;
using Values = std::vector<float>;

void normalise(const Values& x, Values& y) {
  for (size_t i = 0; i < x.size(); i++) y[i] = (x[i] - 128) / 64;
}

void mix(const Values& x, Values& y) {
  constexpr int plane = height * width;
  for (int out = 0; out < channels; out++)
    for (int i = 0; i < plane; i++) {
      float sum = 0;
      for (int in = 0; in < channels; in++) sum += std::cos(3.f * out + 5.f * in) * x[in * plane + i];
      y[out * plane + i] = sum;
    }
}

void blur(const Values& x, Values& y) {
  for (size_t i = 0; i < x.size(); i++) {
    int column = i % width;
    float left = column > 0 ? x[i - 1] : 0;
#ifdef OPTIMISED
    float right = i + 1 < x.size() ? x[i + 1] : 0;  // runs on into the next row
#else
    float right = column < width - 1 ? x[i + 1] : 0;
#endif
    y[i] = (left + 2 * x[i] + right) / 4;
  }
}

void relu(const Values& x, Values& y) {
  for (size_t i = 0; i < x.size(); i++) y[i] = std::max(x[i], 0.f);
}

// Scales each pixel's channels to sum to 1. A pixel whose channels are all 0 divides 0 by 0.
void share(const Values& x, Values& y) {
  constexpr int plane = height * width;
  for (size_t i = 0; i < x.size(); i++) {
    float sum = 0;
    for (int channel = 0; channel < channels; channel++) sum += x[channel * plane + i % plane];
    y[i] = x[i] / sum;
  }
}

__attribute__((noinline)) void run_operator(const char* name, void (*kernel)(const Values&, Values&),
                                            const Values& x, Values& y) {
  if (x.size() != channels * height * width) throw std::invalid_argument("wrong input size");
  y.resize(x.size());
  kernel(x, y);
}

__attribute__((noinline)) Values run_model(Values a, bool with_share) {
  Values b;
  run_operator("normalise", normalise, a, b);
  run_operator("mix1", mix, b, a);
  run_operator("relu1", relu, a, b);
  run_operator("blur", blur, b, a);
  run_operator("mix2", mix, a, b);
  run_operator("relu2", relu, b, a);
  if (!with_share) return a;
  run_operator("share", share, a, b);
  return b;
}

int main(int argc, char** argv) {
  std::string mode = argc > 1 ? argv[1] : "";
  Values image(channels * height * width - (mode == "short"));
  for (size_t i = 0; i < image.size(); i++) image[i] = mode == "grey" ? 128 : i * i * 31 % 251;
  try {
    Values result = run_model(image, mode == "grey");
    float sum = 0;
    for (float value : result) sum += value;
    std::printf("sum of outputs: %g\n", sum);
  } catch (const std::exception& error) {
    std::printf("failed: %s\n", error.what());
  }
}
