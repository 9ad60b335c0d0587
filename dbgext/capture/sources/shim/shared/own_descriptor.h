// A file descriptor that a shim keeps in a program which knows nothing of it.
#pragma once

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

namespace dbgext {

class OwnDescriptor {
  int number_ = -1;
  dev_t device_ = 0;
  ino_t inode_ = 0;

 public:
  int number() const { return number_; }

  // Moves `given` to a high number, so that the program's own descriptors are what they would be without us.
  void take(int given) {
    if (given < 0) return;
    rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    number_ = fcntl(given, F_DUPFD_CLOEXEC, int(std::min<rlim_t>(limit.rlim_cur, 1024) * 7 / 8));
    if (number_ < 0) number_ = fcntl(given, F_DUPFD_CLOEXEC, 0);
    ::close(given);
    struct stat found;
    if (fstat(number_, &found)) return;
    device_ = found.st_dev;
    inode_ = found.st_ino;
  }

  // A program may close descriptors that it does not know, and open its own under the same number.
  bool is_ours() const {
    struct stat found;
    return number_ >= 0 && !fstat(number_, &found) && found.st_dev == device_ && found.st_ino == inode_;
  }

  void close() {
    if (is_ours()) ::close(number_);
    number_ = -1;
  }
};

}  // namespace dbgext
