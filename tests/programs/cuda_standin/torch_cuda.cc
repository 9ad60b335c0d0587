// A `cuda` device for PyTorch's CPU wheel, libtorch_cuda.so. Each operator is one kernel on the stand-in driver, which
// runs the CPU's code on the stream's thread. The shapes of its results come from a rehearsal on tensors of zeros.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>
#include <torch/library.h>

#include <future>
#include <thread>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "torch_nccl.h"
#include "torch_tensors.h"

namespace standin {
namespace {

using c10::OperatorHandle;

OperatorHandle aten(const std::string& name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(("aten::" + name).c_str(), "");
}

// Running an operator

// Returns the results of the CPU's kernel.
Stack computed(const OperatorHandle& op, Stack stack) {
  Unseen unseen;
  op.callBoxed(stack);
  return stack;
}

// Computes on a thread of its own, where the CPU's operators are not nested in the program's.
class Rehearser {
 public:
  Stack compute(const OperatorHandle& op, const Stack& arguments) {
    std::packaged_task<Stack()> task([&] { return computed(op, arguments); });
    std::future<Stack> results = task.get_future();
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !task_; });
    task_ = &task;
    changed_.notify_all();
    changed_.wait(lock, [&] { return task_ != &task; });
    return results.get();
  }

 private:
  void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return task_; });
      (*task_)();
      task_ = nullptr;
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::packaged_task<Stack()>* task_ = nullptr;
  std::thread thread_{&Rehearser::serve, this};
};

Stack for_the_cpu(const OperatorHandle& op, const Stack& arguments, const at::Generator& generator,
                  const Mapping& mapping) {
  Stack stack = mapped(arguments, mapping);
  for (size_t index = 0; index < stack.size(); index++) {
    if (stack[index].isDevice()) stack[index] = c10::Device(c10::kCPU);
    if (op.schema().arguments()[index].name() == "generator") stack[index] = generator;
  }
  return stack;
}

// Queues an operator, whose results are copied to those of `destinations` that are defined.
void launch(const OperatorHandle& op, const Stack& arguments, std::vector<Tensor> destinations = {}) {
  at::Generator generator = Hooks().getDefaultGenerator(-1);
  for (const IValue& value : arguments)
    if (value.isGenerator()) generator = value.toGenerator();
  launch_job("aten_kernel", [op, destinations, stack = for_the_cpu(op, arguments, generator, in_kernel)] {
    std::vector<Tensor> results = tensors_of(computed(op, stack));
    for (size_t index = 0; index < destinations.size(); index++) {
      const Tensor& to = destinations[index];
      const Tensor& from = results.at(index);
      if (!to.defined()) continue;
      TORCH_CHECK(to.sizes() == from.sizes() && to.strides() == from.strides(), "the layout depends on the values");
      memcpy(address(to), address(from), span(to));
    }
  });
}

// Returns whether the host must see the values to know the results, as it must with the real kernels.
bool needs_values(const OperatorHandle& op, const Stack& arguments) {
  if (op.schema().name() != "aten::index")
    return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
  auto is_mask = [](const Tensor& index) { return index.itemsize() == 1; };
  return std::ranges::any_of(tensors_of({arguments[1]}), is_mask);
}

c10::Device device_of(const Stack& arguments) {
  for (const Tensor& tensor : tensors_of(arguments))
    if (tensor.is_cuda()) return tensor.device();
  for (const IValue& value : arguments)
    if (value.isDevice()) return value.toDevice();
  return c10::kCUDA;
}

