#include <numeric>

#include "expect.h"
#include "paddle/fluid/framework/lod_tensor.h"

extern "C" __attribute__((noinline)) void kernel(const void* tensor) { checkpoint(); }

int main() {
  paddle::framework::LoDTensor lod;
  lod.Resize({4, 2, 3});
  auto* values = (int64_t*)lod.mutable_data(paddle::platform::CPUPlace(), paddle::framework::proto::VarType::INT64);
  std::iota(values, values + 24, -5);
  expect("lod", "<i8", {4, 2, 3}, values);
  paddle::framework::Tensor part = lod.Slice(1, 3), unallocated;
  expect("part", "<i8", {2, 2, 3}, values + 6);
  kernel(&part);
  keep(lod, part, unallocated);
}
