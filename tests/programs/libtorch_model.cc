#include <ATen/core/Tensor.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/randn.h>
#include <ATen/Context.h>

#include "expect.h"

int main() {
  at::manual_seed(0);
  at::Tensor x = at::randn({2, 3}), weight = at::randn({4, 3}).set_requires_grad(true);
  at::Tensor y = at::linear(x, weight).tanh();  // the forward line
  y.sum().backward();
  expect("tanh", "<f4", {2, 4}, y.data_ptr());
  expect("gradient", "<f4", {4, 3}, weight.grad().contiguous().data_ptr());
  printf("result %a\n", weight.grad().data_ptr<float>()[5]);
}
