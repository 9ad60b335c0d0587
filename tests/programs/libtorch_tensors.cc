#include <ATen/ops/arange.h>
#include <ATen/core/Tensor.h>

#include "expect.h"

int main() {
  at::Tensor base = at::arange(24, at::kFloat).reshape({2, 3, 4});
  at::Tensor view = base.transpose(0, 2).slice(0, 1);
  expect("view", "<f4", view.sizes().vec(), view.contiguous().data_ptr());
  const at::Tensor& reference = view;
  c10::TensorImpl* impl = view.unsafeGetTensorImpl();
  auto shared = std::make_shared<at::Tensor>(view);
  std::vector<at::Tensor> list{base, view};
  at::Tensor brain = base.to(at::kBFloat16);
  c10::BFloat16* brain_data = brain.data_ptr<c10::BFloat16>();
  expect("brain", "<f4", {24}, base.data_ptr());
  at::Tensor undefined;
  c10::TensorImpl* freed = base.clone().unsafeGetTensorImpl();
  at::Tensor shrunk = base.clone();
  shrunk.storage().set_nbytes(8);
  at::Tensor gpu = base.clone();
  gpu.storage().mutable_data_ptr().unsafe_set_device(c10::Device(c10::kCUDA, 0));
  freed = base.clone().unsafeGetTensorImpl();
  checkpoint();
  keep(view, impl, shared, list, brain_data, undefined, freed, shrunk, gpu);
}
