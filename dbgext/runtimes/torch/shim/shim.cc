// Reports PyTorch's operators from a RecordFunction callback. The writer decides what becomes of each.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <c10/util/ParallelGuard.h>

#include "pickling.h"
#include "report.h"
#include "trigger.h"

namespace dbgext {
namespace {

// Has the writer look for results in a Python object.
void show_object(Thread& thread, Event event, void* object) {
  uint64_t head[] = {thread.id, pthread_self(), uint64_t(object)};
  bool wants_copies = false;
  auto tell = [&] { wants_copies = state->channel.emit(event | waits, {{(char*)head, sizeof head}}); };
  thread.wanted.clear(), guarded(tell);
  if (wants_copies) copy_wanted(thread), guarded(tell);
}

bool is_in_a_module() {
  return state->channel.is_open() && has_function_on_stack(state->settings().python, inner_module_call);
}

void module_returned(void* result) {
  Thread& thread = this_thread();
  if (std::exchange(thread.is_in_a_step, false) && result) show_object(thread, Result, result);
}

void asked_for_an_offset(void* tensor) {
  if (!state->channel.is_open() || state->settings().modes & Idle) return;
  if (runs_function(state->settings().python, "_reduce_ex_internal")) show_object(this_thread(), Saved, tensor);
}

void keep_storages(Frame& frame, const c10::IValue& given) {
  if (given.isTensor() && given.unsafeToTensorImpl()->unsafe_storage()) frame.kept.push_back(given.unsafeToTensorImpl()->unsafe_storage());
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
  uint64_t head[] = {thread.id, uint64_t(work)};
  guarded([&] {
    if (state->settings().modes & AlwaysWaits) state->channel.emit(Waited | waits, {{(char*)head, sizeof head}});
  });
  return is_done;
}

// At any depth, since a functional collective is made of one of these.
void collective_left(Thread& thread, const at::RecordFunction& function) {
  const auto& results = function.outputs();
  if (thread.frames.empty() || !thread.frames.front().is_reported || results.empty() || !results.back().isObject()) return;
  void* work = held_by(results.back());
  uint64_t head[] = {thread.id, uint64_t(work)};
  guarded([&] {
    if (work && !state->works.watch(work, wait_for)) state->channel.shared->failures++;
    else if (work) state->channel.emit(Started, {{(char*)head, sizeof head}});
  });
}

// Python holds the GIL throughout.
void* around_a_kernel(c10::function_ref<void*()> kernel, Kernels::Arguments arguments) {
  Thread& thread = this_thread();
  if (!is_recording() || thread.frames.size() > state->settings().max_depth) return kernel();
  auto node = torch::autograd::get_current_node();
  Frame frame{nullptr, 0, Transparent, 0, 0};
  Schema schema{"\"kernel() -> ()\"", arguments.size()};
  thread.wanted.clear();
  guarded([&] { locate(thread, frame, schema, node.get(), &arguments); });
  if (!(state->settings().modes & Idle)) copy_wanted(thread);
  guarded([&] {
    if (!(frame.treatment & Generated)) return;
    frame.number = state->channel.shared->calls++;
    const std::string& roles = state->kernel_roles[frame.site];
    for (char role : roles) schema.is_written.push_back(role & Written), schema.is_unread.push_back(!(role & Read));
    if (!(state->settings().modes & Idle)) report_entry(thread, frame, schema, Kernels::values(arguments, roles), node.get());
  });
  thread.frames.push_back(std::move(frame));
  void* result = kernel();
  frame = std::move(thread.frames.back());
  thread.frames.pop_back();
  if (frame.is_reported) guarded([&] { report_exit(thread, frame, {}, !result); });
  return result;
}

std::unique_ptr<at::ObserverContext> operator_entered(const at::RecordFunction& function) {
  Thread& thread = this_thread();
  if (!is_recording() || thread.frames.size() > state->settings().max_depth) return nullptr;
  if (thread.is_waiting || (thread.is_gloos && !innermost_frame(state->settings().python))) return nullptr;
  auto name = function.operator_name();  // a range such as "Torch-Compiled Region" has none
  if (!name || (thread.frames.empty() && c10::ParallelGuard::is_enabled())) return nullptr;
  // What a wrapper runs on its own tensors is recorded instead.
  if (std::any_of(function.inputs().begin(), function.inputs().end(), has_wrapper)) return nullptr;
  if (innermost_frame(state->settings().python)) {
    ModuleCalls::watch(is_in_a_module, module_returned);
    Kernels::watch(around_a_kernel, [] { guarded([] { state->channel.shared->failures++; }); });
    Pickling::watch(asked_for_an_offset);
  }
  auto node = torch::autograd::get_current_node();
  Frame frame{&function, 0, Transparent, 0, std::uncaught_exceptions()};
  if (state->settings().modes & Hunts)
    for (const auto& given : function.inputs()) keep_storages(frame, given);
  const Schema* schema = nullptr;
  thread.wanted.clear();
  guarded([&] { locate(thread, frame, *(schema = &schema_of(function, *name)), node.get()); });
  if (!(frame.treatment & (Transparent | Compiling)) && schema) {
    c10::ArrayRef<c10::IValue> inputs(function.inputs().data(), function.inputs().size());  // their type varies by release
    bool is_idle = state->settings().modes & Idle;
    if (!is_idle) mirrors->refresh(inputs), copy_wanted(thread);
    guarded([&] {
      frame.number = state->channel.shared->calls++;
      if (!is_idle) report_entry(thread, frame, *schema, inputs, node.get());
    });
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
  for (const auto& each : frame.written)
    if (!each.expired()) mirrors->refresh(each._unsafe_get_target());
  guarded([&] { report_exit(thread, frame, function.outputs(), std::uncaught_exceptions() > frame.exceptions); });
}

// A node of the backward pass, or a TorchScript function. One that C++ calls is a step.
std::unique_ptr<at::ObserverContext> range_entered(const at::RecordFunction& function) {
  Thread& thread = this_thread();
  if (function.scope() == at::RecordScope::BACKWARD_FUNCTION) thread.nodes.push_back(function.name());
  else if (!thread.scripted_calls++ && thread.nodes.empty() && is_recording() && !innermost_frame(state->settings().python))
    guarded([&] { state->channel.emit(Step | waits, {}); });
  return nullptr;
}

void range_left(const at::RecordFunction& function, at::ObserverContext*) {
  Thread& thread = this_thread();
  if (function.scope() != at::RecordScope::BACKWARD_FUNCTION) thread.scripted_calls -= thread.scripted_calls > 0;
  else if (!thread.nodes.empty()) thread.nodes.pop_back();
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
  callbacks->callbacks_.push_back({is_operator ? operator_entered : range_entered, is_operator ? operator_left : range_left});
  callbacks->needs_inputs_ |= is_operator;
  callbacks->needs_outputs_ |= is_operator;
}

void forked() {
  state->channel.abandon();
  state->storages.abandon();
  state = new State;  // another thread may have been changing the old one
  state->must_connect = true, mirrors = new Mirrors;
  Thread& thread = this_thread();
  thread.id = syscall(SYS_gettid), thread.root_call = 0, thread.is_in_a_step = false;
  for (Frame& frame : thread.frames) frame.is_reported = false;
}

void exiting(int status) {
  if (state->pid == getpid()) state->channel.exiting(status);
}

}  // namespace
}  // namespace dbgext

#pragma GCC visibility push(default)
extern "C" void dbgext_start(int socket, const char* path) {
  using namespace dbgext;
  state = new State, library = strdup(path);
  pthread_key_create(&thread_key, [](void* thread) { delete (Thread*)thread; });
  pthread_atfork(nullptr, nullptr, forked);
  dbgext_on_exit = exiting;
  open_channel(socket);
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
