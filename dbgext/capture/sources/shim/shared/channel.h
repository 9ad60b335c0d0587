// The shim's end of the bounded queue to the writer process. channel.py is the other end.
//
// Events go into shared memory, so they outlive a crash. The program runs ahead of the writer until the
// queue is full or an event needs the program's memory. Then it waits, and serves that memory.
#pragma once

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <string>
#include <string_view>

#include "measure.h"
#include "own_descriptor.h"

namespace dbgext {

struct Shared {
  uint64_t end;  // of the events
  int64_t exit_status;
  uint64_t calls;
  uint64_t failures;
  uint64_t settings[60];  // the writer changes these only while the shim waits
};

enum Event : uint32_t {
  Bytes,
  Wait,
  Locate,
  Enter,
  Leave,
  Step,
  Result,
  Started,
  Waited,
  Remark,
  Saved,
  Missed,
  Updating,
  Due,
  Arrived,
  CompileMeter
};
constexpr uint32_t waits = 1 << 8;

template <class Items>
std::string_view bytes_of(const Items& items) {
  return {(const char*)items.data(), items.size() * sizeof(*items.data())};
}

class Channel {
  enum Request : uint64_t { Resume, Read, Write, Ask, Checksum };
  static constexpr size_t spare = 64;               // for a Wait, which the writer reads as if it were longer
  static constexpr int64_t socket_was_closed = -2;  // in place of an exit status
  static constexpr size_t most_runs = 1024;         // of one Read
  char* addresses_[most_runs];
  iovec runs_[most_runs];
  OwnDescriptor socket_;
  size_t capacity_ = 0, used_ = 0;

  char* events() { return (char*)(shared + 1); }

  // The number of bytes moved. The kernel checks the addresses, so a bad one cannot crash the program.
  size_t transfer(bool outward, void* data, size_t length) {
    size_t done = 0;
    while (done < length) {
      char* at = (char*)data + done;
      ssize_t count = outward ? send(socket_.number(), at, length - done, MSG_NOSIGNAL)
                              : recv(socket_.number(), at, length - done, 0);
      if (count == 0 || (count < 0 && errno != EINTR)) break;
      done += count > 0 ? count : 0;
    }
    return done;
  }

  // The same for memory on a GPU. It may move only a part.
  size_t transfer_through_a_copy(bool outward, char* data, size_t length) {
    constexpr size_t most_at_once = 4 << 20;
    if (!copy_with_a_gpu) return 0;
    std::string copy(std::min(length, most_at_once), 0);
    if (outward)
      return copy_with_a_gpu(copy.data(), data, copy.size(), true) ? transfer(true, copy.data(), copy.size()) : 0;
    size_t count = transfer(false, copy.data(), copy.size());
    return copy_with_a_gpu(copy.data(), data, count, false) ? count : 0;
  }

  bool serve_write(char* data, size_t length) {
    size_t done = transfer(false, data, length);
    for (size_t part = 1; part && done < length; done += part)
      part = transfer_through_a_copy(false, data + done, length - done);
    return done == length;
  }

  // Takes `count` addresses. Sends `length` bytes from each, padded if some could not be read, and whether all could.
  bool serve_read(size_t count, size_t length) {
    static char zeros[4096];
    if (transfer(false, addresses_, count * sizeof(char*)) != count * sizeof(char*)) return false;
    for (size_t n = 0; n < count; n++) runs_[n] = {addresses_[n], length};
    msghdr message{nullptr, 0, runs_, count, nullptr, 0, 0};
    size_t done = std::max<ssize_t>(0, sendmsg(socket_.number(), &message, MSG_NOSIGNAL)), total = count * length;
    for (size_t part = 1; part && done < total; done += part) {
      char* address = addresses_[done / length] + done % length;
      part = transfer(true, address, length - done % length);
      if (!part) part = transfer_through_a_copy(true, address, length - done % length);
    }
    char is_whole = done == total;
    for (size_t part; done < total; done += part) {
      if (!(part = transfer(true, zeros, std::min(total - done, sizeof zeros)))) return false;
    }
    return transfer(true, &is_whole, 1);
  }

