// A tensor on a device that has no meter is measured in its mirror: a tensor on the CPU, into which PyTorch copies it.
// Nothing here is for any one device. Tensors that share a storage have mirrors that share one, in the same
// layout, so views and edges are found as on the CPU. A tensor of a device's own class has a dense one to itself.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "streams.h"

namespace dbgext {

class Mirrors {
  using Owner = c10::weak_intrusive_ptr<c10::intrusive_ptr_target>;  // keeps its address from reuse
  struct Shared {
    Owner owner;
    c10::Storage host = {};
  };
  struct Mirror {
    Owner owner;  // the storage where it can be, since torch.utils.swap_tensors refuses a tensor with an Owner
    at::Tensor host = {};
    bool is_good = false;
  };
  std::mutex lock_;
  std::unordered_map<c10::TensorImpl*, Mirror> mirrors_;
  std::unordered_map<c10::StorageImpl*, Shared> storages_;
  std::unordered_set<c10::StorageImpl*> unfilled_;  // on the CPU
  size_t made_ = 0;                                  // bytes, since the last sweep

  static c10::StorageImpl* storage_of(c10::TensorImpl* impl) {
    bool is_plain = typeid(*impl) == typeid(c10::TensorImpl) && !impl->_is_zerotensor();
    return is_plain ? impl->unsafe_storage().unsafeGetStorageImpl() : nullptr;
  }

  static at::Tensor view_of(c10::Storage storage, caffe2::TypeMeta dtype, c10::IntArrayRef sizes, c10::IntArrayRef strides, int64_t offset) {
    c10::DispatchKeySet keys(c10::TensorOptions(storage.device()).computeDispatchKey());
    auto view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, dtype);
    view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
    return view;
  }

  c10::Storage shared_for(c10::StorageImpl* storage) {
    Shared& shared = storages_.try_emplace(storage, Shared{Owner::reclaim_copy(storage)}).first->second;
    if (!shared.host || shared.host.nbytes() != storage->nbytes()) {
      shared.host = at::detail::empty_cpu({int64_t(storage->nbytes())}, c10::kByte).storage();
      unfilled_.insert(shared.host.unsafeGetStorageImpl()), made_ += storage->nbytes();
    }
    return shared.host;
  }

  // All of a storage the first time, and then only the range that the tensor lies in.
  void copy_bytes(c10::TensorImpl* impl, const at::Tensor& host) {
    int64_t size = impl->itemsize(), start = impl->storage_offset() * size, end = start + size, whole = host.storage().nbytes();
    for (int64_t axis = 0; axis < impl->dim(); axis++) end += (impl->sizes()[axis] - 1) * impl->strides()[axis] * size;
    if (!impl->numel()) return;
    TORCH_CHECK(start < end && end <= whole);
    if (std::lock_guard guard(lock_); unfilled_.erase(host.storage().unsafeGetStorageImpl())) start = 0, end = whole;
    auto bytes = [&](const c10::Storage& storage) { return view_of(storage, caffe2::TypeMeta::Make<uint8_t>(), {end - start}, {1}, start); };
    bytes(host.storage()).copy_(bytes(impl->unsafe_storage()));
  }

  // A copy would end the capture of a stream's work into a graph.
  template <class Guard>
  static bool is_capturing(const Guard* guard, c10::Device device) try {
    if constexpr (requires { guard->isStreamCapturing(guard->getStream(device)); })
      return guard->isStreamCapturing(guard->getStream(device));
    return false;
  } catch (const c10::Error&) {  // some releases throw for a device that has no graphs
    return false;
  }

  void mark(c10::TensorImpl* impl, bool is_good) {
    std::lock_guard guard(lock_);
    if (auto found = mirrors_.find(impl); found != mirrors_.end()) found->second.is_good = is_good;
  }

 public:
  static inline thread_local bool is_copying = false;  // the operators that run meanwhile are ours
  std::atomic<bool> has_copied = false;

  static bool is_needed_by(c10::TensorImpl* impl) {
    auto keys = impl->key_set();
    if (keys.has_backend(c10::BackendComponent::CPUBit) || keys.has(c10::DispatchKey::Python)) return false;
    if (keys.has_backend(c10::BackendComponent::CUDABit) && is_nvidias(c10::kCUDA)) return false;
    return keys.has(c10::DispatchKey::Dense) && !keys.has_backend(c10::BackendComponent::MetaBit) &&
           !keys.has_any(c10::functorch_transforms_ks);
  }

  // With no values until it is refreshed.
  at::Tensor made_for(c10::TensorImpl* impl) {
    constexpr size_t sweep_after = 64 << 20, each_costs = 16 << 10;
    std::lock_guard guard(lock_);
    auto is_gone = [](const auto& each) { return each.second.owner.expired(); };
    if (made_ > sweep_after) std::erase_if(mirrors_, is_gone), std::erase_if(storages_, is_gone), made_ = 0;
    c10::StorageImpl* storage = storage_of(impl);
    auto owner = Owner::reclaim_copy(storage ? (c10::intrusive_ptr_target*)storage : impl);
    Mirror& mirror = mirrors_.try_emplace(impl, Mirror{owner}).first->second;
    const at::Tensor& host = mirror.host;
    bool fits = mirror.owner == owner && host.defined() && host.sizes() == impl->sizes() && host.dtype() == impl->dtype();
    c10::InferenceMode ordinary(false);
    if (storage) {
      c10::Storage shared = shared_for(storage);
      if (!fits || !host.storage().is_alias_of(shared) || host.strides() != impl->strides() || host.storage_offset() != impl->storage_offset())
        mirror = {owner, view_of(shared, impl->dtype(), impl->sizes(), impl->strides(), impl->storage_offset())}, made_ += each_costs;
      host._set_conj(impl->is_conj()), host._set_neg(impl->is_neg());
    } else if (!fits) {
      mirror = {owner, at::detail::empty_cpu(impl->sizes(), c10::typeMetaToScalarType(impl->dtype()))};
      made_ += host.nbytes() + each_costs;
    }
    return mirror.host;
  }

  // Null unless its last copy worked.
  c10::TensorImpl* of(c10::TensorImpl* impl) {
    std::lock_guard guard(lock_);
    auto found = mirrors_.find(impl);
    return found != mirrors_.end() && found->second.is_good ? found->second.host.unsafeGetTensorImpl() : nullptr;
  }

  // It may take the GIL. Autograd, autocast, tracers, Python's modes and profilers see nothing of the copy.
  void refresh(c10::TensorImpl* impl) {
    if (!is_needed_by(impl)) return;
    mark(impl, false);
    is_copying = true;
    try {
      TORCH_CHECK(!is_capturing(c10::impl::getDeviceGuardImpl(impl->device().type()), impl->device()));
      at::DisableRecordFunctionGuard unseen;
      c10::InferenceMode ordinary(false);
      c10::AutoGradMode no_gradients(false);
      c10::impl::ForceDispatchKeyGuard plain(c10::default_included_set, c10::default_excluded_set | c10::autograd_dispatch_keyset);
      if (storage_of(impl)) copy_bytes(impl, made_for(impl));
      else made_for(impl).copy_(at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(impl)).cpu());
      mark(impl, has_copied = true);
    } catch (const std::exception&) {  // its record says that it could not be read
    }
    is_copying = false;
  }

  void refresh(c10::ArrayRef<c10::IValue> values) {
    for (const c10::IValue& given : values)
      if (given.isTensor()) refresh(given.unsafeToTensorImpl());
      else if (given.isList()) refresh(given.toListRef());
  }
};

inline Mirrors* mirrors = new Mirrors;

}  // namespace dbgext
