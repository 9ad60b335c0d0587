// Follows what is launched on a GPU outside any operator: a kernel of an extension, or a CUDA graph.
#pragma once

#include "launches.h"
#include "operators.h"

namespace dbgext {
namespace {

// All of a storage as one row, for a pointer into one that was first seen through a view.
Seen whole_of(Seen seen) {
  if (seen.is_whole()) return seen;
  size_t element_bytes = c10::elementSize(seen.type);
  seen.sizes = {int64_t(seen.storage_bytes / element_bytes)};
  seen.strides = {1};
  seen.offset = 0;
  seen.first = seen.data;
  seen.span = seen.bytes = seen.sizes[0] * element_bytes;
  seen.layout = mix(seen.span);
  return seen;
}

// The tensor whose address the program took is preferred, since it has the shape that was meant.
std::vector<Seen> tensors_given_to(Thread& thread, const cuda::Launched& launched) {
  std::vector<Seen> found;
  auto add = [&](const Seen& seen) {
    Allocation* allocation = state->allocations.of(seen);
    bool is_new =
        std::none_of(found.begin(), found.end(), [&](const Seen& each) { return each.handle == seen.handle; });
    bool is_in_flight = allocation && allocation->is_arriving && launched.name.starts_with("nccl");
    if (is_new && allocation && seen.is_on_a_gpu() && !is_in_flight) found.push_back(seen);
  };
  for (const char* address : launched.words) {
    Allocation* allocation = state->allocations.holding(address);
    if (!allocation || !allocation->first.is_on_a_gpu()) continue;
    auto is_meant = [&](const Exposed& each) { return each.seen.first == address; };
    auto exposed = std::find_if(thread.exposed.rbegin(), thread.exposed.rend(), is_meant);
    if (exposed != thread.exposed.rend()) {
      add(exposed->seen);
    } else if (allocation->first.is_plain()) {
      add(whole_of(allocation->first));
    } else {
      state->tell(Missed, launched.name + " was given a tensor of a type that cannot be measured");
    }
  }
  if (launched.has_all_words) return found;
  for (const Exposed& each : thread.exposed) add(each.seen);
  if (found.empty()) state->tell(Missed, "a kernel's arguments cannot be read with a driver older than CUDA 12.4");
  return found;
}

// Returns the kernel's tensors, any of which it may write.
std::vector<Seen> enter_kernel(Thread& thread, Frame& frame, const CudaCall& call, const uint64_t* given,
                               const Node* node) {
  if (call.kind == WritesMemory && !state->allocations.holding((const char*)given[0])) return {};
  cuda::Launched launched = cuda::launched_by(call, given);
  std::vector<Seen> tensors = tensors_given_to(thread, launched);
  if (tensors.empty()) return {};
  int device = -1;
  cuda::check(cuda::driver().cuCtxGetDevice(&device), "finding the current GPU");
  Schema schema = schema_declared("kernel::" + launched.name + "(Tensor(a!)[] arguments) -> ()");
  finish_exposed(thread, node);
  locate(thread, frame, schema, node, Caller::OpaqueKernel);
  Report entry;
  Description& description = begin_entry(entry, thread, frame, schema);
  description.text += '[';
  describe_list(description, tensors, true);
  description.text += ']';
  end_entry(entry, node);
  entry.stream = state->gpus.stream(device, cuda::stream_of(call, given));
  if (frame.treatment & Compiling || is_idle(entry.stream)) return {};
  check_inputs(thread, entry);
  report_entry(thread, frame, entry);
  return tensors;
}

int launch_kernel(Thread& thread, const CudaCall& call, const uint64_t* given) {
  auto node = torch::autograd::get_current_node();
  Frame frame;
  std::vector<Seen> tensors;
  guarded(thread, [&] { tensors = enter_kernel(thread, frame, call, given, node.get()); });
  thread.frames.push_back({});  // the driver may make further calls that are watched
  int status = forward_cuda_call(&call, given);
  thread.frames.pop_back();
  if (frame.is_reported)
    guarded(thread, [&] { report_exit_of_kernel(thread, frame, status ? std::vector<Seen>() : tensors); });
  return status;
}

// `launch` is called while no other event can come between it and its reports.
template <class Launch>
void replay(Thread& thread, void* instance, void* stream_handle, const Node* node, Launch launch) {
  auto found = state->instances.find(instance);
  if (found == state->instances.end())
    return state->tell(Missed, "a CUDA graph was replayed whose capture had not been seen");
  const Graph& graph = *found->second;
  cuda::Stream stream = state->gpus.stream(graph.front().stream.device, stream_handle);
  if (stream.is_captured()) {
    for (const Report& report : graph) keep_for_replays(report, stream);
    return;
  }
  static auto* schema = new Schema(schema_declared("kernel::replay() -> ()"));
  Frame frame;
  finish_exposed(thread, node);
  if (thread.frames.empty()) locate(thread, frame, *schema, node, Caller::Replay);
  check_for_unseen_replays();
  size_t count = measurements_in(graph);
  if (count >= cuda::Meter::ring_size) state->outbox.give_up("a CUDA graph has too many tensors to measure");
  state->outbox.expect(count);
  if (launch() == cuda::success) send_replay(thread, graph, stream);
}

int launch_graph(Thread& thread, const CudaCall& call, const uint64_t* given) {
  auto node = torch::autograd::get_current_node();
  std::optional<int> status;
  auto launch = [&] { return status ? *status : status.emplace(forward_cuda_call(&call, given)); };
  guarded(thread, [&] { replay(thread, (void*)given[0], cuda::stream_of(call, given), node.get(), launch); });
  return launch();
}

int around_cuda_call(const CudaCall* call, const uint64_t* given) {
  Thread& thread = this_thread();
  bool launches =
      call->kind == LaunchesAKernel || call->kind == LaunchesAConfiguredKernel || call->kind == WritesMemory;
  bool is_in_an_operator = !thread.frames.empty() || thread.is_waiting;
  if (thread.is_in_the_shim || state->device < 0 || (launches && is_in_an_operator))
    return forward_cuda_call(call, given);
  if (launches) return launch_kernel(thread, *call, given);
  if (call->kind == LaunchesAGraph) return launch_graph(thread, *call, given);
  // A handle is forgotten before it is freed, since another thread may then get the same one.
  if (call->kind == DestroysAGraph) guarded(thread, [&] { state->captures.erase((void*)given[0]); });
  if (call->kind == DestroysAnInstance) guarded(thread, [&] { state->instances.erase((void*)given[0]); });
  int status = forward_cuda_call(call, given);
  if (call->kind == InstantiatesAGraph && status == cuda::success) {
    guarded(thread, [&] { instantiated(*(void**)given[0], (void*)given[1]); });
  }
  return status;
}

}  // namespace
}  // namespace dbgext