  void put(uint32_t type, std::initializer_list<std::string_view> parts, size_t length) {
    uint32_t header[] = {type, uint32_t(length)};
    char* at = (char*)mempcpy(events() + used_, header, sizeof header);
    for (auto part : parts) at = (char*)mempcpy(at, part.data(), part.size());
    __atomic_store_n(&shared->end, used_ += length, __ATOMIC_RELEASE);
  }

  uint64_t serve() {
    char wake = 0;
    bool is_well = socket_.is_ours() && transfer(true, &wake, 1);
    for (uint64_t request[3]; is_well && transfer(false, request, sizeof request) == sizeof request;) {
      auto [kind, first, second] = request;
      if (kind == Resume) {
        used_ = 0;  // the writer has reset `end`
        return first;
      }
      if (kind == Read) is_well = serve_read(first, second);
      if (kind == Write) is_well = serve_write((char*)first, second);
      if (kind == Ask || kind == Checksum) {
        uint64_t given = kind == Ask ? answer(first, second) : checksum((char*)first, second);
        is_well = transfer(true, &given, 8) == 8;
      }
    }
    close();  // the writer has finished or died, and the program goes on without it
    return 0;
  }

 public:
  Shared* shared = nullptr;
  uint64_t (*answer)(uint64_t, uint64_t) = nullptr;
  bool (*copy_with_a_gpu)(void* on_the_host, const void* on_the_gpu, size_t length, bool is_read) = nullptr;

  size_t capacity() const { return capacity_; }

  bool is_open() const { return socket_.number() >= 0; }

  // Takes the socket, and from it the shared memory.
  void open(int socket) {
    char byte;
    alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
    iovec part{&byte, 1};
    msghdr message{nullptr, 0, &part, 1, control, sizeof control, 0};
    ssize_t count;
    do count = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
    while (count < 0 && errno == EINTR);
    struct stat found;
    if (count == 1 && CMSG_FIRSTHDR(&message)) {
      int file;
      std::memcpy(&file, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof file);
      fstat(file, &found);
      void* memory = mmap(nullptr, found.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
      ::close(file);
      if (memory != MAP_FAILED) {
        shared = (Shared*)memory;
        capacity_ = found.st_size - sizeof(Shared) - spare;
        used_ = 0;
      }
    }
    if (shared)
      socket_.take(socket);
    else
      ::close(socket);
    if (is_open()) wait();  // the writer reads the process, and chooses the settings
  }

  void close() {
    if (is_open() && !socket_.is_ours()) shared->exit_status = socket_was_closed;
    socket_.close();
  }

  // The status tells the writer that it has heard of everything, which is not so once the socket has gone.
  void exiting(int status) {
    if (is_open()) shared->exit_status = socket_.is_ours() ? status : socket_was_closed;
  }

  // In a forked child, whose events must not go into its parent's queue.
  void abandon() {
    socket_.close();
    if (shared) munmap(shared, sizeof(Shared) + capacity_ + spare);
    shared = nullptr;
  }

  uint64_t wait() {
    put(Wait | waits, {}, 8);
    return serve();
  }

  // Whether that many bytes fit, after waiting for the writer if need be.
  bool make_room(size_t length) {
    if (is_open() && length <= capacity_ && used_ + length > capacity_) wait();
    return is_open() && length <= capacity_;
  }

  // With `waits` in the type, gives the writer's reply.
  uint64_t emit(uint32_t type, std::initializer_list<std::string_view> parts) {
    size_t length = 8;
    for (auto part : parts) length += part.size();
    length += -length & 7;
    if (!make_room(length)) {
      shared->failures += is_open();
      return 0;
    }
    put(type, parts, length);
    return type & waits ? serve() : 0;
  }

  // Lets the writer read a range at the thread's next event, without a wait. Its bytes may come from a `copy`.
  void emit_bytes(uint64_t thread, const void* address, size_t length, const void* copy = nullptr) {
    uint64_t head[] = {thread, uint64_t(address), length};
    emit(Bytes, {{(const char*)head, sizeof head}, {(const char*)(copy ? copy : address), length}});
  }

  void emit_text(Event event, const std::string& text) { emit(event, {{text.c_str(), text.size() + 1}}); }
};

}  // namespace dbgext