// Replaces an operator's arguments by its results, and queues the work.
void run(const OperatorHandle& op, Stack* stack) {
  Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  Guard::On on(device_of(arguments));
  if (op.hasTag(at::Tag::pointwise))
    for (const Tensor& tensor : tensors_of(arguments))
      TORCH_CHECK(tensor.device() == Guard().getDevice() || (tensor.is_cpu() && !tensor.dim()),
                  "Expected all tensors to be on the same device");
  if (op.schema().returns().empty()) return launch(op, arguments);

  Stack dummies, results;
  auto rehearse = [&](bool reads_device) {
    auto dummy = [&](const Tensor& tensor) { return on_host(tensor, reads_device); };
    dummies = for_the_cpu(op, arguments, Hooks().getNewGenerator(-1), dummy);
    if (reads_device) cuda("cuStreamSynchronize", current_stream());
    static auto* rehearser = new Rehearser;
    results = rehearser->compute(op, dummies);
  };
  if (needs_values(op, arguments)) {
    rehearse(true);
  } else {
    try {
      rehearse(false);
    } catch (const c10::Error&) {
      rehearse(true);  // zeros are no divisors or probabilities
    }
  }

  std::map<c10::TensorImpl*, Tensor> originals;
  std::vector<Tensor> given = tensors_of(arguments), rehearsed_on = tensors_of(dummies), destinations;
  for (size_t index = 0; index < given.size(); index++) {
    const Tensor& dummy = rehearsed_on[index];
    originals[dummy.unsafeGetTensorImpl()] = given[index];
    if (dummy.sizes() == given[index].sizes()) continue;
    given[index].unsafeGetTensorImpl()->set_sizes_and_strides(dummy.sizes(), dummy.strides());
    grow(given[index]);
  }
  results = mapped(results, [&](const Tensor& result) {
    Tensor& in_kernels_view = destinations.emplace_back();
    if (originals.contains(result.unsafeGetTensorImpl())) return originals[result.unsafeGetTensorImpl()];
    Tensor fresh = allocated_like(result, &CachingAllocator::instance(), kOnCuda);
    in_kernels_view = in_kernel(fresh);
    return fresh;
  });
  if (!destinations.empty()) launch(op, arguments, std::move(destinations));
  stack->insert(stack->end(), results.begin(), results.end());
}

// Runs the CPU's kernel on the device's tensors, which is right where it touches no value itself.
void run_as_it_is(const OperatorHandle& op, Stack* stack) { op.redispatchBoxed(kOnCpu, stack); }

// Operators with kernels of their own

Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> type, std::optional<at::Layout>,
             std::optional<at::Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  Guard::On on(device.value_or(c10::kCUDA));
  return at::detail::empty_generic(sizes, &CachingAllocator::instance(), kOnCuda, c10::dtype_or_default(type), format);
}

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<at::ScalarType> type,
                     std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>) {
  Guard::On on(device.value_or(c10::kCUDA));
  return at::detail::empty_strided_generic(sizes, strides, &CachingAllocator::instance(), kOnCuda,
                                           c10::dtype_or_default(type));
}

const Tensor& resize(const Tensor& self, c10::IntArrayRef sizes, std::optional<at::MemoryFormat> format) {
  if (self.sizes() != sizes) self.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  grow(self);
  return self;
}

void record_stream(Tensor& self, c10::Stream stream) {
  Guard().recordDataPtrOnStream(self.storage().data_ptr(), stream);
}

bool have_the_same_bytes(const Tensor& to, const Tensor& from) {
  return to.dtype() == from.dtype() && to.sizes() == from.sizes() && to.is_conj() == from.is_conj() &&
         to.is_neg() == from.is_neg() &&
         ((to.is_contiguous() && from.is_contiguous()) ||
          (to.strides() == from.strides() && to.is_non_overlapping_and_dense()));
}

void copy_between_devices(const Tensor& to, const Tensor& from) {
  Guard::On on(from.device());
  c10::Stream source = Guard().getStream(from.device()), target = Guard().getStream(to.device());
  if (source != target) follow(source, target);
  if (have_the_same_bytes(to, from))
    cuda("cuMemcpyDtoDAsync", address(to), address(from), to.nbytes(), current_stream());
  else
    launch(aten("copy_"), {to, to.sizes() == from.sizes() ? from : from.expand(to.sizes()), false});
  if (source != target) follow(target, source);
}

Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  TORCH_CHECK(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (!to.numel() || to.is_meta()) return to;
  if (to.is_cuda() && from.is_cuda()) {
    copy_between_devices(to, from);
  } else if (have_the_same_bytes(to, from)) {
    Guard::On on((to.is_cuda() ? to : from).device());
    cuda(to.is_cuda() ? "cuMemcpyHtoDAsync" : "cuMemcpyDtoHAsync", address(to), address(from), to.nbytes(),
         current_stream());
    if (!non_blocking) cuda("cuStreamSynchronize", current_stream());
  } else {
    Tensor sent = from.new_empty(to.sizes(), to.dtype()).copy_(from);
    to.copy_(to.new_empty(to.sizes()).copy_(sent, non_blocking));
  }
  return to;
}

