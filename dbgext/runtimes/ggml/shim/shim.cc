// Reports ggml's graphs and nodes. It needs no headers: the writer reads the graph, and gives the few offsets.
//
// In a new graph it waits for the writer at every node. One that is computed again is measured by a plan.
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>

#include <atomic>
#include <climits>
#include <utility>

#include "channel.h"
#include "plan.h"
#include "preload.h"
#include "python_stack.h"
#include "trigger.h"

namespace dbgext {
namespace {

struct Settings {  // see feed.py
  uint64_t tensor_bytes, sources, sources_end, flags, extra, sends_values;
  PythonLayout python;
};
enum Hook : uint32_t { Scheduled = 32, Backend, Piece, Graph, Node, FusedNode, TensorSet, Return, Replay, Measured, Replayed };
constexpr int input_flag = 1;

void pause_for(int& turns) {
  if (++turns < 4000) _mm_pause();
  else if (turns < 4050) sched_yield();
  else usleep(50);
}

// Threads meet here at every node, and waking from a mutex would cost more than the node.
class SpinLock {
  std::atomic<bool> is_held_{false};

 public:
  void lock() {
    for (int turns = 0; is_held_.load(std::memory_order_relaxed) || is_held_.exchange(true, std::memory_order_acquire);) pause_for(turns);
  }
  void unlock() { is_held_.store(false, std::memory_order_release); }
};

struct State {
  SpinLock lock;
  Channel channel;
  Plan plan;
  std::atomic<const char*> node{nullptr};  // the latest that has been dealt with
  int computations = 0;
  bool is_replaying = false, must_connect = false, was_written = false;
  size_t done = 0;  // of the plan's tasks
  std::vector<char> scratch;
  size_t copied = 0;
  std::vector<uint64_t> native;
  pid_t pid = getpid();

  const Settings& settings() const { return *(const Settings*)channel.shared->settings; }
};
State* state;
const char* library;
void (*earlier_on_exit)(int);
void (*graph_view)(void* view, char* graph, int first, int end);
void (*synchronize)(char* backend);
void (*tensor_get)(uint64_t tensor, void* data, size_t offset, size_t size);

struct Schedule {
  char* graph = nullptr;
  bool is_told = false;  // the writer hears of it only when a part is not replayed
};
thread_local Schedule schedule;

int count_of(const char* graph) { return load<int>(graph + 4); }

// With no tensor, it makes room. Otherwise it appends a copy of the tensor.
uint64_t answer(uint64_t tensor, uint64_t size) {
  if (!tensor) state->scratch.resize(size + 1), state->copied = 0;
  else tensor_get(tensor, state->scratch.data() + state->copied, 0, size), state->copied += size;
  return uint64_t(state->scratch.data());
}

void open_channel(int socket) { state->channel.answer = answer, state->channel.open(socket); }

class Locked {
  int saved_ = errno;

