#include <numeric>

#include "expect.h"
#include "paddle/phi/api/include/tensor.h"
#include "paddle/phi/core/dense_tensor.h"

int main() {
  static float values[24];
  std::iota(values, values + 24, 0.5f);
  auto on = [](phi::Place place) {
    auto holder = std::make_shared<phi::Allocation>(values, sizeof values, place);
    return phi::DenseTensor(holder, phi::DenseTensorMeta(phi::DataType::FLOAT32, {4, 2, 3}));
  };
  phi::DenseTensor dense = on(phi::CPUPlace()).Slice(1, 3);
  expect("dense", "<f4", {2, 2, 3}, dense.data());
  const phi::DenseTensor* filter = &dense;
  const phi::TensorBase* base = &dense;
  paddle::Tensor handle(std::make_shared<phi::DenseTensor>(dense));
  paddle::Tensor null_handle;
  phi::DenseTensor unallocated, gpu = on(phi::GPUPlace(0));
  unallocated.Resize({2, 2});
  checkpoint();
  keep(dense, filter, base, handle, null_handle, unallocated, gpu);
}
