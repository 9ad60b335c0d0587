// Reports PyTorch's operators from a RecordFunction callback. The writer decides what becomes of each.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <c10/util/ParallelGuard.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <torch/csrc/autograd/variable.h>
#if __has_include(<torch/csrc/autograd/node.h>)
#include <torch/csrc/autograd/node.h>  // far less to compile
#else
#include <torch/csrc/autograd/function.h>
#endif

#include <mutex>

#include "channel.h"
#include "describe.h"
#include "kernels.h"
#include "module_calls.h"
#include "preload.h"
#include "python_stack.h"
#include "storages.h"
#include "works.h"

namespace dbgext {
namespace {

struct Settings {  // see sites.py
  int64_t step;
  uint64_t max_depth, modes, sites_version;
  PythonLayout python;
};
enum Mode : uint64_t { Idle = 1, Inputs = 2, Hunts = 4, AlwaysWaits = 8 };
// The writer's answer for a site, which is one operator under one stack.
enum Treatment : uint64_t {
  Transparent = 1, Recorded = 2, Measured = 4, Values = 8, Known = 16, KnownForGood = 32,
  WaitsAtStart = 64, WaitsAtEnd = 128, BeganStep = 256, ShowsInputs = 512, Compiling = 1024, Generated = 2048,
  HidesInputs = 1 << 16,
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
  std::unordered_map<std::string, Schema> schemas;
  std::unordered_map<uint64_t, uint64_t> sites;
  std::unordered_map<uint64_t, std::string> kernel_roles;  // by site
  uint64_t sites_version = 0;
  pid_t pid = getpid();
  bool must_connect = false, has_copied = false;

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

// A storage's epoch, or with an absent length the mirror of a tensor, plus 1 if it holds no copy.
uint64_t answer(uint64_t address, uint64_t length) {
  if (length != absent) return state->storages.checked((char*)address, length).epoch;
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

// Asks the writer about a site that is new, or that begins or ends a call of the outermost module.
void locate(Thread& thread, Frame& frame, const Schema& schema, const torch::autograd::Node* node, void* kernel_arguments = nullptr) {
  Channel& channel = state->channel;
  const PythonLayout& python = state->settings().python;
  Whereabouts where = whereabouts(python, module_call);
  thread.native.clear();
  if (!where.is_python) native_stack(thread.native);
  std::string_view applied = thread.nodes.empty() ? "" : std::string_view(thread.nodes.back());
  frame.site = mix(where.place + schema.hash) + mix(std::hash<std::string_view>()(applied) + 2 * thread.frames.size() + bool(node));
  for (uint64_t address : thread.native) frame.site = mix(frame.site + address);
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
    roles.resize(Kernels::count(kernel_arguments));
    for (const void* address : {kernel_arguments, (void*)roles.data()}) place.text += ',', place.number(uint64_t(address));
  }
  place.text += ']';
  uint64_t head[] = {frame.site, thread.id, pthread_self(), thread.frames.size(), bool(node), place.text.size()};
  frame.treatment = channel.emit(Locate | waits, {{(char*)head, sizeof head}, place.text});
  if (state->sites_version != state->settings().sites_version || state->sites.size() >= most_sites) state->sites.clear();
  state->sites_version = state->settings().sites_version;
  state->sites[frame.site] = frame.treatment & ~BeganStep;
  if (!(frame.treatment & Compiling)) thread.root_call = where.root_call;
  thread.is_in_a_step |= bool(frame.treatment & BeganStep);
}

// Sends the thread's description with what `reported` says of its tensors.
void report(Thread& thread, const Frame& frame, Event event, uint32_t depth, int64_t node, bool threw, bool with_values, bool must_wait) {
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
  struct { uint64_t number; int64_t node; uint32_t count, threw; } head{frame.number, node, uint32_t(tensors.size()), threw};
  struct { uint64_t site; uint32_t thread, depth; } place{frame.site, thread.id, depth};
  channel.emit(event | (must_wait ? waits : 0), {{(char*)&head, sizeof head}, bytes_of(thread.reported), {(char*)&place, sizeof place}, text});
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
      Storage& storage = state->storages.checked(seen.data, seen.storage_bytes);
      reported.epoch = storage.epoch;
      if (storage.shown.size() >= most_shown) storage.shown.clear();
      if (is_recorded && seen.span && storage.known_until < settings.step && !(frame.treatment & (WaitsAtStart | HidesInputs)))
        shows |= storage.shown.insert(mix(seen.layout + settings.sites_version)).second;
      if (!is_copied) continue;
      if (!frame.copies) frame.copies.reset(thread.spare_copies ? thread.spare_copies.release() : new char[most_copied]);
      reported.copy = uint64_t(std::memcpy(&frame.copies[copied], seen.first, seen.span)), copied += seen.span;
    }
  });
  text += ',', thread.description.string(node ? typeid(*node).name() : ""), text += ']';
  frame.is_reported = true;
  report(thread, frame, Enter, thread.frames.size(), node ? node->sequence_nr() : -1, false, shows || (records_inputs && frame.treatment & Values), must_wait || (shows && total > most_sent));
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
      storage->length = seen.storage_bytes, storage->fingerprint = contents, storage->shown.clear();
      int64_t until = frame.treatment & KnownForGood ? INT64_MAX : frame.treatment & Known ? settings.step : -1;
      storage->known_until = is_new ? until : std::min(until, storage->known_until);
    }
    reported.epoch = storage->epoch;
  }
  report(thread, frame, Leave, thread.frames.size(), node, threw, frame.treatment & Measured && frame.treatment & Values, must_wait);
  if (frame.copies) thread.spare_copies = std::move(frame.copies);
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

