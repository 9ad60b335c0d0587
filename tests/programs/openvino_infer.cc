// Runs a convolution and a relu through OpenVINO's C++ API, and keeps tensors of several kinds.
#include <numeric>

#include "expect.h"
#include "openvino/op/constant.hpp"
#include "openvino/op/convolution.hpp"
#include "openvino/op/relu.hpp"
#include "openvino/runtime/core.hpp"

int main() {
  using namespace ov::op;
  std::vector<float> filters(8 * 3, 0.25f);
  filters[0] = -4;
  auto x = std::make_shared<v0::Parameter>(ov::element::f32, ov::Shape{1, 3, 4, 5});
  auto conv = std::make_shared<v1::Convolution>(
      x, v0::Constant::create(ov::element::f32, {8, 3, 1, 1}, filters), ov::Strides{1, 1},
      ov::CoordinateDiff{0, 0}, ov::CoordinateDiff{0, 0}, ov::Strides{1, 1});
  conv->set_friendly_name("conv");
  auto model = std::make_shared<ov::Model>(std::make_shared<v0::Relu>(conv), ov::ParameterVector{x});
  ov::Core core;
  ov::InferRequest request = core.compile_model(model, "CPU").create_infer_request();

  ov::Tensor input(ov::element::f32, {1, 3, 4, 5});
  std::iota(input.data<float>(), input.data<float>() + input.get_size(), 0.0f);
  request.set_input_tensor(input);
  request.infer();  // the inference
  ov::Tensor output = request.get_output_tensor();

  std::vector<float> values(12);
  std::iota(values.begin(), values.end(), 0.5f);
  ov::Tensor matrix(ov::element::f32, {3, 4}, values.data());
  ov::Tensor whole(ov::element::i64, {3, 4});
  std::iota(whole.data<int64_t>(), whole.data<int64_t>() + 12, 0);
  ov::Tensor region(whole, {1, 1}, {3, 3});
  ov::Tensor strings(ov::element::string, {2});
  ov::Tensor null;
  const int64_t in_region[] = {5, 6, 9, 10};
  expect("input", "<f4", {1, 3, 4, 5}, input.data());
  expect("output", "<f4", {1, 8, 4, 5}, output.data());
  expect("matrix", "<f4", {3, 4}, values.data());
  expect("region", "<i8", {2, 2}, in_region);
  checkpoint();
  keep(input, output, matrix, region, strings, null);
}
