// Tells the writer where an operator is, and what it was given and returned.
#pragma once

#include <torch/csrc/autograd/variable.h>
#if __has_include(<torch/csrc/autograd/node.h>)
#include <torch/csrc/autograd/node.h>  // far less to compile
#else
#include <torch/csrc/autograd/function.h>
#endif

#include "kernels.h"
#include "module_calls.h"
#include "state.h"

namespace dbgext {
namespace {

const Schema& schema_of(const at::RecordFunction& function, const c10::OperatorName& name) {
  std::string key = name.name + '.' + name.overload_name + char(function.num_inputs());
  auto [found, is_new] = state->schemas.try_emplace(key);
  if (is_new) {
    c10::FunctionSchema declared = *function.operator_schema();
    Description quoted;
    quoted.string(c10::toString(declared));
    found->second = {quoted.text, std::hash<std::string>()(key)};
    Schema& schema = found->second;
    for (const auto& each : declared.arguments()) {
      if (each.name() == "training" || each.name() == "use_input_stats") schema.updates_if = schema.is_written.size();
      schema.is_written.push_back(each.alias_info() && each.alias_info()->isWrite());
      schema.is_unread.push_back(each.name() == "out");
      schema.is_statistic.push_back(each.name().rfind("running_", 0) == 0);
    }
  }
  return found->second;
}

// Laid out as AccumulateGrad is, whose header takes long to compile.
struct Accumulator : torch::autograd::Node {
  at::Tensor variable;
};

// Asks the writer about a site that is new, or that begins or ends a call of the outermost module.
void locate(Thread& thread, Frame& frame, const Schema& schema, const torch::autograd::Node* node, const Kernels::Arguments* kernel_arguments = nullptr) {
  Channel& channel = state->channel;
  const PythonLayout& python = state->settings().python;
  Whereabouts where = whereabouts(python, module_call, ModuleCalls::outermost_call());
  frame.stepper = where.stepper;
  if (node) state->update.backward_ran();
  thread.native.clear();
  if (!where.is_python) native_stack(thread.native);
  std::string_view applied = thread.nodes.empty() ? "" : std::string_view(thread.nodes.back());
  frame.site = mix(where.place + schema.hash) + mix(std::hash<std::string_view>()(applied) + 2 * thread.frames.size() + bool(node));
  for (uint64_t address : thread.native) frame.site = mix(frame.site + address);
  if (node && applied == "torch::autograd::AccumulateGrad") {  // a site for each parameter, which the writer names
    auto* parameter = static_cast<const Accumulator*>(node)->variable.unsafeGetTensorImpl();
    frame.site = mix(frame.site + uint64_t(parameter)) + mix(state->settings().names_version);
  }
  auto known = state->sites.find(frame.site);
  if (known != state->sites.end() && (where.root_call == thread.root_call || known->second & Compiling))
    return void(frame.treatment = known->second);

  channel.make_room(1 << 20);
  for_each_frame(python, [&](const char* at, const char* code) {
    channel.emit_bytes(thread.id, at, python.frame_bytes), channel.emit_bytes(thread.id, code, python.code_bytes);
  });
  Description place;
  place.text = '[' + schema.text + ',', place.string(applied), place.text += ',';
  place.list(thread.native, [&](uint64_t address) { place.number(address); });
  if (kernel_arguments) {  // the writer fills in their roles
    std::string& roles = state->kernel_roles[frame.site];
    roles.resize(kernel_arguments->size());
    place.text += ',';
    place.list(*kernel_arguments, [&](void* object) { place.number(uint64_t(object)); });
    place.text += ',';
    place.number(uint64_t(roles.data()));
  }
  place.text += ']';
  uint64_t head[] = {frame.site, thread.id, pthread_self(), thread.frames.size(), uint64_t(node), place.text.size()};
  frame.treatment = channel.emit(Locate | waits, {{(char*)head, sizeof head}, place.text});
  if (state->sites_version != state->settings().sites_version || state->sites.size() >= most_sites) state->sites.clear();
  state->sites_version = state->settings().sites_version;
  if (!(frame.treatment & AsksAgain)) state->sites[frame.site] = frame.treatment & ~BeganStep;
  if (!(frame.treatment & Compiling)) thread.root_call = where.root_call;
  thread.is_in_a_step |= bool(frame.treatment & BeganStep);
  if (frame.treatment & BeganStep) state->update.step_began();
}

// Sends the thread's description with what `reported` says of its tensors. Returns the writer's reply, if it waits.
uint64_t report(Thread& thread, const Frame& frame, Event event, uint32_t depth, int64_t node, bool threw, bool with_values, bool must_wait) {
  Channel& channel = state->channel;
  auto& [text, tensors, has_mirrors] = thread.description;
  if (has_mirrors && !std::exchange(state->has_copied, true)) channel.emit(Copied, {});
  text.append(-text.size() & 7, ' ');
  size_t room = text.size() + 64 + tensors.size() * sizeof(Reported);
  must_wait |= bool(state->settings().modes & AlwaysWaits);
  for (const Seen& each : tensors) {
    must_wait |= !each.is_plain() || (with_values && each.span > 4 * each.bytes() + (64 << 10));
    room += with_values ? each.span + 40 : 0;
  }
  if (with_values && !must_wait && !(must_wait = !channel.make_room(room)))
    for (const Seen& each : tensors) channel.emit_bytes(thread.id, each.first, each.span);
  // Whatever input the writer can read, it may hash.
  if (event == Enter && (with_values || must_wait) && frame.treatment & Recorded && !(frame.treatment & HidesInputs)) {
    state->hashes_inputs = true;
    for (size_t n = 0; n < tensors.size(); n++)
      if (thread.reported[n].epoch) state->storages.guard(state->storages.at(tensors[n].data), tensors[n].range());
  }
  struct { uint64_t number; int64_t node; uint32_t count, threw; } head{frame.number, node, uint32_t(tensors.size()), threw};
  struct { uint64_t site; uint32_t thread, depth; } place{frame.site, thread.id, depth};
  return channel.emit(event | (must_wait ? waits : 0), {{(char*)&head, sizeof head}, bytes_of(thread.reported), {(char*)&place, sizeof place}, text});
}

Reported& add_reported(Thread& thread, const Seen& seen, bool measures) {
  Reported& added = thread.reported.emplace_back(Reported{uint64_t(seen.data), uint64_t(seen.original)});
  if (measures && seen.is_plain()) added.measurement = measure(seen.strided());
  else added.measurement.nan = -1;
  return added;
}

void report_entry(Thread& thread, Frame& frame, const Schema& schema, c10::ArrayRef<c10::IValue> inputs, const torch::autograd::Node* node) {
  const Settings& settings = state->settings();
  auto& [text, tensors, has_mirrors] = thread.description;
  bool is_recorded = frame.treatment & Recorded, hunts = is_recorded && settings.modes & Hunts;
  bool records_inputs = is_recorded && settings.modes & Inputs, must_wait = frame.treatment & (WaitsAtStart | BeganStep);
  bool shows = frame.treatment & ShowsInputs;
  if (frame.treatment & InOptimiser) must_wait |= state->update.may_begin_in_optimiser(frame.stepper);
  if (frame.treatment & MayUpdateByHand) must_wait |= state->update.may_begin_by_hand();
  size_t argument = 0, copied = 0, total = 0;
  bool updates = size_t(schema.updates_if) < inputs.size() && inputs[schema.updates_if].isBool() && inputs[schema.updates_if].toBool();
  text = '[' + schema.text + ',', tensors.clear(), thread.reported.clear();
  thread.description.list(inputs, [&](const c10::IValue& given) {
    thread.description.value(given);
    bool may_write = argument < schema.is_written.size() && (schema.is_written[argument] || (updates && schema.is_statistic[argument]));
    bool is_unread = frame.treatment & Generated && argument < schema.is_unread.size() && schema.is_unread[argument];
    for (argument++; thread.reported.size() < tensors.size();) {
      const Seen& seen = tensors[thread.reported.size()];
      bool is_copied = hunts && may_write && copied + seen.span <= most_copied;
      Reported& reported = add_reported(thread, seen, !is_unread && (records_inputs || (hunts && may_write && !is_copied)));
      total += seen.span;
      if (may_write) frame.written.push_back(decltype(frame.written)::value_type::reclaim_copy(seen.original));
      if (!seen.data || seen.impl->is_wrapped_number() || (is_unread && seen.is_plain() && seen.bytes() == seen.storage_bytes)) continue;
      frame.storages.push_back(seen.data);
      Storage& storage = state->storages.checked(seen.data, seen.storage_bytes, seen.range());
      reported.epoch = storage.epoch;
      if (storage.shown.size() >= most_shown) storage.shown.clear();
      // The writer describes what an earlier step wrote, if that step may be dropped, so it is shown once more.
      bool is_recent = settings.modes & DropsSteps && storage.written_in == settings.step;
      if (is_recorded && seen.span && storage.known_until < settings.step && !(frame.treatment & (WaitsAtStart | HidesInputs)))
        shows |= storage.shown.insert(mix(seen.layout + settings.sites_version) + mix(settings.names_version) + is_recent).second;
      if (!is_copied) continue;
      if (!frame.copies) frame.copies.reset(thread.spare_copies ? thread.spare_copies.release() : new char[most_copied]);
      reported.copy = uint64_t(std::memcpy(&frame.copies[copied], seen.first, seen.span)), copied += seen.span;
    }
  });
  text += ',', thread.description.string(node ? typeid(*node).name() : ""), text += ']';
  frame.is_reported = true;
  bool is_updating = report(thread, frame, Enter, thread.frames.size(), node ? node->sequence_nr() : -1, false, shows || (records_inputs && frame.treatment & Values), must_wait || (shows && total > most_sent));
  if (is_updating) state->update.began(frame.stepper);
}

void report_exit(Thread& thread, Frame& frame, c10::ArrayRef<c10::IValue> outputs, bool threw) {
  const Settings& settings = state->settings();
  auto& [text, tensors, has_mirrors] = thread.description;
  bool must_wait = frame.treatment & WaitsAtEnd;
  text = "[", tensors.clear(), thread.reported.clear();
  thread.description.list(outputs, [&](const c10::IValue& result) { thread.description.value(result); });
  auto is_among = [](const auto& items, auto matches) { return std::any_of(items.begin(), items.end(), matches); };
  text += ',';
  thread.description.list(frame.written, [&](const auto& each) {
    auto* impl = each._unsafe_get_target();
    if (each.expired() || is_among(tensors, [&](const Seen& seen) { return seen.original == impl; })) text += "null";
    else thread.description.tensor(impl);
  });
  text += ']';
  int64_t node = -1;
  for (const Seen& seen : tensors) {
    Reported& reported = add_reported(thread, seen, frame.treatment & Measured);
    const Measurement& measured = reported.measurement;
    must_wait |= settings.modes & Hunts && (measured.nan > 0 || measured.inf);
    if (auto* meta = (torch::autograd::AutogradMeta*)seen.original->autograd_meta(); meta && meta->grad_fn_)
      node = std::max<int64_t>(node, meta->grad_fn_->sequence_nr());
    if (!seen.data) continue;
    bool is_given = is_among(frame.storages, [&](const char* data) { return data == seen.data; });
    bool is_written = is_among(frame.written, [&](const auto& each) { return each._unsafe_get_target() == seen.original; });
    bool is_repeated = std::any_of(thread.reported.data(), &reported, [&](const Reported& each) { return each.address == reported.address; });
    bool is_new = !is_given && !is_repeated;
    Storage* storage = &state->storages.at(seen.data);
    if (is_new || is_written) {
      bool is_checksummed = measured.nan >= 0 && seen.element != Element::BF16 && seen.storage_bytes == seen.bytes() &&
                            seen.storage_bytes <= checked_whole_up_to && seen.impl->is_contiguous();
      uint64_t contents = is_checksummed ? measured.checksum : fingerprint(seen.data, seen.storage_bytes);
      if (is_new) storage = &state->storages.renewed(seen.data, seen.storage_bytes, contents);
      if (storage->length != seen.storage_bytes) storage->guards.clear();
      storage->length = seen.storage_bytes, storage->fingerprint = contents, storage->shown.clear();
      storage->written_in = settings.step;
      state->storages.written(*storage, seen.range());
      int64_t until = frame.treatment & KnownForGood ? INT64_MAX : frame.treatment & Known ? settings.step : -1;
      storage->known_until = is_new ? until : std::min(until, storage->known_until);
    }
    reported.epoch = storage->epoch;
  }
  report(thread, frame, Leave, thread.frames.size(), node, threw, frame.treatment & Measured && frame.treatment & Values, must_wait);
  if (frame.copies) thread.spare_copies = std::move(frame.copies);
}

}  // namespace
}  // namespace dbgext