void module_returned(void* result) {
  Thread& thread = this_thread();
  uint64_t head[] = {thread.id, uint64_t(result)};
  if (!std::exchange(thread.is_in_a_step, false) || !result) return;
  bool wants_copies = false;
  auto tell = [&] { wants_copies = state->channel.emit(Result | waits, {{(char*)head, sizeof head}}); };
  thread.wanted.clear(), guarded(tell);
  if (wants_copies) copy_wanted(thread), guarded(tell);
}

void keep_storages(Frame& frame, const c10::IValue& given) {
  if (given.isTensor() && given.unsafeToTensorImpl()->unsafe_storage()) frame.kept.push_back(given.unsafeToTensorImpl()->unsafe_storage());
  for (const auto& item : given.isList() ? given.toListRef() : c10::ArrayRef<c10::IValue>()) keep_storages(frame, item);
}

// The operators that a Work runs meanwhile are a part of its collective.
bool wait_for(void* work, int64_t timeout) {
  Thread& thread = this_thread();
  struct Waiting {
    bool &flag, before;
    ~Waiting() { flag = before; }
  } waiting{thread.is_waiting, std::exchange(thread.is_waiting, true)};
  bool is_done = Works::original(work)(work, timeout);
  uint64_t head[] = {thread.id, uint64_t(work)};
  guarded([&] {
    if (state->settings().modes & AlwaysWaits) state->channel.emit(Waited | waits, {{(char*)head, sizeof head}});
  });
  return is_done;
}

// At any depth, since a functional collective is made of one of these.
void collective_left(Thread& thread, const at::RecordFunction& function) {
  const auto& results = function.outputs();
  if (thread.frames.empty() || !thread.frames.front().is_reported || results.empty() || !results.back().isObject()) return;
  void* work = held_by(results.back());
  uint64_t head[] = {thread.id, uint64_t(work)};
  guarded([&] {
    if (work && !state->works.watch(work, wait_for)) state->channel.shared->failures++;
    else if (work) state->channel.emit(Started, {{(char*)head, sizeof head}});
  });
}

// Python holds the GIL throughout.
void* around_a_kernel(Kernels::Function kernel, void* module, void* arguments) {
  Thread& thread = this_thread();
  if (!is_recording() || thread.frames.size() > state->settings().max_depth) return kernel(module, arguments);
  auto node = torch::autograd::get_current_node();
  Frame frame{nullptr, 0, Transparent, 0, 0};
  Schema schema{"\"kernel() -> ()\"", Kernels::count(arguments)};
  thread.wanted.clear();
  guarded([&] { locate(thread, frame, schema, node.get(), arguments); });
  if (!(state->settings().modes & Idle)) copy_wanted(thread);
  guarded([&] {
    if (!(frame.treatment & Generated)) return;
    frame.number = state->channel.shared->calls++;
    const std::string& roles = state->kernel_roles[frame.site];
    for (char role : roles) schema.is_written.push_back(role & Written), schema.is_unread.push_back(!(role & Read));
    if (!(state->settings().modes & Idle)) report_entry(thread, frame, schema, Kernels::values(arguments, roles), node.get());
  });
  thread.frames.push_back(std::move(frame));
  void* result = kernel(module, arguments);
  frame = std::move(thread.frames.back());
  thread.frames.pop_back();
  if (frame.is_reported) guarded([&] { report_exit(thread, frame, {}, !result); });
  return result;
}

