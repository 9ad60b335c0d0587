// Reports a call that is under way: it chooses what to measure, and sends the entry and the exit, or keeps them for
// the replays of a CUDA graph.
#pragma once

#include "precision.h"
#include "questions.h"

namespace dbgext {
namespace {

// Begins the description of an entry, up to its list of arguments.
Description& begin_entry(Report& entry, const Thread& thread, const Frame& frame, const Schema& schema) {
  Description description = std::move(entry.description);
  entry = {Enter, frame.site, frame.treatment};
  entry.depth = thread.frames.size();
  description.text.assign("[").append(schema.text).append(",");
  description.tensors.clear();
  return entry.description = std::move(description);
}

void end_entry(Report& entry, const torch::autograd::Node* node) {
  entry.node = node ? node->sequence_nr() : -1;
  entry.description.text += ',';
  entry.description.string(node ? typeid(*node).name() : "");
  entry.description.text += ']';
}

// Begins the description of an exit, up to its lists of results and of written arguments.
Description& begin_exit(Report& exit, const Thread& thread, const Frame& frame, bool threw) {
  Description description = std::move(exit.description);
  exit = {Leave, frame.site, frame.treatment};
  exit.depth = thread.frames.size();
  exit.threw = threw;
  description.text = "[";
  description.tensors.clear();
  return exit.description = std::move(description);
}

// Its inputs must have been checked, and its stream found.
void report_entry(Thread& thread, Frame& frame, Report& entry) {
  uint64_t modes = state->settings().modes;
  // Where events are held back, the NaN scan cannot read the inputs once it has met a NaN.
  bool measures = frame.treatment & Recorded && (modes & Inputs || (modes & Hunts && state->gpus.are_in_use()));
  for (Seen& seen : entry.description.tensors) {
    seen.is_measured = !seen.is_unread && !seen.is_out_of_reach && (measures || frame.treatment & Opaque);
    Allocation* allocation = state->allocations.of(seen);
    if (!allocation) continue;
    allocation->latest_site = frame.site;
    if (frame.treatment & ReadsNoValues) {
      doubt_if_unfinished(seen, entry.stream);
    } else if (allocation->written) {  // the program has seen to it that this stream may read
      allocation->written->stream = entry.stream.handle;
    }
  }
  land_flights(thread, entry);
  look_for_an_update(thread, frame, entry);
  entry.must_wait = std::exchange(thread.owes_a_wait, false);
  frame.stream = entry.stream;
  if (entry.stream.is_captured()) {
    measure_in_the_graph(entry);
    frame.captured_entry = std::make_unique<Report>(entry);
  } else {
    send_entry(thread, entry, frame.call);
  }
  frame.is_reported = true;
}

// Returns whether the operator scatters into memory that may hold anything, which the writer must follow.
bool note_outputs(Thread& thread, Report& exit) {
  bool fills_in_parts = false;
  c10::SmallVector<const char*, 4> written;
  for (Seen& seen : exit.description.tensors) {
    if (!seen.data || !seen.storage) continue;
    Allocation* allocation = state->allocations.of(seen);
    if (!allocation || seen.may_be_written) written.push_back(seen.data);
    if (!allocation) {
      allocation = &state->allocations.add(seen, thread.dropped);
      allocation->is_untouched = exit.treatment & Allocates;
      allocation->is_unwritten = allocation->is_untouched || (seen.may_be_written && !(exit.treatment & Generated));
      // An extension makes its results between taking its arguments and launching its kernel.
      allocation->is_exposed = thread.is_in_an_extension() && seen.is_plain() && seen.span;
      if (allocation->is_exposed)
        thread.add_exposed({seen.without_a_part(), thread.exposed.back().site, thread.exposed.back().treatment});
    } else if (seen.may_be_written && !(exit.treatment & ReadsNoValues)) {
      fills_in_parts |= allocation->is_unwritten && exit.treatment & Scatters;
      allocation->is_unwritten &= !seen.is_whole() || exit.treatment & (Scatters | Opaque);
      allocation->is_untouched = allocation->is_arriving = false;
    }
    allocation->is_arriving |= bool(exit.treatment & Collective);
    allocation->first.is_pinned |= seen.is_pinned;
    allocation->latest_site = exit.site;
    if (std::find(written.begin(), written.end(), seen.data) == written.end()) {
      doubt_if_unfinished(seen, exit.stream);
    } else if (seen.is_on_a_gpu()) {
      allocation->measurement = nullptr;
      allocation->written = {exit.stream.handle, state->outbox.next_mark()};
      if (seen.device != exit.stream.device || exit.stream.is_captured()) allocation->written.reset();
    }
  }
  return fills_in_parts;
}

// Half of a model's operators only reshape a tensor, and need no launch of the meter.
void share_measurement(Seen& seen, const Report& exit) {
  bool can_share =
      seen.is_measured && seen.is_contiguous && seen.span && seen.device == exit.stream.device && seen.is_on_a_gpu();
  Allocation* allocation = can_share && has_a_meter(seen, exit.stream) ? state->allocations.of(seen) : nullptr;
  if (!allocation || allocation->is_arriving || allocation->is_exposed) return;
  Allocation::Measured now{seen.first, seen.bytes, seen.element, exit.stream.is_captured() ? exit.stream.capture : 0};
  seen.is_measured_earlier = allocation->measurement && allocation->measured == now;
  if (!seen.is_measured_earlier) allocation->measurement = std::make_shared<Measurement>(cuda::not_measured);
  allocation->measured = now;
  seen.shared = allocation->measurement;
}

// A collective's results on the CPU are read when the writer hears that the program has waited for it.
void start_collective(Thread& thread, const Frame& frame, Report& exit) {
  // In a group of calls, NCCL starts to receive only when the group ends, and gives no Work until then.
  bool is_under_way = !frame.works.empty() || !strncmp(frame.function->name(), "c10d::recv", 10);
  if (exit.stream.device < 0) {
    for (void* work : frame.works) {
      uint64_t head[] = {thread.id, uint64_t(work)};
      state->channel.emit(Started, {{(char*)head, sizeof head}});
    }
  } else if (is_under_way && !exit.description.tensors.empty()) {
    state->flights.push_back({frame.works, exit.description.tensors, exit.treatment});
  } else {
    return;
  }
  exit.treatment &= ~uint64_t(Measured);
}

void report_exit(Thread& thread, Frame& frame, Report& exit) {
  auto& tensors = exit.description.tensors;
  auto has_gpu_tensors = [](const Report& report) {
    return std::any_of(report.description.tensors.begin(), report.description.tensors.end(),
                       std::mem_fn(&Seen::is_on_a_gpu));
  };
  Report* entry = frame.captured_entry.get();
  bool had_gpu_inputs = entry ? has_gpu_tensors(*entry) : frame.stream.device >= 0;
  if (had_gpu_inputs) {
    exit.stream = frame.stream;
    // A copy into pinned memory may not have happened yet.
    for (Seen& seen : tensors) seen.is_pinned = !seen.is_on_a_gpu() && seen.span && cuda::is_pinned(seen.first);
  } else if (has_gpu_tensors(exit)) {
    find_stream(thread, exit);
  }
  if (exit.stream.device >= 0) exit.precision = precision_settings() | thread.kernel_bits;
  if (exit.treatment & Collective) start_collective(thread, frame, exit);
  exit.must_wait = note_outputs(thread, exit);
  for (Seen& seen : tensors) {
    seen.is_measured = exit.treatment & Measured && !seen.is_in_doubt;
    share_measurement(seen, exit);
  }
  if (entry && exit.stream.is_captured()) {
    measure_in_the_graph(exit);
    keep_for_replays(*entry, exit.stream);
    return keep_for_replays(exit, exit.stream);
  }
  if (exit.stream.is_captured()) throw std::runtime_error("it ran on a GPU whose capture had not been noticed");
  if (entry) {  // it ran on the CPU, and is no part of the graph
    entry->stream = {};
    send_entry(thread, *entry, frame.call);
  }
  send_exit(thread, exit, frame.call);
}

}  // namespace
}  // namespace dbgext
