// Containers of xtensor and Halide. Their expected values come through each library's own indexing.
#include <HalideBuffer.h>

#include <xtensor/xadapt.hpp>
#include <xtensor/xarray.hpp>
#include <xtensor/xfixed.hpp>
#include <xtensor/xtensor.hpp>

#include "expect.h"

template <class Index>
void expect_grid(const char* name, int rows, int columns, Index at) {
  std::vector<float> values;
  for (int i = 0; i < rows * columns; i++) values.push_back(at(i / columns, i % columns));
  expect(name, "<f4", {rows, columns}, values.data());
}

int main() {
  constexpr auto by_column = xt::layout_type::column_major;
  xt::xarray<float> array = {{1, 2, 3}, {4, 5, 6}};
  xt::xarray<float, by_column> column_array = {{1, 2, 3}, {4, 5, 6}};
  xt::xtensor<float, 2> tensor = {{1, 2, 3}, {4, 5, 6}};
  xt::xtensor_fixed<float, xt::xshape<2, 3>> fixed = {{1, 2, 3}, {4, 5, 6}};
  xt::xtensor_fixed<float, xt::xshape<2, 3>, by_column> column_fixed = {{1, 2, 3}, {4, 5, 6}};
  std::vector<float> storage{1, 2, 3, 4, 5, 6};
  std::vector<size_t> shape{2, 3};
  auto adapted = xt::adapt(storage, shape);
  auto borrowed = xt::adapt(storage.data(), 6, xt::no_ownership(), shape);
  expect_grid("grid", 2, 3, column_fixed);

  Halide::Runtime::Buffer<float> image(4, 3);
  image.for_each_element([&](int x, int y) { image(x, y) = 10 * y + x; });
  auto part = image.cropped(0, 1, 2).transposed(0, 1);
  halide_buffer_t* raw = image.raw_buffer();
  Halide::Runtime::Buffer<float> unallocated;
  auto stale = image;
  stale.raw_buffer()->set_device_dirty();
  expect_grid("image", 3, 4, [&](int y, int x) { return image(x, y); });
  expect_grid("part", 2, 3, [&](int y, int x) { return part(x, y + 1); });
  checkpoint();
  ::keep(raw, fixed);
}
