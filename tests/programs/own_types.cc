#include <array>
#include <cmath>
#include <list>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <unordered_map>

#include "expect.h"

struct Image {
  int rows, cols, pitch;
  float* pixels;
};

namespace nn {
enum class Kind { kF32, kI16, kOther };
struct Buffer {
  void* ptr;
};
struct Blob {
  std::shared_ptr<Buffer> buffer;
  size_t offset;
  int rank;
  int64_t dims[4], nb[4];
  Kind kind;
};
template <class T>
struct Dense {
  std::vector<int> shape;
  std::vector<T> data;
};
}  // namespace nn

typedef struct {
  double* in;
  unsigned char length;
} signal_t;

struct Named {
  virtual ~Named() {}
  const char* name = "layer";
};
struct NamedImage : Named, Image {};
struct Wrapper {
  std::unique_ptr<nn::Dense<float>> impl;
};

struct Shared : virtual Image {};
struct Parameter : Image {
  Image gradient;
};
struct Dense : Named {
  Image weights;
};
template <class T, int Rows, int Cols>
struct Fixed {
  T values[Rows * Cols];
};
struct Slice {
  std::shared_ptr<std::vector<float>> storage;
  int offset, count;
};

struct Layer {
  Image weights;
  std::vector<Image> history;
  int window[2] = {3, 3};
  Layer* next = this;

  void gather(const Image& input, float* raw) {
    std::map<std::string, Image> by_name{{"conv", input}};
    std::unordered_map<int, std::shared_ptr<Image>> by_number{{7, std::make_shared<Image>(weights)}};
    std::optional<Image> maybe = input, nothing;
    std::list<Image> chain{weights};
    std::vector<std::vector<float>> rows{{1, 2}, {NAN}};
    std::vector<std::unique_ptr<Named>> net;
    net.push_back(std::make_unique<Dense>());
    static_cast<Dense&>(*net[0]).weights = weights;
    std::pair<int, Parameter> trained{0, {input, weights}};
    std::vector<std::vector<Image>> many(1001);
    std::string text = "no tensor";
    char letters[8] = "neither";
    Image dangling{2, 2, 2, (float*)8};
    checkpoint();
    std::vector<float> later(3);
  }
};

__attribute__((noinline)) void invert(const Image& image, int round) {
  image.pixels[0] = (round - 2.0f) / (round - 2.0f) * round;
}

int main() {
  float values[24];
  std::iota(values, values + 24, 0.0f);
  int16_t codes[] = {9, 1, 2, 3, 4, 5, 6}, turned[] = {1, 4, 2, 5, 3, 6};
  double samples[] = {0.5, 1.5};
  float picked[] = {0, 1, 2, 4, 5, 6};
  Image image{2, 3, 4, values};
  nn::Blob blob{std::make_shared<nn::Buffer>(codes), 2, 2, {3, 2}, {2, 6}, nn::Kind::kI16}, other = blob;
  other.kind = nn::Kind::kOther;
  nn::Dense<float> dense{{2, 3, 4}, {values, values + 24}}, too_small{{5, 5}, dense.data};
  nn::Dense<double> doubles{{2}, {0.5, 1.5}};
  signal_t signal{samples, 2};
  NamedImage named;
  static_cast<Image&>(named) = image;
  Wrapper wrapper{std::make_unique<nn::Dense<float>>(dense)};
  Shared shared;
  static_cast<Image&>(shared) = image;
  Fixed<float, 2, 3> fixed{0, 1, 2, 4, 5, 6};
  Slice slice{std::make_shared<std::vector<float>>(dense.data), 8, 4};
  expect("image", "<f4", {2, 3}, picked), expect("blob", "<i2", {3, 2}, turned);
  expect("dense", "<f4", {2, 3, 4}, values), expect("doubles", "<f8", {2}, samples);
  expect("weights", "<f4", {1, 4}, values + 8);
  checkpoint();
  Layer{{1, 4, 4, values + 8}, {image}}.gather(image, values);
  for (int round = 0; round < 4; round++) invert(image, round);
}
