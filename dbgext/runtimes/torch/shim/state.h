// What the shim keeps for the process, for each thread and for each operator under way.
#pragma once

#include <ATen/record_function.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <mutex>

#include "channel.h"
#include "describe.h"
#include "due_update.h"
#include "module_calls.h"
#include "preload.h"
#include "python_stack.h"
#include "storages.h"
#include "works.h"

namespace dbgext {
namespace {

struct Settings {  // see sites.py
  int64_t step;
  uint64_t max_depth, modes, sites_version, names_version;
  PythonLayout python;
};
enum Mode : uint64_t { Idle = 1, Inputs = 2, Hunts = 4, AlwaysWaits = 8, DropsSteps = 16 };
// The writer's answer for a site, which is one operator under one stack.
enum Treatment : uint64_t {
  Transparent = 1, Recorded = 2, Measured = 4, Values = 8, Known = 16, KnownForGood = 32,
  WaitsAtStart = 64, WaitsAtEnd = 128, BeganStep = 256, ShowsInputs = 512, Compiling = 1024, Generated = 2048,
  AsksAgain = 4096, InOptimiser = 8192, MayUpdateByHand = 16384, HidesInputs = 1 << 16,
};

struct Schema {
  std::string text;
  uint64_t hash;
  std::vector<bool> is_written, is_statistic;  // no schema says that a norm updates its running statistics
  int updates_if = -1;                         // the argument that says whether it does
  std::vector<bool> is_unread;                 // in generated code, which hands over memory that holds anything
};

struct Reported {
  uint64_t address, handle, epoch, copy;
  Measurement measurement;
};

struct Frame {  // an operator under way
  const at::RecordFunction* function;
  uint64_t site, treatment, number;
  int exceptions;
  bool is_reported = false;
  uint64_t stepper = 0;
  c10::SmallVector<const char*, 8> storages;  // of its inputs
  c10::SmallVector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>, 2> written;
  // For the NaN scan, which reads an operator's inputs only once an output turns out not to be finite.
  std::vector<c10::Storage> kept;
  std::unique_ptr<char[]> copies;
};

bool is_gloos_thread() {
  char name[16] = "";
  prctl(PR_GET_NAME, name);
  return !strncmp(name, "pt_gloo", 7);
}

struct Thread {
  uint32_t id = syscall(SYS_gettid);
  std::vector<Frame> frames;
  std::vector<std::string> nodes;  // those of the backward pass that are being applied
  uint64_t root_call = 0;
  int scripted_calls = 0;
  bool is_in_a_step = false, is_waiting = false;  // the second for a collective
  bool is_gloos = is_gloos_thread();
  Description description;
  std::vector<Reported> reported;
  std::vector<uint64_t> native;
  std::unique_ptr<char[]> spare_copies;  // whose pages are already mapped
  std::vector<c10::TensorImpl*> wanted;  // weights and inputs on a device, whose mirrors the writer has asked for
};

// Nothing here is ever destroyed, since operators may run while the process exits.
struct State {
  std::mutex lock;  // whoever holds it must not take the GIL
  Channel channel;
  Storages storages;
  Works works;
  DueUpdate update;
  std::unordered_map<std::string, Schema> schemas;
  std::unordered_map<uint64_t, uint64_t> sites;
  std::unordered_map<uint64_t, std::string> kernel_roles;  // by site
  uint64_t sites_version = 0;
  pid_t pid = getpid();
  bool must_connect = false, has_copied = false, hashes_inputs = false;

  const Settings& settings() const { return *(const Settings*)channel.shared->settings; }
};
State* state;
const char* library;
pthread_key_t thread_key;
constexpr size_t most_sites = 1 << 16, most_copied = 32 << 20, most_shown = 256, most_sent = 256 << 10;

Thread& this_thread() {
  auto* thread = (Thread*)pthread_getspecific(thread_key);
  if (!thread) pthread_setspecific(thread_key, thread = new Thread);
  return *thread;
}

uint64_t epoch_of(const char* data, size_t length) {
  Storage& storage = state->storages.checked(data, length, {data, length});
  // The writer hashes a result that no record holds.
  if (state->hashes_inputs && storage.known_until < state->settings().step) state->storages.guard(storage, {data, length});
  return storage.epoch;
}

// A storage's epoch, or with an absent length the mirror of a tensor, plus 1 if it holds no copy.
// With an absent address it gives the number of the outermost module's call.
uint64_t answer(uint64_t address, uint64_t length) {
  if (address == absent) return ModuleCalls::outermost_call();
  if (length != absent) return epoch_of((char*)address, length);
  auto* impl = (c10::TensorImpl*)address;
  try {
    if (!Mirrors::is_on_a_device(impl)) return 0;
    this_thread().wanted.push_back(impl);
    return uint64_t(mirrors->made_for(impl).unsafeGetTensorImpl()) + !mirrors->of(impl);
  } catch (const std::exception&) {
    return 0;
  }
}

void copy_wanted(Thread& thread) {
  for (c10::TensorImpl* impl : std::exchange(thread.wanted, {})) mirrors->refresh(impl);
}

void open_channel(int socket) {
  state->channel.answer = answer;
  state->channel.open(socket);
}

bool is_recording() {
  if (state->must_connect) {
    std::lock_guard guard(state->lock);
    char ignored[PATH_MAX];
    int socket = state->must_connect ? dbgext_connect("torch", library, ignored, sizeof ignored) : -1;
    if (socket >= 0) open_channel(socket);
    state->must_connect = false;
  }
  return state->channel.is_open();
}

// A failure here costs an operator, which the run counts as a gap. It never reaches the program.
template <class Work>
void guarded(Work work) {
  int saved = errno;
  std::lock_guard guard(state->lock);
  try {
    if (state->channel.is_open()) work();
  } catch (const std::exception&) {
    state->channel.shared->failures++;
  }
  errno = saved;
}

}  // namespace
}  // namespace dbgext
