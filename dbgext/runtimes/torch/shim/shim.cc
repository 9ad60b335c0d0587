// Reports PyTorch's operators from a RecordFunction callback. The writer decides what becomes of each.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <c10/util/ParallelGuard.h>

#include "connection.h"
#include "driver_calls.h"
#include "python_hooks.h"

namespace dbgext {
namespace {

void keep_storages(Frame& frame, const c10::IValue& given) {
  if (given.isTensor() && given.unsafeToTensorImpl()->unsafe_storage()) {
    frame.kept.push_back(given.unsafeToTensorImpl()->unsafe_storage());
  }
  for (const auto& item : given.isList() ? given.toListRef() : c10::ArrayRef<c10::IValue>()) keep_storages(frame, item);
}

// The operators that a Work runs meanwhile are a part of its collective.
bool wait_for(void* work, int64_t timeout) {
  Thread& thread = this_thread();
  struct Waiting {
    bool &flag, before;
    ~Waiting() { flag = before; }
  } waiting{thread.is_waiting, std::exchange(thread.is_waiting, true)};
  bool is_done = Works::original(work)(work, timeout);
  guarded(thread, [&] {
    land_flights_if(thread, [&](Flight& flight) {
      auto found = std::find(flight.works.begin(), flight.works.end(), work);
      if (found == flight.works.end()) return false;
      flight.works.erase(found);
      return flight.works.empty();
    });
    Report waited{Waited, uint64_t(work)};
    if (state->settings().modes & AlwaysWaits) send_other(thread, waited);
  });
  return is_done;
}

// At any depth, since a functional collective is made of one of these.
void collective_left(Thread& thread, const at::RecordFunction& function) {
  const auto& results = function.outputs();
  if (thread.frames.empty() || !thread.frames.front().is_reported || results.empty() || !results.back().isObject())
    return;
  void* work = held_by(results.back());
  if (!work) return;
  guarded(thread, [&] {
    if (!state->works.watch(work, wait_for)) throw std::runtime_error("a collective's Work cannot be watched");
    thread.frames.front().works.push_back(work);
  });
}

std::unique_ptr<at::ObserverContext> operator_entered(const at::RecordFunction& function) {
  Thread& thread = this_thread();
  if (!is_recording()) return nullptr;
  if (!thread.frames.empty() && state->device >= 0) thread.kernel_bits |= kernel_bit(function.name());
  if (thread.frames.size() > state->settings().max_depth) return nullptr;
  if (thread.is_waiting || (thread.is_gloos && !innermost_frame(state->settings().python))) return nullptr;
  auto name = function.operator_name();  // a range such as "Torch-Compiled Region" has none
  if (!name || (thread.frames.empty() && c10::ParallelGuard::is_enabled())) return nullptr;
  c10::ArrayRef<c10::IValue> inputs(function.inputs().data(),
                                    function.inputs().size());  // their type varies by release
  // What a wrapper runs on its own tensors is recorded instead.
  if (std::any_of(inputs.begin(), inputs.end(), has_wrapper)) return nullptr;
  if (innermost_frame(state->settings().python)) watch_python();
  auto node = torch::autograd::get_current_node();
  Frame frame{&function, std::uncaught_exceptions()};
  if (state->settings().modes & Hunts) {
    for (const auto& given : inputs) keep_storages(frame, given);
  }
  const Schema* schema = nullptr;
  guarded(thread, [&] {
    finish_exposed(thread, node.get());
    schema = &schema_of(function, *name);
    locate(thread, frame, *schema, node.get(), Caller::Dispatcher);
  });
  if (!(frame.treatment & (Transparent | Compiling))) {
    if (!(state->settings().modes & Idle)) {
      mirrors->refresh(inputs);
      fill_mirrors(thread);
    }
    guarded(thread, [&] { enter(thread, frame, *schema, inputs, node.get()); });
  }
  if (!(frame.treatment & Transparent)) thread.frames.push_back(std::move(frame));
  return nullptr;
}

void operator_left(const at::RecordFunction& function, at::ObserverContext*) {
  Thread& thread = this_thread();
  if (!strncmp(function.name(), "c10d::", 6)) collective_left(thread, function);
  if (thread.frames.empty() || thread.frames.back().function != &function) return;
  Frame frame = std::move(thread.frames.back());
  thread.frames.pop_back();
  if (!frame.is_reported) return;
  mirrors->refresh(function.outputs());
  for (const auto& each : frame.written) {
    if (!each.expired()) mirrors->refresh(each._unsafe_get_target());
  }
  guarded(thread, [&] {
    if (mirrors->has_copied)
      state->tell(Remark,
                  "tensors on a device were copied by PyTorch around each operator, so the device fused none of them");
    leave(thread, frame, function.outputs(), std::uncaught_exceptions() > frame.exceptions);
  });
}

// A node of the backward pass, or a TorchScript function. One that C++ calls is a step.
std::unique_ptr<at::ObserverContext> range_entered(const at::RecordFunction& function) {
  Thread& thread = this_thread();
  if (function.scope() == at::RecordScope::BACKWARD_FUNCTION) {
    thread.nodes.push_back(function.name());
  } else if (!thread.scripted_calls++ && thread.nodes.empty() && is_recording() &&
             !innermost_frame(state->settings().python)) {
    guarded(thread, [&] { send_due(thread, state->channel.emit(Step | waits, {}), false); });
  }
  return nullptr;
}

void range_left(const at::RecordFunction& function, at::ObserverContext*) {
  Thread& thread = this_thread();
  if (function.scope() != at::RecordScope::BACKWARD_FUNCTION) {
    thread.scripted_calls -= thread.scripted_calls > 0;
  } else if (!thread.nodes.empty()) {
    thread.nodes.pop_back();
  }
}

// Adds our callbacks to those of each call. Registered ones would stop when a program turns RecordFunction off.
void add_callbacks(void* chosen, int scope_number) {
  using Scope = at::RecordScope;
  auto scope = Scope(scope_number);
  bool is_operator = scope == Scope::FUNCTION;
  if (!(is_operator || scope == Scope::BACKWARD_FUNCTION || scope == Scope::TORCHSCRIPT_FUNCTION)) return;
  if (Mirrors::is_copying || !(state->channel.is_open() || state->must_connect)) return;
  auto& callbacks = *static_cast<std::optional<at::StepCallbacks>*>(chosen);
  if (!callbacks) callbacks.emplace(at::RecordFunction::currentThreadId(), scope);
  callbacks->callbacks_.push_back(
      {is_operator ? operator_entered : range_entered, is_operator ? operator_left : range_left});
  callbacks->needs_inputs_ |= is_operator;
  callbacks->needs_outputs_ |= is_operator;
}

}  // namespace
}  // namespace dbgext

#pragma GCC visibility push(default)
extern "C" void dbgext_start(int socket, const char* path) {
  using namespace dbgext;
  state = new State;
  library = strdup(path);
  pthread_key_create(&thread_key, [](void* thread) { delete (Thread*)thread; });
  pthread_atfork(nullptr, nullptr, forked);
  dbgext_on_exit = exiting;
  open_channel(socket);
  dbgext_around_cuda_call = around_cuda_call;
  dbgext_torch_callbacks_chosen = add_callbacks;
}

// Runs operators whose results the self-check knows.
extern "C" void dbgext_exercise() {
  auto call = [](const char* name, const char* overload, torch::jit::Stack stack) {
    c10::Dispatcher::singleton().findSchemaOrThrow(name, overload).callBoxed(stack);
    return stack[0].toTensor();
  };
  c10::IValue none;
  at::Tensor numbers = call("aten::arange", "", {600.0, none, none, none, none});
  numbers.view({20, 30}).t().mul(0.5);
}
#pragma GCC visibility pop
