// Carries the agent's messages to the writer, and serves the program's memory until each is answered.
#include <pthread.h>

#include <climits>
#include <utility>

#include "channel.h"
#include "preload.h"

extern "C" unsigned long (*dbgext_jax_sender)(const char* message, unsigned long length);

namespace dbgext {
namespace {

Channel* channel;
const char* library;
pid_t owner;  // of the channel; a forked child opens its own
void (*earlier_on_exit)(int);

unsigned long send_message(const char* message, unsigned long length) {
  if (std::exchange(owner, getpid()) != getpid()) {
    char ignored[PATH_MAX];
    int socket = dbgext_connect("jax", library, ignored, sizeof ignored);
    if (socket >= 0) channel->open(socket);
  }
  uint64_t place[] = {uint64_t(message), length};
  return channel->emit(Enter | waits, {{(const char*)place, sizeof place}});
}

void exiting(int status) {
  if (owner == getpid()) channel->exiting(status);
  if (earlier_on_exit) earlier_on_exit(status);
}

}  // namespace
}  // namespace dbgext

extern "C" __attribute__((visibility("default"))) void dbgext_start(int socket, const char* path) {
  using namespace dbgext;
  channel = new Channel;
  library = path;
  owner = getpid();
  pthread_atfork(nullptr, nullptr, [] { channel->abandon(); });
  earlier_on_exit = std::exchange(dbgext_on_exit, exiting);
  channel->open(socket);
  dbgext_jax_sender = send_message;
}
