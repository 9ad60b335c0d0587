// Brings what the shim knows of an event's tensors up to date: their stream, whether their memory still holds what
// an operator wrote, and whether a collective's result has now arrived in it.
#pragma once

#include "graphs.h"

namespace dbgext {
namespace {

// The current stream of the GPU that the thread used last, if any has been used.
cuda::Stream usual_stream(Thread& thread) {
  if (thread.device < 0) thread.device = state->device;
  return thread.device < 0 ? cuda::Stream{} : stream_on(thread.device);
}

// An event with no tensor on a GPU has no stream, unless it may belong to a capture.
void find_stream(Thread& thread, Report& report) {
  auto& tensors = report.description.tensors;
  auto first = std::find_if(tensors.begin(), tensors.end(), std::mem_fn(&Seen::is_on_a_gpu));
  if (first != tensors.end()) state->device = thread.device = first->device;
  report.stream = usual_stream(thread);
  if (first == tensors.end() && !report.stream.is_captured()) report.stream = {};
}

// A graph may be replayed in a step that is recorded, whenever it was captured.
bool is_idle(const cuda::Stream& stream) { return state->settings().modes & Idle && !stream.is_captured(); }

// Returns whether a storage's contents cannot tell when it has changed.
bool is_unchecked(const char* data) {
  if (!state->gpus.are_in_use()) return false;
  Allocation* allocation = state->allocations.at(data);
  return (allocation && allocation->first.is_pinned && allocation->is_alive()) || cuda::device_at(data) >= 0;
}

// Returns whether memory that an operator is about to read was written where no operator was seen.
bool check_input(Thread& thread, const Seen& seen, bool reads_values, bool looks_for_writes) {
  Allocation* known = state->allocations.of(seen);
  looks_for_writes &=
      known && !known->is_arriving && seen.is_plain() && seen.span && state->storages.at(seen.data).epoch;
  // Its contents need not show it: they may be on a GPU, or the same that lay there before.
  if (looks_for_writes && reads_values && known->is_exposed && known->is_untouched) return true;
  if (seen.is_on_a_gpu() || (known && known->first.is_pinned)) {
    if (known) return false;
    Allocation* before = state->allocations.at(seen.data);
    bool is_replayed = before && before->is_of_a_graph && before->first.storage_bytes == seen.storage_bytes;
    if (!is_replayed) state->storages.renewed(seen.data, seen.storage_bytes, 0);
  } else if (state->storages.has_changed(seen.data, seen.storage_bytes, seen.range())) {
    if (looks_for_writes) return true;
    state->storages.renewed(seen.data, seen.storage_bytes, fingerprint(seen.data, seen.storage_bytes));
  }
  if (!known && seen.storage) state->allocations.add(seen, thread.dropped);
  return false;
}

// Returns the tensors that were written past the dispatcher. The caller must report that, if it `looks_for_writes`.
std::vector<Seen> check_inputs(Thread& thread, const Report& report, bool looks_for_writes = false) {
  std::vector<Seen> written;
  for (const Seen& seen : report.description.tensors) {
    bool reads_values = !(report.treatment & ReadsNoValues) && !seen.may_be_written;
    bool is_listed =
        std::any_of(written.begin(), written.end(), [&](const Seen& each) { return each.handle == seen.handle; });
    if (is_followed(seen) && !is_listed && check_input(thread, seen, reads_values, looks_for_writes)) {
      written.push_back(seen.without_a_part());
    }
  }
  return written;
}

// A program may view a tensor before it has waited for the stream that writes it. What a measurement
// would find then is chance.
void doubt_if_unfinished(Seen& seen, const cuda::Stream& stream) {
  Allocation* allocation =
      seen.device == stream.device && !stream.is_captured() ? state->allocations.of(seen) : nullptr;
  if (!allocation || !allocation->written || allocation->written->stream == stream.handle) return;
  if (state->outbox.is_before(allocation->written->mark)) seen.is_in_doubt = seen.is_out_of_reach = true;
}

// Sends the results of the collectives that are `over`, as the current stream has them.
template <class IsOver>
void land_flights_if(Thread& thread, IsOver is_over) {
  for (size_t n = 0; n < state->flights.size();) {
    if (!is_over(state->flights[n])) {
      n++;
      continue;
    }
    Report arrived{Arrived, 0, state->flights[n].treatment};
    for (Seen& seen : state->flights[n].results) {
      seen.is_measured = true;
      if (state->allocations.of(seen)) arrived.description.tensors.push_back(seen);
    }
    state->flights.erase(state->flights.begin() + n);
    find_stream(thread, arrived);
    send_or_keep(thread, arrived);
  }
}

// A program may wait on a future instead of a Work, so a read of a collective's result ends it too.
void land_flights(Thread& thread, const Report& reader) {
  if (reader.treatment & ReadsNoValues) return;
  land_flights_if(thread, [&](const Flight& flight) {
    for (const Seen& result : flight.results) {
      for (const Seen& read : reader.description.tensors) {
        if (result.overlaps(read)) return true;
      }
    }
    return false;
  });
}

}  // namespace
}  // namespace dbgext
