// What the shim keeps for the process, for each thread and for each operator under way.
#pragma once

#include <ATen/record_function.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unwind.h>

#include <mutex>

#include "allocations.h"
#include "channel.h"
#include "describe.h"
#include "due_update.h"
#include "outbox.h"
#include "python_stack.h"
#include "storages.h"
#include "works.h"

#pragma GCC visibility push(default)
extern const char gloo_loop[] asm("_ZN4c10d16ProcessGroupGloo7runLoopEi") __attribute__((weak));
#pragma GCC visibility pop

namespace dbgext {
namespace {

struct Settings {  // see feed.py
  int64_t step;
  uint64_t max_depth, modes, sites_version, names_version;
  PythonLayout python;
};
enum Mode : uint64_t { Idle = 1, Inputs = 2, Hunts = 4, AlwaysWaits = 8, DropsSteps = 16, KeepsValues = 32 };

// The writer's answer for a site, which is one operator under one stack. See codes.py.
enum Treatment : uint64_t {
  Transparent = 1 << 0,
  Recorded = 1 << 1,
  Measured = 1 << 2,
  Values = 1 << 3,
  Known = 1 << 4,
  KnownForGood = 1 << 5,
  WaitsAtStart = 1 << 6,
  WaitsAtEnd = 1 << 7,
  BeganStep = 1 << 8,
  ShowsInputs = 1 << 9,
  Compiling = 1 << 10,
  Generated = 1 << 11,
  AsksAgain = 1 << 12,
  InOptimiser = 1 << 13,
  MayUpdateByHand = 1 << 14,
  HidesInputs = 1 << 15,
  Collective = 1 << 16,
  Scatters = 1 << 17,
  WritesAPart = 1 << 18,
  ReadsNoValues = 1 << 19,
  Allocates = 1 << 20,
  TakesInData = 1 << 21,
  Opaque = 1 << 22,
  MayFinishALiteral = 1 << 23,
};

struct Schema {
  std::string text;
  uint64_t hash;
  std::vector<bool> is_written = {};
  std::vector<bool> is_unread = {};     // in generated code, which hands over memory that holds anything
  std::vector<bool> is_statistic = {};  // no schema says that a norm updates its running statistics
  int updates_if = -1;                  // the argument that says whether it does
};

// An event that the writer takes in order. In a capture it is kept, and sent at each replay.
struct Report {
  Event event = Enter;
  uint64_t site = 0;  // or a Work, or the number of what is due
  uint64_t treatment = 0;
  int64_t node = -1;
  uint32_t depth = 0;
  bool threw = false;
  bool must_wait = false;
  bool is_replayed = false;
  cuda::Stream stream = {};  // that of its first tensor on a GPU
  uint64_t precision = 0;
  Description description = {};
};

struct Call {  // what an operator's exit needs of its entry
  uint64_t number = 0;
  c10::SmallVector<const char*, 8> storages = {};  // of its inputs
  std::unique_ptr<char[]> copies = {};             // for the NaN scan, of the inputs that it may overwrite
};

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

struct Frame {  // an operator under way
  const at::RecordFunction* function = nullptr;
  int exceptions = 0;
  uint64_t site = 0;
  uint64_t treatment = Transparent;
  uint64_t stepper = 0;
  bool is_reported = false;
  cuda::Stream stream = {};
  Call call = {};
  std::unique_ptr<Report> captured_entry = {};
  c10::SmallVector<WeakTensor, 2> written = {};
  c10::SmallVector<void*, 1> works = {};  // of the collectives that it has started
  // For the NaN scan, which reads an operator's inputs only once an output turns out not to be finite.
  std::vector<c10::Storage> kept = {};
};

struct Exposed {  // a tensor whose address the program has taken
  Seen seen;
  uint64_t site, treatment;
};

struct Flight {  // a collective whose results may not have arrived on the GPU
  c10::SmallVector<void*, 1> works;
  std::vector<Seen> results;
  uint64_t treatment;
};

struct Reported {
  uint64_t address, handle, epoch = 0, copy = 0;
  Measurement measurement = {};
};

using Graph = std::vector<Report>;

struct Capture {
  uint64_t id = 0;
  std::shared_ptr<Graph> reports;
};

// By its stack, since not every release names these threads.
bool is_gloos_thread() {
  bool is_found = false;
  auto look = [](_Unwind_Context* frame, void* found) {
    *(bool*)found |= gloo_loop && _Unwind_GetRegionStart(frame) == uintptr_t(gloo_loop);
    return _URC_NO_REASON;
  };
  _Unwind_Backtrace(look, &is_found);
  return is_found;
}

struct Thread {
  uint32_t id = syscall(SYS_gettid);
  std::vector<Frame> frames;
  std::vector<std::string> nodes;  // those of the backward pass that are being applied
  uint64_t root_call = 0;
  uint64_t place = 0;                  // stands for the Python stack at its latest site
  uint64_t extensions_place = absent;  // and for the one that last called an extension
  uint64_t kernel_bits = 0;            // see precision.h
  int device = -1;                     // the GPU that it used last
  int scripted_calls = 0;
  bool is_in_a_step = false;
  bool is_waiting = false;  // for a collective
  bool is_in_the_shim = false;
  bool owes_a_wait = false;  // the writer has asked for tensors that it must read at the next operator
  bool is_gloos = is_gloos_thread();
  std::vector<c10::TensorImpl*> to_mirror, to_show;  // as the writer has asked
  std::vector<Exposed> exposed;                      // since the last operator that computed
  std::vector<WeakStorage> dropped;
  // These are kept only for their memory.
  Report report;
  std::vector<Reported> reported;
  cuda::Parcel parcel;
  std::unique_ptr<char[]> spare_copies;

