// Questions for the writer about the program's present state. They go ahead of any events that are held back.
// Whatever the writer does about one, it does when the Due event that follows in order reaches it.
#pragma once

#include <torch/csrc/autograd/variable.h>
#if __has_include(<torch/csrc/autograd/node.h>)
#include <torch/csrc/autograd/node.h>  // far less to compile
#else
#include <torch/csrc/autograd/function.h>
#endif

#include "inputs.h"
#include "module_calls.h"

namespace dbgext {
namespace {

constexpr size_t most_sites = 1 << 16;
constexpr int due_at = 32;  // a reply has the number of what is due from this bit up

enum class Caller { Dispatcher, GeneratedCode, OpaqueKernel, Write, Replay };  // see codes.py

uint64_t epoch_of(const char* data, size_t length) {
  if (is_unchecked(data)) return storage_at(data, length).epoch;
  Storage& storage = state->storages.checked(data, length, {data, length});
  // The writer hashes a result that no record holds.
  if (state->hashes_inputs && storage.known_until < state->settings().step)
    state->storages.guard(storage, {data, length});
  return storage.epoch;
}

// Returns the mirror of a tensor, plus 1 if it holds no copy yet.
uint64_t mirror_of(c10::TensorImpl* impl) {
  if (!Mirrors::is_needed_by(impl)) return 0;
  this_thread().to_mirror.push_back(impl);
  return uint64_t(mirrors->made_for(impl).unsafeGetTensorImpl()) + !mirrors->of(impl);
}

// The writer's own questions. Without one of these codes in place of a length, it asks for a storage's epoch.
uint64_t answer(uint64_t address, uint64_t length) {
  enum : uint64_t { outermost_call = absent, mirror = absent - 1, show = absent - 2 };  // see codes.py
  try {
    if (length == outermost_call) return ModuleCalls::outermost_call();
    if (length == mirror) return mirror_of((c10::TensorImpl*)address);
    if (length != show) return epoch_of((char*)address, length);
    this_thread().to_show.push_back((c10::TensorImpl*)address);
  } catch (const std::exception&) {  // the writer takes 0 for a failure
  }
  return 0;
}

// It may take the GIL.
void fill_mirrors(Thread& thread) {
  for (c10::TensorImpl* impl : std::exchange(thread.to_mirror, {})) mirrors->refresh(impl);
}

// Sends the tensors that the writer has asked for, or has it read them: now, or else at the next operator.
void send_due(Thread& thread, uint64_t reply, bool is_read_now) {
  Report due{Due, reply >> due_at, state->settings().modes & KeepsValues ? uint64_t(Values) : 0};
  for (c10::TensorImpl* impl : std::exchange(thread.to_show, {})) {
    due.description.tensors.emplace_back(look_at(impl)).is_measured = true;
  }
  if (!due.site) return;
  find_stream(thread, due);
  if (is_idle(due.stream)) due.description.tensors.clear();
  check_inputs(thread, due);
  land_flights(thread, due);
  bool goes_along = state->gpus.are_in_use() && !needs_a_wait(due, due.treatment & Values);
  if (!goes_along && !due.stream.is_captured()) {
    due.description.tensors.clear();
    (is_read_now ? due.must_wait : thread.owes_a_wait) = true;
  }
  send_or_keep(thread, due);
}

// Laid out as AccumulateGrad is, whose header takes long to compile.
struct Accumulator : torch::autograd::Node {
  at::Tensor variable;
};

// Asks the writer about a site that is new, or that begins or ends a call of the outermost module.
// `detail` is a Triton kernel's file.
void locate(Thread& thread, Frame& frame, const Schema& schema, const torch::autograd::Node* node, Caller caller,
            std::string_view detail = "") {
  Channel& channel = state->channel;
  const PythonLayout& python = state->settings().python;
  Whereabouts where = whereabouts(python, module_call, ModuleCalls::outermost_call());
  frame.stepper = where.stepper;
  thread.place = where.place;
  std::vector<uint64_t> native;
  // A GPU's backward pass runs on a thread of PyTorch's own, whose stack is slow to unwind and says nothing.
  if (!where.is_python && !(node && python.frame)) native_stack(native);
  std::string_view applied = thread.nodes.empty() ? "" : std::string_view(thread.nodes.back());
  uint64_t nesting = 2 * thread.frames.size() + bool(node);
  frame.site = mix(where.place + schema.hash) + mix(std::hash<std::string_view>()(applied) + nesting);
  for (uint64_t address : native) frame.site = mix(frame.site + address);
  if (node && applied == "torch::autograd::AccumulateGrad") {  // a site for each parameter, which the writer names
    auto* parameter = static_cast<const Accumulator*>(node)->variable.unsafeGetTensorImpl();
    frame.site = mix(frame.site + uint64_t(parameter)) + mix(state->settings().names_version);
  }
  if (state->sites_version != state->settings().sites_version || state->sites.size() >= most_sites)
    state->sites.clear();
  state->sites_version = state->settings().sites_version;
  auto known = state->sites.find(frame.site);
  if (known != state->sites.end() && (where.root_call == thread.root_call || known->second & Compiling)) {
    frame.treatment = known->second;
    return;
  }

  bool is_captured = usual_stream(thread).is_captured();
  channel.make_room(1 << 20);
  for_each_frame(python, [&](const char* at, const char* code) {
    channel.emit_bytes(thread.id, at, python.frame_bytes);
    channel.emit_bytes(thread.id, code, python.code_bytes);
  });
  Description place{'[' + schema.text + ','};
  place.string(applied);
  place.text += ',';
  place.numbers(native);
  place.text += ',';
  place.string(detail);
  place.text += ']';
  char* roles = nullptr;
  if (caller == Caller::GeneratedCode) {  // the writer fills them in
    roles = state->kernel_roles[frame.site].assign(schema.is_written.size(), 0).data();
  }
  uint64_t head[] = {frame.site,  thread.id,       pthread_self(),           uint64_t(node),   uint64_t(caller),
                     is_captured, uint64_t(roles), schema.is_written.size(), place.text.size()};
  uint64_t reply = channel.emit(Locate | waits, {{(char*)head, sizeof head}, place.text});
  frame.treatment = uint32_t(reply);
  if (!(frame.treatment & AsksAgain)) state->sites[frame.site] = frame.treatment & ~BeganStep;
  if (!(frame.treatment & Compiling)) thread.root_call = where.root_call;
  thread.is_in_a_step |= frame.treatment & BeganStep && where.root_call;
  if (frame.treatment & BeganStep) state->update.step_began();
  send_due(thread, reply, false);
}

// Has the writer look for the start of an optimiser's update, if one may begin at this operator.
void look_for_an_update(Thread& thread, const Frame& frame, const Report& entry) {
  DueUpdate& update = state->update;
  bool may_begin = (frame.treatment & InOptimiser && update.may_begin_in_optimiser(frame.stepper)) ||
                   (frame.treatment & MayUpdateByHand && update.may_begin_by_hand());
  if (entry.node >= 0 && !(frame.treatment & InOptimiser)) update.backward_ran();
  if (!may_begin || entry.depth) return;
  begin_reported(thread, entry);
  add_bytes(thread, entry, update.backward_operators());
  uint64_t reply = state->channel.emit(Updating | waits, {thread.parcel.bytes});
  if (uint32_t(reply)) update.began(frame.stepper);
  send_due(thread, reply, false);
}

// Has the writer look for results in a Python object.
void show_object(Thread& thread, Event event, void* object) {
  uint64_t head[] = {thread.id, pthread_self(), uint64_t(object)};
  uint64_t reply = 0;
  thread.to_mirror.clear();
  guarded(thread, [&] { reply = state->channel.emit(event | waits, {{(char*)head, sizeof head}}); });
  fill_mirrors(thread);
  guarded(thread, [&] { send_due(thread, reply, true); });
}

}  // namespace
}  // namespace dbgext