 public:
  // A replay has the queue to itself, so that its records are numbered in a row.
  explicit Locked(bool begins_a_graph = false) {
    for (int turns = 4050; state->lock.lock(), begins_a_graph && state->is_replaying; pause_for(turns)) state->lock.unlock();
    char ignored[PATH_MAX];
    int socket = std::exchange(state->must_connect, false) ? dbgext_connect("ggml", library, ignored, sizeof ignored) : -1;
    if (socket >= 0) open_channel(socket);
  }
  ~Locked() { state->lock.unlock(), errno = saved_; }
  explicit operator bool() const { return state->channel.is_open(); }
};

template <class... Words>
uint64_t tell(Hook hook, bool with_stack, Words... words) {
  if (!state->channel.is_open()) return 0;
  uint64_t head[7] = {uint64_t(syscall(SYS_gettid)), pthread_self(), uint64_t(words)...};
  return state->channel.emit(hook | waits, {{(char*)head, sizeof head}, with_stack ? bytes_of(state->native) : ""});
}

void find_caller() { state->native.clear(), native_stack(state->native); }

// Before any graph that is not replayed.
void leave_plan() {
  state->plan.key = 0;
  if (schedule.graph && !std::exchange(schedule.is_told, true)) tell(Scheduled, true, 0, schedule.graph);
}

uint64_t key_of(const char* graph) {
  const Settings& settings = state->settings();
  auto nodes = load<const char* const*>(graph + 16);
  uint64_t key = whereabouts(settings.python, "").place + checksum(state->native.data(), 8 * state->native.size());
  for (int n = 0; n < count_of(graph); n++) {
    key = mix(key + uint64_t(nodes[n])) + checksum(nodes[n], settings.tensor_bytes);
    for (uint64_t at = settings.sources; at < settings.sources_end; at += 8)
      if (const char* source = pointer_at(nodes[n] + at)) key += block_checksum(source, settings.tensor_bytes, at);
  }
  return key | 1;
}

void measure_before(const char* node) {
  Plan& plan = state->plan;
  for (; state->done < plan.tasks.size() && plan.tasks[state->done].node == node; state->done++) {
    const Task& task = plan.tasks[state->done];
    const char* first = task.first + (task.rows < 0 ? 0 : plan.first_rows[task.rows] * task.row_bytes);
    struct { uint64_t address, unused[3]; Measurement measurement; } reported{uint64_t(first)};
    reported.measurement = measure({first, Element(task.element), int(task.rank), task.sizes, task.strides});
    size_t sent = state->settings().sends_values || task.rows >= 0 ? task.span : 0;
    state->channel.emit(Measured, {{(char*)&reported, sizeof reported}, {first, sent}});
  }
}

// A hook ends in a destructor, since a custom operator may throw.
template <class Work>
struct AtTheEnd {
  Work work;
  ~AtTheEnd() { work(); }
};

uintptr_t scheduled(dbgext_ggml_function original, char* scheduler, char* graph, char* c, char* d) {
  AtTheEnd ending{[outer = std::exchange(schedule, {graph})] {
    if (std::exchange(schedule, outer).is_told)
      if (Locked open{}) tell(Return, false);
  }};
  return original(scheduler, graph, c, d);
}

uintptr_t cpu_graph(dbgext_ggml_function original, char* graph, char* b, char* c, char* d) {
  uint64_t key = 0;
  bool is_seen = false, replays = false;
  if (Locked open{true}) {
    is_seen = true, find_caller();
    bool is_whole = !schedule.graph || (!schedule.is_told && count_of(schedule.graph) == count_of(graph));
    key = is_whole && !state->computations ? key_of(graph) : 0;
    replays = key && key == state->plan.key && !state->was_written && state->plan.holds();
    if (replays) state->done = 0, state->channel.emit(Replay, {});
    else leave_plan(), tell(Graph, true, graph);
    state->is_replaying = replays, state->computations++, state->node = nullptr, state->was_written = false;
  }
  AtTheEnd ending{[&] {
    if (!is_seen) return;
    Locked open;
    state->is_replaying = false, state->computations--, state->node = nullptr;
    if (open && replays) {
      measure_before(nullptr), state->plan.computed();
      state->channel.emit(Replayed, {});
    } else if (tell(Return, false, key && !state->computations)) {
      state->plan.take(key, state->scratch.data());
    }
  }};
  return original(graph, b, c, d);
}

// Every thread comes here before it starts on a node, so the one before is complete and still there.
template <Hook hook>
uintptr_t node_begins(dbgext_ggml_function original, char* a, char* node, char* c, char* d) {
  if (state->node.load(std::memory_order_acquire) != node && state->channel.is_open())
    if (Locked open{}; open && state->node != node) {
      if (state->is_replaying) measure_before(node);
      else if (state->computations) tell(hook, false, a, node);
      else state->channel.shared->failures++;  // its graph began out of our sight
      state->node.store(node, std::memory_order_release);
    }
  return original(a, node, c, d);
}

bool is_cpu(const char* backend) {
  static thread_local const char *asked, *answer;
  Dl_info where;
  if (const char* code = pointer_at(backend + 8); std::exchange(asked, code) != code)
    answer = dladdr(code, &where) ? strstr(basename(where.dli_fname), "ggml-cpu") : nullptr;
  return answer;
}

// Any other back end computes the pieces that the writer names. Without a writer, it computes all the rest.
uintptr_t backend_graph(dbgext_ggml_function original, char* backend, char* graph, char* c, char* d) {
  if (is_cpu(backend) || !(state->channel.is_open() || state->must_connect)) return original(backend, graph, c, d);
  int first = 0, end = 0;
  synchronize(backend);
  if (Locked open{true}) find_caller(), leave_plan(), end = tell(Backend, true, backend, graph, bool(graph_view)), state->computations++;
  AtTheEnd ending{[] {
    if (Locked open{}) state->computations--, tell(Return, false);
  }};
  if (!end) return original(backend, graph, c, d);
  for (uintptr_t status;;) {
    alignas(16) char piece[512];
    graph_view(piece, graph, first, end);
    if (int(status = original(backend, piece, c, d))) return status;
    synchronize(backend);
    Locked open;
    int next = tell(Piece, false);
    if (end == count_of(graph)) return status;
    first = end, end = next ? next : count_of(graph);
  }
}

uintptr_t tensor_set(dbgext_ggml_function original, char* tensor, char* data, char* offset, char* size) {
  if (Locked open{}) {
    state->was_written |= !(load<int>(tensor + state->settings().flags) & input_flag);
    if (pointer_at(tensor + state->settings().extra)) tell(TensorSet, false, 0, tensor, data, offset, size);
  }
  return original(tensor, data, offset, size);
}

void forked() {
  state->channel.abandon();
  state->plan.abandon();
  state = new State;  // another thread may have been changing the old one
  state->must_connect = true;
}

void exiting(int status) {
  if (state->pid == getpid()) state->channel.exiting(status);
  if (earlier_on_exit) earlier_on_exit(status);
}

}  // namespace
}  // namespace dbgext

extern "C" __attribute__((visibility("default"))) void dbgext_start(int socket, const char* path) {
  using namespace dbgext;
  state = new State, library = strdup(path);
  void* base = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
  graph_view = (decltype(graph_view))dlsym(base, "ggml_graph_view");
  synchronize = (decltype(synchronize))dlsym(base, "ggml_backend_synchronize");
  tensor_get = (decltype(tensor_get))dlsym(base, "ggml_backend_tensor_get");
  pthread_atfork(nullptr, nullptr, forked);
  earlier_on_exit = std::exchange(dbgext_on_exit, exiting);
  open_channel(socket);
  dbgext_ggml_hooks = {scheduled, backend_graph, cpu_graph, node_begins<Node>, node_begins<FusedNode>, tensor_set};
}