  bool is_in_an_extension() const { return place == extensions_place && !exposed.empty(); }

  void add_exposed(Exposed added) {
    constexpr size_t most = 64;
    std::erase_if(exposed, [&](const Exposed& each) { return each.seen.handle == added.seen.handle; });
    if (exposed.size() >= most) exposed.erase(exposed.begin());
    exposed.push_back(std::move(added));
  }
};

// Nothing here is ever destroyed, since operators may run while the process exits.
struct State {
  std::mutex lock;  // whoever holds it must not take the GIL
  Channel channel;
  cuda::Gpus gpus;
  cuda::Outbox outbox{channel, gpus};
  Storages storages;
  Allocations allocations;
  Works works;
  DueUpdate update;
  std::vector<Flight> flights;
  std::unordered_map<void*, Capture> captures;                  // by their CUgraph
  std::unordered_map<void*, std::shared_ptr<Graph>> instances;  // by their CUgraphExec
  std::unordered_map<std::string, Schema> schemas;
  std::unordered_map<uint64_t, uint64_t> sites;
  std::unordered_map<uint64_t, std::string> kernel_roles;  // by site
  std::unordered_set<std::string> told;
  uint64_t sites_version = 0;
  std::atomic<int> device = -1;  // the GPU that any thread used last
  pid_t pid = getpid();
  bool must_connect = false;
  bool hashes_inputs = false;

  const Settings& settings() const { return *(const Settings*)channel.shared->settings; }

  // Sends a Remark, or the reason why something is Missed, once.
  void tell(Event event, const std::string& text) {
    if (told.insert(text).second) channel.emit_text(event, text);
  }
};
State* state;
pthread_key_t thread_key;

Thread& this_thread() {
  auto* thread = (Thread*)pthread_getspecific(thread_key);
  if (!thread) pthread_setspecific(thread_key, thread = new Thread);
  return *thread;
}

// A failure here costs an operator, which the run counts as a gap. It never reaches the program.
template <class Work>
void guarded(Thread& thread, Work work) {
  int saved = errno;
  {
    std::lock_guard guard(state->lock);
    thread.is_in_the_shim = true;
    try {
      if (state->channel.is_open()) work();
    } catch (const std::exception& error) {
      std::string_view cause = error.what();
      state->tell(Missed, "the shim missed an operator: " + std::string(cause.substr(0, cause.find('\n'))));
    }
    thread.is_in_the_shim = false;
  }
  thread.dropped.clear();
  errno = saved;
}

}  // namespace
}  // namespace dbgext
