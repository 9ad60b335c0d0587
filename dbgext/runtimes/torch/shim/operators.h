// Follows a call whose arguments are IValues: an operator of the dispatcher, or a kernel that Python launches.
#pragma once

#include "writes.h"

namespace dbgext {
namespace {

using Node = torch::autograd::Node;

const Schema& schema_of(const at::RecordFunction& function, const c10::OperatorName& name) {
  std::string key = name.name + '.' + name.overload_name + char(function.num_inputs());
  auto [found, is_new] = state->schemas.try_emplace(key);
  Schema& schema = found->second;
  if (!is_new) return schema;
  c10::FunctionSchema declared = *function.operator_schema();
  schema = schema_declared(c10::toString(declared));
  for (const auto& each : declared.arguments()) {
    const std::string& called = each.name();
    // The schemas of torch.distributed do not say what is written. See written_parameters in operators.py.
    bool is_received = called.starts_with("output") || (called.starts_with("tensors") && name.name != "c10d::send");
    if (called == "training" || called == "use_input_stats") schema.updates_if = schema.is_written.size();
    schema.is_written.push_back(name.name.starts_with("c10d::") ? is_received
                                                                : each.alias_info() && each.alias_info()->isWrite());
    schema.is_unread.push_back(called == "out");
    schema.is_statistic.push_back(called.starts_with("running_"));
  }
  return schema;
}

// Call it ahead of `locate`, which may begin a step.
void finish_exposed(Thread& thread, const Node* node) {
  thread.to_mirror.clear();
  if (!thread.frames.empty()) return;
  thread.kernel_bits = 0;
  if (!thread.exposed.empty()) report_exposed_writes(thread, node);
}

void enter(Thread& thread, Frame& frame, const Schema& schema, c10::ArrayRef<c10::IValue> inputs, const Node* node) {
  auto is_set = [](const std::vector<bool>& flags, size_t at) { return at < flags.size() && flags[at]; };
  bool updates = size_t(schema.updates_if) < inputs.size() && inputs[schema.updates_if].isBool() &&
                 inputs[schema.updates_if].toBool();
  Report& entry = thread.report;
  Description& description = begin_entry(entry, thread, frame, schema);
  size_t argument = 0, done = 0;
  description.list(inputs, [&](const c10::IValue& given) {
    description.value(given);
    for (; done < description.tensors.size(); done++) {
      Seen& seen = description.tensors[done];
      seen.may_be_written = is_set(schema.is_written, argument) || (updates && is_set(schema.is_statistic, argument));
      seen.is_unread = frame.treatment & Generated && is_set(schema.is_unread, argument);
      if (seen.may_be_written) frame.written.push_back(WeakTensor::reclaim_copy(seen.handle));
    }
    argument++;
  });
  end_entry(entry, node);
  find_stream(thread, entry);
  if (is_idle(entry.stream)) {
    state->channel.shared->calls++;
    return state->allocations.forget_all(thread.dropped);
  }
  report_writes_before(thread, entry, node);
  report_entry(thread, frame, entry);
  if (!(frame.treatment & ReadsNoValues) && !thread.is_in_an_extension()) thread.exposed.clear();
}

void leave(Thread& thread, Frame& frame, c10::ArrayRef<c10::IValue> outputs, bool threw) {
  Report& exit = thread.report;
  Description& description = begin_exit(exit, thread, frame, threw);
  auto& tensors = description.tensors;
  description.list(outputs, [&](const c10::IValue& result) { description.value(result); });
  description.text += ',';
  size_t results = tensors.size();
  std::unordered_set<c10::TensorImpl*> listed;
  description.list(frame.written, [&](const WeakTensor& each) {
    c10::TensorImpl* impl = each._unsafe_get_target();
    bool is_returned = false;
    for (size_t n = 0; n < results; n++) {
      if (tensors[n].handle == impl) is_returned = tensors[n].may_be_written = true;
    }
    if (each.expired() || is_returned || !listed.insert(impl).second) return void(description.text += "null");
    description.tensor(look_at(impl));
    tensors.back().may_be_written = true;
  });
  description.text += ']';
  for (const Seen& seen : tensors) {
    auto* meta = (torch::autograd::AutogradMeta*)seen.handle->autograd_meta();
    if (meta && meta->grad_fn_) exit.node = std::max<int64_t>(exit.node, meta->grad_fn_->sequence_nr());
  }
  report_exit(thread, frame, exit);
}

}  // namespace
}  // namespace dbgext
