// Makes the tensors that kernels and rehearsals work on. It calls no operator, since a recorder would see that.
#pragma once
#include <ATen/EmptyTensor.h>
#include <ATen/core/stack.h>
#include <c10/core/CPUAllocator.h>

#include "torch_runtime.h"

namespace standin {

using at::Tensor;
using c10::IValue;
using torch::jit::Stack;

constexpr c10::DispatchKeySet kOnCpu(c10::DispatchKey::CPU), kOnCuda(c10::DispatchKey::CUDA);

inline size_t span(const Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

inline char* address(const Tensor& tensor) {
  return (char*)tensor.storage().data() + tensor.storage_offset() * tensor.itemsize();
}

inline Tensor laid_out_like(const Tensor& model, c10::Storage storage, c10::DispatchKeySet keys) {
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides());
  tensor._set_conj(model.is_conj());
  tensor._set_neg(model.is_neg());
  if (model.unsafeGetTensorImpl()->is_wrapped_number()) tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
  return tensor;
}

inline Tensor allocated_like(const Tensor& model, c10::Allocator* allocator, c10::DispatchKeySet keys) {
  return laid_out_like(model, c10::Storage({}, span(model), allocator, true), keys);
}

// Returns a CPU tensor with the values of a CPU tensor. For one on a device, it has its values or zeros.
inline Tensor on_host(const Tensor& tensor, bool reads_device) {
  Tensor copy = allocated_like(tensor, c10::GetDefaultCPUAllocator(), kOnCpu);
  if (!tensor.is_cuda())
    memcpy(address(copy), address(tensor), span(tensor));
  else if (reads_device)
    cuda("cuMemcpyDtoHAsync", address(copy), address(tensor), span(tensor), current_stream());
  else
    memset(address(copy), 0, span(tensor));
  return copy;
}

// Returns a tensor as a kernel sees it. It owns no device memory, and no Python object that would need the GIL.
inline Tensor in_kernel(const Tensor& tensor) {
  if (!tensor.is_cuda()) return on_host(tensor, false);
  c10::DataPtr data(unchecked<void*>("standin_translate", address(tensor)), c10::kCPU);
  return laid_out_like(tensor, c10::Storage({}, span(tensor), std::move(data)), kOnCpu);
}

// Gives a device tensor a storage that holds its shape.
inline void grow(const Tensor& tensor) {
  c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
  size_t size = tensor.storage_offset() * tensor.itemsize() + span(tensor);
  if (!tensor.numel() || size <= storage->nbytes()) return;
  Guard::On on(tensor.device());
  c10::DataPtr data = CachingAllocator::instance().allocate(size);
  if (storage->nbytes()) CachingAllocator::instance().copy_data(data.get(), storage->data(), storage->nbytes());
  storage->set_data_ptr_noswap(std::move(data));
  storage->set_nbytes(size);
}

using Mapping = std::function<Tensor(const Tensor&)>;

inline IValue mapped(const IValue& value, const Mapping& mapping) {
  if (value.isTensor()) return value.toTensor().defined() ? mapping(value.toTensor()) : Tensor();
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(mapped(item, mapping));
  return list;
}

inline Stack mapped(const Stack& stack, const Mapping& mapping) {
  Stack result;
  for (const IValue& value : stack) result.push_back(mapped(value, mapping));
  return result;
}

inline std::vector<Tensor> tensors_of(const Stack& stack) {
  std::vector<Tensor> tensors;
  mapped(stack, [&](const Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

}  // namespace standin