std::unique_ptr<at::ObserverContext> operator_entered(const at::RecordFunction& function) {
  Thread& thread = this_thread();
  if (!is_recording() || thread.frames.size() > state->settings().max_depth) return nullptr;
  if (thread.is_waiting || (thread.is_gloos && !innermost_frame(state->settings().python))) return nullptr;
  auto name = function.operator_name();  // a range such as "Torch-Compiled Region" has none
  if (!name || (thread.frames.empty() && c10::ParallelGuard::is_enabled())) return nullptr;
  if (innermost_frame(state->settings().python)) ModuleCalls::watch(module_returned), Kernels::watch(around_a_kernel);
  auto node = torch::autograd::get_current_node();
  Frame frame{&function, 0, Transparent, 0, std::uncaught_exceptions()};
  if (state->settings().modes & Hunts)
    for (const auto& given : function.inputs()) keep_storages(frame, given);
  const Schema* schema = nullptr;
  thread.wanted.clear();
  guarded([&] { locate(thread, frame, *(schema = &schema_of(function, *name)), node.get()); });
  if (!(frame.treatment & (Transparent | Compiling)) && schema) {
    bool is_idle = state->settings().modes & Idle;
    if (!is_idle) mirrors->refresh(function.inputs()), copy_wanted(thread);
    guarded([&] {
      frame.number = state->channel.shared->calls++;
      if (!is_idle) report_entry(thread, frame, *schema, function.inputs(), node.get());
    });
  }
  if (!(frame.treatment & Transparent)) thread.frames.push_back(std::move(frame));
  return nullptr;
}

void operator_left(const at::RecordFunction& function, at::ObserverContext*) {
  Thread& thread = this_thread();
  if (!strncmp(function.name(), "c10d::", 6)) collective_left(thread, function);
  if (thread.frames.empty() || thread.frames.back().function != &function) return;
  Frame frame = std::move(thread.frames.back());
  thread.frames.pop_back();
  if (!frame.is_reported) return;
  mirrors->refresh(function.outputs());
  for (const auto& each : frame.written)
    if (!each.expired()) mirrors->refresh(each._unsafe_get_target());
  guarded([&] { report_exit(thread, frame, function.outputs(), std::uncaught_exceptions() > frame.exceptions); });
}

// A node of the backward pass, or a TorchScript function. One that C++ calls is a step.
std::unique_ptr<at::ObserverContext> range_entered(const at::RecordFunction& function) {
  Thread& thread = this_thread();
  if (function.scope() == at::RecordScope::BACKWARD_FUNCTION) thread.nodes.push_back(function.name());
  else if (!thread.scripted_calls++ && thread.nodes.empty() && is_recording() && !innermost_frame(state->settings().python))
    guarded([&] { state->channel.emit(Step | waits, {}); });
  return nullptr;
}

void range_left(const at::RecordFunction& function, at::ObserverContext*) {
  Thread& thread = this_thread();
  if (function.scope() != at::RecordScope::BACKWARD_FUNCTION) thread.scripted_calls -= thread.scripted_calls > 0;
  else if (!thread.nodes.empty()) thread.nodes.pop_back();
}

void forked() {
  state->channel.abandon();
  state = new State;  // another thread may have been changing the old one
  state->must_connect = true, mirrors = new Mirrors;
  Thread& thread = this_thread();
  thread.id = syscall(SYS_gettid), thread.root_call = 0, thread.is_in_a_step = false;
  for (Frame& frame : thread.frames) frame.is_reported = false;
}

void exiting(int status) {
  if (state->pid == getpid() && state->channel.shared) state->channel.shared->exit_status = status;
}

}  // namespace
}  // namespace dbgext

#pragma GCC visibility push(default)
extern "C" void dbgext_start(int socket, const char* path) {
  using namespace dbgext;
  state = new State, library = strdup(path);
  pthread_key_create(&thread_key, [](void* thread) { delete (Thread*)thread; });
  pthread_atfork(nullptr, nullptr, forked);
  dbgext_on_exit = exiting;
  open_channel(socket);
  using Scope = at::RecordScope;
  at::addGlobalCallback(at::RecordFunctionCallback(operator_entered, operator_left).needsInputs(true).needsOutputs(true).scopes({Scope::FUNCTION}));
  at::addGlobalCallback(at::RecordFunctionCallback(range_entered, range_left).scopes({Scope::BACKWARD_FUNCTION, Scope::TORCHSCRIPT_FUNCTION}));
}

// Runs operators whose results the self-check knows.
extern "C" void dbgext_exercise() {
  auto call = [](const char* name, const char* overload, torch::jit::Stack stack) {
    c10::Dispatcher::singleton().findSchemaOrThrow(name, overload).callBoxed(stack);
    return stack[0].toTensor();
  };
  c10::IValue none;
  at::Tensor numbers = call("aten::arange", "", {600.0, none, none, none, none});
  numbers.view({20, 30}).t().mul(0.5);
}
#pragma GCC visibility pop
