#include <array>
#include <mdspan>

#include "expect.h"

template <class M>
void expect_span(const char* name, const M& m) {
  std::vector<float> values;
  for (int i = 0; i < m.extent(0); i++)
    for (int j = 0; j < m.extent(1); j++)
      for (int k = 0; k < m.extent(2); k++) values.push_back(m[i, j, k]);
  expect(name, "<f4", {(int64_t)m.extent(0), (int64_t)m.extent(1), (int64_t)m.extent(2)}, values.data());
}

struct Doubling {
  using element_type = float;
  using reference = float;
  using data_handle_type = float*;
  using offset_policy = Doubling;
  float access(float* data, size_t index) const { return 2 * data[index]; }
};

int main() {
  float data[120];
  for (int number = 0; number < 120; number++) data[number] = number;
  using Sizes = std::dextents<int, 3>;
  std::mdspan dynamic(data, 2, 3, 4);
  std::mdspan<const float, std::extents<int, 3, 2, 5>> fixed(data);
  std::mdspan<float, std::extents<short, std::dynamic_extent, 2, std::dynamic_extent>, std::layout_left> left(data, 3, 4);
  std::mdspan strided(data + 1, std::layout_stride::mapping(Sizes(2, 3, 2), std::array{2, 20, 5}));
  std::mdspan<float, Sizes, std::layout_right, Doubling> doubling(data, 1, 2, 3);
  expect_span("dynamic", dynamic), expect_span("fixed", fixed), expect_span("left", left), expect_span("strided", strided);
  checkpoint();
}
