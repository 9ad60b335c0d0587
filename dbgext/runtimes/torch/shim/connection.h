// Connects the shim to its writer, and keeps events flowing to it while the program runs no operator.
#pragma once

#include <signal.h>

#include <climits>
#include <thread>

#include "preload.h"
#include "questions.h"

namespace dbgext {
namespace {

const char* library;  // PyTorch's

bool copy_with_a_gpu(void* on_the_host, const void* on_the_gpu, size_t length, bool is_read) {
  try {
    int device = state->gpus.are_in_use() && !state->outbox.has_given_up() ? cuda::device_at(on_the_gpu) : -1;
    if (device >= 0) state->gpus.copy(on_the_host, on_the_gpu, length, is_read, stream_on(device));
    return device >= 0;
  } catch (const std::exception&) {  // the writer says what it could not read
    return false;
  }
}

void deliver_the_rest() {
  Thread& thread = this_thread();
  // A signal's handler may exit while its own thread holds the lock.
  if (state->pid != getpid() || thread.is_in_the_shim || state->device < 0) return;
  guarded(thread, [] {
    state->outbox.finish();
    check_for_unseen_replays();
  });
}

// It makes no call into the driver, so it cannot disturb a capture.
void deliver_in_the_background() {
  for (bool is_holding = true; state->channel.is_open(); usleep(is_holding ? 2000 : 20000)) {
    guarded(this_thread(), [&] {
      state->outbox.flush();
      is_holding = !state->outbox.is_empty();
    });
  }
}

void start_delivering() {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);  // the new thread must take none of the program's signals
  try {
    std::thread(deliver_in_the_background).detach();
  } catch (const std::system_error&) {  // then each operator delivers what is ready
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  atexit(deliver_the_rest);  // CUDA's runtime has registered its own end earlier, so that comes later
}

// The writer compiles it, so that the program loads no compiler.
std::string meter_image(int architecture) {
  constexpr size_t capacity = 16 << 20;
  constexpr uint64_t failed = uint64_t(1) << 32;  // then the text says why
  std::string image(capacity, 0);
  uint64_t head[] = {uint64_t(architecture), uint64_t(image.data()), capacity};
  uint64_t reply = state->channel.emit(CompileMeter | waits, {{(char*)head, sizeof head}});
  image.resize(uint32_t(reply));
  if (reply & failed || image.empty()) throw std::runtime_error(image);
  return image;
}

void gpu_opened(int device, const char* failure) {
  if (state->gpus.count() == 1) start_delivering();
  std::string name = "cuda:" + std::to_string(device);
  if (failure)
    state->tell(Remark,
                "tensors on " + name + " were copied while the program waited, since the meter failed: " + failure);
}

void open_channel(int socket) {
  state->channel.answer = answer;
  state->channel.copy_with_a_gpu = copy_with_a_gpu;
  state->gpus.meter_image = meter_image;
  state->gpus.on_opened = gpu_opened;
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

void forked() {
  state->channel.abandon();
  state->storages.abandon();
  state = new State;  // another thread may have been changing the old one
  state->must_connect = true;
  mirrors = new Mirrors;
  Thread& thread = this_thread();
  thread.id = syscall(SYS_gettid);
  thread.root_call = 0;
  thread.device = -1;
  thread.is_in_a_step = false;
  thread.exposed.clear();
  for (Frame& frame : thread.frames) frame.is_reported = false;
}

void exiting(int status) {
  if (state->pid != getpid()) return;
  if (state->device >= 0) deliver_the_rest();
  if (state->outbox.is_empty()) state->channel.exiting(status);
}

}  // namespace
}  // namespace dbgext
