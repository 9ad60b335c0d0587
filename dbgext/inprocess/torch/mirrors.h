// A tensor on a device is measured in its mirror: a tensor on the CPU, into which PyTorch copies it.
// Nothing here is for any one device. A mirror keeps its address, so edges are found as for any tensor.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <mutex>
#include <unordered_map>

namespace dbgext {

class Mirrors {
  struct Mirror {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> original;  // keeps its address from reuse
    at::Tensor host;
    bool is_good = false;
  };
  std::mutex lock_;
  std::unordered_map<c10::TensorImpl*, Mirror> mirrors_;
  size_t made_ = 0;  // bytes, since the last sweep

  // A copy would end the capture of a stream's work into a graph.
  template <class Guard>
  static bool is_capturing(const Guard* guard, c10::Device device) {
    if constexpr (requires { guard->isStreamCapturing(guard->getStream(device)); })
      return guard->isStreamCapturing(guard->getStream(device));
    return false;
  }

  void mark(c10::TensorImpl* impl, bool is_good) {
    std::lock_guard guard(lock_);
    if (auto found = mirrors_.find(impl); found != mirrors_.end()) found->second.is_good = is_good;
  }

 public:
  static bool is_on_a_device(c10::TensorImpl* impl) {
    auto keys = impl->key_set();
    if (keys.has_backend(c10::BackendComponent::CPUBit) || keys.has(c10::DispatchKey::Python)) return false;
    return keys.has(c10::DispatchKey::Dense) && !keys.has_backend(c10::BackendComponent::MetaBit) &&
           !keys.has_any(c10::functorch_transforms_ks);
  }

  // With no values until it is refreshed.
  at::Tensor made_for(c10::TensorImpl* impl) {
    constexpr size_t sweep_after = 64 << 20, each_costs = 16 << 10;
    std::lock_guard guard(lock_);
    if (made_ > sweep_after) std::erase_if(mirrors_, [](const auto& each) { return each.second.original.expired(); }), made_ = 0;
    Mirror& mirror = mirrors_.try_emplace(impl, Mirror{decltype(Mirror::original)::reclaim_copy(impl)}).first->second;
    if (!mirror.host.defined() || mirror.host.sizes() != impl->sizes() || mirror.host.dtype() != impl->dtype()) {
      c10::InferenceMode ordinary(false);
      mirror.host = at::detail::empty_cpu(impl->sizes(), impl->dtype().toScalarType());
      made_ += mirror.host.nbytes() + each_costs;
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
    if (!is_on_a_device(impl)) return;
    mark(impl, false);
    try {
      if (is_capturing(c10::impl::getDeviceGuardImpl(impl->device().type()), impl->device())) return;
      at::DisableRecordFunctionGuard unseen;
      c10::InferenceMode ordinary(false);
      c10::AutoGradMode no_gradients(false);
      c10::impl::ForceDispatchKeyGuard plain(c10::default_included_set, c10::default_excluded_set | c10::autograd_dispatch_keyset);
      made_for(impl).copy_(at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(impl)));
      mark(impl, true);
    } catch (const std::exception&) {  // its record says that it could not be read
    }
  }

  void refresh(c10::ArrayRef<c10::IValue> values) {
    for (const c10::IValue& given : values)
      if (given.isTensor()) refresh(given.unsafeToTensorImpl());
      else if (given.isList()) refresh(given.toListRef());
  }
};

inline Mirrors* mirrors = new Mirrors;

}  // namespace dbgext
