// Follows what a Python program does past the dispatcher: it launches kernels, takes addresses and pickles tensors.
#pragma once

#include "operators.h"
#include "trigger.h"
#include "triton.h"

namespace dbgext {
namespace {

enum Role : uint8_t { Written = 1, Read = 2 };  // of a generated kernel's argument; see sites.py

void enter_python_kernel(Thread& thread, Frame& frame, const KernelCall& call, const Node* node) {
  bool is_generated = call.declaration.empty();
  Schema schema = schema_declared(is_generated ? "kernel() -> ()" : call.declaration);
  schema.is_written.assign(call.arguments.size(), true);
  finish_exposed(thread, node);
  locate(thread, frame, schema, node, is_generated ? Caller::GeneratedCode : Caller::OpaqueKernel, call.file);
  if (!(frame.treatment & (is_generated ? Generated : Opaque))) return;
  if (is_generated) {
    schema.is_written.clear();
    for (char role : state->kernel_roles[frame.site]) {
      schema.is_written.push_back(role & Written);
      schema.is_unread.push_back(!(role & Read));
    }
  }
  enter(thread, frame, schema, call.arguments, node);
}

void* around_a_kernel(c10::function_ref<void*()> kernel, const KernelCall& call) {
  Thread& thread = this_thread();
  bool is_in_a_kernel = !thread.frames.empty() && !thread.frames.back().function;
  if (!state->channel.is_open() || is_in_a_kernel || thread.frames.size() > state->settings().max_depth)
    return kernel();
  auto node = torch::autograd::get_current_node();
  Frame frame;
  mirrors->refresh(call.arguments);
  guarded(thread, [&] { enter_python_kernel(thread, frame, call, node.get()); });
  thread.frames.push_back(std::move(frame));
  void* result = kernel();
  frame = std::move(thread.frames.back());
  thread.frames.pop_back();
  if (!frame.is_reported) return result;
  if (result) mirrors->refresh(call.arguments);
  guarded(thread, [&] { leave(thread, frame, {}, !result); });
  return result;
}

bool is_in_a_module() {
  return state->channel.is_open() && has_function_on_stack(state->settings().python, inner_module_call);
}

void module_returned(void* result) {
  Thread& thread = this_thread();
  if (!std::exchange(thread.is_in_a_step, false) || !result) return;
  guarded(thread, [&] { finish_exposed(thread, nullptr); });
  show_object(thread, Result, result);
}

// Pickling a tensor, as torch.save does, runs no operator, but calls its `storage_offset` once.
void asked_for_an_offset(void* tensor) {
  if (!state->channel.is_open() || state->settings().modes & Idle) return;
  if (!runs_function(state->settings().python, "_reduce_ex_internal")) return;
  Thread& thread = this_thread();
  guarded(thread, [&] { finish_exposed(thread, nullptr); });
  show_object(thread, Saved, tensor);
}

void took_an_address(void* tensor) {
  Thread& thread = this_thread();
  if (!thread.frames.empty() || !state->channel.is_open() || !python::is_a_tensor(tensor)) return;
  auto node = torch::autograd::get_current_node();
  guarded(thread, [&] { expose(thread, python::held_in<at::Tensor>(tensor).unsafeGetTensorImpl(), node.get()); });
}

void took_an_array(void* tensor) { took_an_address(tensor); }

void passed_to_an_extension(void* tensor) {
  Thread& thread = this_thread();
  if (!thread.frames.empty() || !state->channel.is_open()) return;
  thread.extensions_place = whereabouts(state->settings().python, module_call).place;
  took_an_address(tensor);
}

// FSDP frees its weights' memory and takes new memory, which may lie at the same address.
void resized_a_storage(void* storage) {
  Thread& thread = this_thread();
  auto* impl = python::held_in<c10::Storage>(storage).unsafeGetStorageImpl();
  guarded(thread,
          [&] { state->allocations.forget((const char*)impl->_mutable_data_ptr_no_checks().get(), thread.dropped); });
}

// Takes the GIL, until all is in place.
void watch_python() {
  static bool has_begun;
  ModuleCalls::watch(is_in_a_module, module_returned);
  if (has_begun) return;
  python::Gil gil;
  if (std::exchange(has_begun, true)) return;
  Kernels::watch(around_a_kernel, [] {
    guarded(this_thread(), [] { state->tell(Missed, "a generated kernel takes its arguments in an unknown way"); });
  });
  Triton::watch(around_a_kernel);
  python::watch_method<asked_for_an_offset>("TensorBase", "storage_offset");
  python::watch_method<took_an_address>("TensorBase", "data_ptr");
  python::watch_method<took_an_array>("TensorBase", "numpy");
  python::watch_method<resized_a_storage>("StorageBase", "resize_");
  dbgext_torch_tensor_passed = passed_to_an_extension;
}

}  // namespace
}  // namespace dbgext