// Chooses the kernel that the CPU would, so that the results are the CPU's.
Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value, const std::optional<Tensor>& mask,
                 double dropout, bool is_causal, std::optional<double> scale, bool has_groups) {
  constexpr int kFlash = 1;
  Stack choice{query, key, value, mask, dropout, is_causal, scale, has_groups};
  aten("_fused_sdp_choice").redispatchBoxed(kOnCpu, &choice);
  if (choice[0].toInt() != kFlash)
    return at::native::scaled_dot_product_attention(query, key, value, mask, dropout, is_causal, scale, has_groups);
  std::optional<Tensor> bias = mask;
  if (mask && mask->dtype() == at::kBool) bias = query.new_full(mask->sizes(), -INFINITY).masked_fill(*mask, 0);
  Stack stack{query, key, value, dropout, is_causal, bias, scale};
  aten("_scaled_dot_product_flash_attention_for_cpu").callBoxed(stack);
  return stack[0].toTensor();
}

bool is_view(const c10::FunctionSchema& schema) {
  return std::ranges::any_of(schema.returns(),
                             [](auto& each) { return each.alias_info() && !each.alias_info()->isWrite(); });
}

// Registers for each operator that has a kernel for the CPU, so that those stay whole, as they do on a GPU.
void register_operators() {
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("record_stream", record_stream);
  library.impl("copy_", copy);
  library.impl("scaled_dot_product_attention", attention);
  auto& autograd =
      *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::AutogradCUDA, __FILE__, __LINE__);
  autograd.impl("scaled_dot_product_attention", attention);
  for (const c10::OperatorName& full : c10::Dispatcher::singleton().getAllOpNames()) {
    std::optional<OperatorHandle> op = c10::Dispatcher::singleton().findSchema(full);
    if (!op || !full.name.starts_with("aten::") || op->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) continue;
    std::string name = full.name.substr(6);
    bool is_whole = name.starts_with("_foreach_") || name == "_convolution" || name == "convolution_backward";
    if (!is_whole && !op->hasKernelForDispatchKey(c10::DispatchKey::CPU)) continue;
    bool touches_no_value = is_view(op->schema()) || name == "set_" || name == "is_set_to" || name == "native_dropout";
    library.impl(c10::toString(full).c_str(), touches_no_value
                                                  ? torch::CppFunction::makeFromBoxedFunction<run_as_it_is>()
                                                  : torch::CppFunction::makeFromBoxedFunction<run>());
  }
  auto& others = *new torch::Library(torch::Library::IMPL, "_", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  others.fallback(torch::CppFunction::makeFromBoxedFunction<run>());
}

}  // namespace

extern "C" {

extern const size_t aten_kernel_parameters[] = {sizeof(Job*), 0};
void aten_kernel(unsigned, unsigned, void** parameters) { run_job(parameters); }

extern const size_t nccl_kernel_parameters[] = {sizeof(Job*), 0};
void nccl_kernel(unsigned, unsigned, void** parameters) { run_job(parameters); }

int32_t aoti_torch_get_current_cuda_stream(int32_t device, void** stream) {
  if (device >= kDevices) return 1;
  *stream = device < 0 ? current_stream() : current_streams[device];
  return 0;
}

// For torch_cuda_standin.py

void standin_install() {
  // PyTorch has made and kept its hooks by now, so they are replaced where they are.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, new Guard);
  c10::SetAllocator(c10::kCUDA, &CachingAllocator::instance());
  c10d::TimerRegistry()->Register(c10::kCUDA, [](c10::Device) { return std::make_unique<NoTimer>(); });
  register_operators();
}

void standin_set_generator(int device, c10::GeneratorImpl* generator) {
  generators[device] = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

// Keeps the streams out of PyTorch from now on, since the exit destroys its dispatcher.
void standin_stop() {
  std::lock_guard lock(running);
  has_stopped = true;
}

void* standin_bound_function(const char* name) {
  bind_context();
  return driver_function(name);
}

CUfunction standin_kernel(const char* name) {
  try {
    return kernel_named(name);
  } catch (const c10::Error&) {
    return nullptr;
  }
}

void standin_add_nccl(const char* group_name) {
  auto group = c10d::resolve_process_group(group_name);
  group->setBackend(c10::kCUDA, c10d::ProcessGroup::NCCL, c10::make_intrusive<Nccl>(group->getBackend(c10::kCPU)));
}

void standin_count_capture(int change) { CachingAllocator::instance().captures_underway += change; }

}  // extern "C"
}  // namespace standin
