// Reports writes to a tensor that no operator and no launch of a kernel was seen to make, as by ctypes, NumPy or an
// extension. Each is an operator of its own, so that the next one to read the tensor is not blamed.
#pragma once

#include "report.h"

namespace dbgext {
namespace {

Schema schema_declared(const std::string& declaration) {
  Description quoted;
  quoted.string(declaration);
  return {quoted.text, std::hash<std::string>()(declaration)};
}

const Schema& write_schema() {
  // The numbers are the sites at which the memory was last seen as it had been, and at which it was next read.
  static auto* schema = new Schema(schema_declared(
      "kernel::write(Tensor[] read, Tensor[] freed, Tensor(a!)[] written, int after, int before) -> ()"));
  return *schema;
}

void describe_list(Description& description, const std::vector<Seen>& tensors, bool are_written,
                   bool are_gone = false) {
  description.list(tensors, [&](Seen seen) {
    seen.may_be_written = are_written;
    seen.is_out_of_reach = are_gone;
    description.tensor(seen);
  });
}

void report_exit_of_kernel(Thread& thread, Frame& frame, const std::vector<Seen>& written) {
  Report exit;
  Description& description = begin_exit(exit, thread, frame, false);
  description.text += "[],";
  describe_list(description, written, true);
  description.text += ']';
  report_exit(thread, frame, exit);
}

struct Write {
  std::vector<Seen> written, read = {}, freed = {};  // the last were read too
  Frame frame = {};
};

void report_write(Thread& thread, Write& write, uint64_t next_site, const torch::autograd::Node* node) {
  Allocation* allocation = state->allocations.of(write.written.front());
  Report entry;
  Description& description = begin_entry(entry, thread, write.frame, write_schema());
  description.text += '[';
  describe_list(description, write.read, false);
  description.text += ',';
  describe_list(description, write.freed, false, true);
  description.text += ',';
  describe_list(description, write.written, true, true);
  for (uint64_t site : {allocation ? allocation->latest_site : 0, next_site}) {
    description.text += ',';
    description.number(site);
  }
  description.text += ']';
  end_entry(entry, node);
  find_stream(thread, entry);
  report_entry(thread, write.frame, entry);
  report_exit_of_kernel(thread, write.frame, write.written);
}

// Reports what has been written in the CPU's tensors whose addresses the program has just taken, and takes those out
// of `known_as_written`. The ones that have not changed count as the inputs.
void report_exposed_writes(Thread& thread, const torch::autograd::Node* node, std::vector<Seen>& known_as_written) {
  Write write;
  for (const auto& [seen, site, treatment] : thread.exposed) {
    Allocation* allocation = state->allocations.at(seen.data);
    bool is_its_own = allocation && allocation->first.storage == seen.storage;
    if (seen.is_on_a_gpu() || !is_its_own || allocation->is_arriving || allocation->first.is_pinned) continue;
    auto is_a_part = [whole = seen](const Seen& each) { return whole.contains(each); };
    bool is_alive = state->allocations.of(seen);
    if (is_alive && (std::erase_if(known_as_written, is_a_part) ||
                     state->storages.has_changed(seen.data, seen.storage_bytes, seen.range()))) {
      write.written.push_back(seen);
      write.frame.site = site;
      write.frame.treatment = treatment;
    } else if (!allocation->is_untouched) {
      (is_alive ? write.read : write.freed).push_back(seen);
    }
  }
  if (write.written.empty()) return;
  report_write(thread, write, 0, node);
  thread.exposed.clear();
}

void report_exposed_writes(Thread& thread, const torch::autograd::Node* node) {
  std::vector<Seen> none;
  report_exposed_writes(thread, node, none);
}

// Checks the inputs of a call, and reports what has been written in them since they were last seen.
void report_writes_before(Thread& thread, const Report& reader, const torch::autograd::Node* node) {
  // What a step's first operator reads has come from outside the model.
  bool looks = !(reader.treatment & (TakesInData | BeganStep)) && !reader.depth;
  Write write{check_inputs(thread, reader, looks)};
  if (!write.written.empty()) report_exposed_writes(thread, node, write.written);
  if (write.written.empty()) return;
  // torch.tensor() fills what `empty` made, and then calls `to`.
  Allocation* allocation = state->allocations.of(write.written.front());
  if (reader.treatment & MayFinishALiteral && allocation->is_untouched) {
    allocation->is_untouched = false;
    return void(check_inputs(thread, reader));
  }
  locate(thread, write.frame, write_schema(), node, Caller::Write);
  report_write(thread, write, reader.site, node);
}

// The program has taken a tensor's address, and may hand it to a kernel.
void expose(Thread& thread, c10::TensorImpl* impl, const torch::autograd::Node* node) {
  Report reader;
  const Seen& seen = reader.description.tensors.emplace_back(look_at(impl));
  if (!seen.is_plain() || !seen.span || !seen.storage) return;
  Frame frame;
  if (!seen.is_on_a_gpu()) {
    report_exposed_writes(thread, node);
    locate(thread, frame, write_schema(), node, Caller::Write);
    if (frame.treatment & (Compiling | TakesInData) || state->settings().modes & Idle) return;
  }
  reader.site = frame.site;
  reader.treatment = ReadsNoValues | (frame.treatment & BeganStep);
  report_writes_before(thread, reader, node);
  if (Allocation* allocation = state->allocations.of(seen)) allocation->is_exposed = true;
  // A large storage's fingerprint takes only samples, which a small write would miss.
  if (!seen.is_on_a_gpu()) state->storages.guard(state->storages.at(seen.data), seen.range());
  thread.add_exposed({seen, frame.site, frame.treatment & ~uint64_t(BeganStep)});
}

}  // namespace
}  // namespace dbgext
