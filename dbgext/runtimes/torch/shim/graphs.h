// CUDA graphs. In a capture nothing runs, so its reports are kept, and their measurements become a part of the
// graph. Each replay sends the reports again, with that replay's measurements.
#pragma once

#include "send.h"

namespace dbgext {
namespace {

// Adds the measurements to the graph. The report must be kept afterwards, or they would come unclaimed.
void measure_in_the_graph(Report& report) {
  report.is_replayed = true;
  for (Seen& seen : report.description.tensors) {
    bool is_in_the_graph = seen.is_pinned || seen.device == report.stream.device;
    if (is_in_the_graph && seen.is_measured && !seen.is_measured_earlier && seen.span &&
        has_a_meter(seen, report.stream)) {
      seen.tag = state->gpus.measure(seen.strided(), report.stream);
    }
    seen.is_out_of_reach = seen.is_plain() ? seen.span : true;
  }
}

void keep_for_replays(const Report& report, const cuda::Stream& stream) {
  Capture& capture = state->captures[stream.graph];
  if (capture.id != stream.capture || !capture.reports) capture = {stream.capture, std::make_shared<Graph>()};
  capture.reports->push_back(report);
}

// Sends an event that is no operator's, or keeps it if its stream is being captured.
void send_or_keep(Thread& thread, Report& report) {
  if (!report.stream.is_captured()) return send_other(thread, report);
  measure_in_the_graph(report);
  keep_for_replays(report, report.stream);
}

void instantiated(void* instance, void* graph) {
  auto found = state->captures.find(graph);
  state->instances.erase(instance);
  if (found != state->captures.end()) state->instances[instance] = found->second.reports;
}

size_t measurements_in(const Graph& graph) {
  size_t count = 0;
  for (const Report& report : graph) {
    for (const Seen& seen : report.description.tensors) count += bool(seen.tag);
  }
  return count;
}

// Measurements that nothing waits for would be taken for those of a later replay.
void check_for_unseen_replays() {
  state->outbox.flush();
  if (state->outbox.is_empty() && state->gpus.drop_unclaimed()) {
    state->tell(Missed, "a CUDA graph was replayed in a way that cannot be seen");
  }
}

// After the graph has been launched on `stream`. Only what the graph does not write can still be copied.
void send_replay(Thread& thread, const Graph& graph, const cuda::Stream& stream) {
  std::unordered_set<const char*> written;
  for (size_t n = 1; n < graph.size(); n++) {
    if (graph[n].event != Leave) continue;
    const auto& inputs = graph[n - 1].description.tensors;
    for (const Seen& seen : graph[n].description.tensors) {
      bool is_given =
          std::any_of(inputs.begin(), inputs.end(), [&](const Seen& each) { return each.data == seen.data; });
      if (seen.may_be_written || !is_given) written.insert(seen.data);
    }
  }
  for (const char* data : written) {
    if (Allocation* allocation = state->allocations.at(data)) {
      allocation->is_of_a_graph = true;
      allocation->measurement = nullptr;
    }
  }
  Call call;
  for (const Report& kept : graph) {
    Report& report = thread.report = kept;
    if (state->settings().modes & Idle) {  // its measurements must still be claimed
      report.event = Wait;
      report.treatment = 0;
    }
    for (Seen& seen : report.description.tensors) {
      Allocation* allocation = seen.device == stream.device ? state->allocations.holding(seen.data) : nullptr;
      if (allocation && !written.contains(seen.data) && report.event != Leave) seen.is_out_of_reach = false;
    }
    report.stream = stream;
    if (report.event == Enter) {
      send_entry(thread, report, call = {});
    } else if (report.event == Leave) {
      send_exit(thread, report, call);
    } else {
      send_other(thread, report);
    }
  }
}

}  // namespace
}  // namespace dbgext
