// Asks Linux which pages may have changed, so that large weights need not be read again at every step.
//
// Private memory is write-protected through userfaultfd's asynchronous mode (Linux 6.7). The kernel lifts the
// protection by itself at the first write, also in a system call, so nothing ever waits for us.
#pragma once

#include <linux/magic.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/vfs.h>

#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <tuple>
#include <utility>

#include "own_descriptor.h"

namespace dbgext {

class WrittenPages {
  // From the kernel's interface, which older headers lack.
  static constexpr int user_mode_only = 1;
  static constexpr uint64_t asynchronous_protection = 1 << 15, protection_mode = 1 << 1;
  static constexpr uint64_t protects_matches = 1 << 0, needs_registration = 1 << 1;
  static constexpr uint64_t page_is_written = 1 << 1, page_is_present = 1 << 3;
  struct ScanRequest {
    uint64_t size, flags, start, end, walk_end, runs, most_runs, most_pages;
    uint64_t inverted, all_of, any_of, returned;
  };
  struct PageRun {
    uint64_t start, end, categories;
  };

  using FileVersion = std::tuple<ino_t, time_t, long>;
  enum class Kind {
    Unknowable,    // shared with other processes or a device, or the kernel cannot help
    Protected,     // private
    ReadOnlyFile,  // changes only with its file
  };
  struct Mapping {
    uintptr_t start = 0, end = 0;
    Kind kind = Kind::Unknowable;
    std::string file;  // whose changes show through
    FileVersion version;
  };

  OwnDescriptor faults_, pagemap_;
  bool has_tried_ = false;
  std::map<uintptr_t, Mapping> mappings_;  // by their end; they never overlap

  static FileVersion version_of(const std::string& file) {
    struct stat found;
    if (stat(file.c_str(), &found) || !S_ISREG(found.st_mode)) return {};
    return {found.st_ino, found.st_ctim.tv_sec, found.st_ctim.tv_nsec};
  }

  // A file in memory can be written through a mapping without a change of its times.
  static bool shows_its_changes(const std::string& file) {
    struct statfs found;
    if (statfs(file.c_str(), &found)) return false;
    return found.f_type != TMPFS_MAGIC && found.f_type != RAMFS_MAGIC && found.f_type != HUGETLBFS_MAGIC;
  }

  static bool still_maps_its_file(const Mapping& mapping) {
    char link[64];
    std::snprintf(link, sizeof link, "/proc/self/map_files/%" PRIxPTR "-%" PRIxPTR, mapping.start, mapping.end);
    std::string target(mapping.file.size() + 1, '\0');
    return readlink(link, target.data(), target.size()) == ssize_t(mapping.file.size()) &&
           target.starts_with(mapping.file);
  }

  void open_descriptors() {
    // A seccomp filter may kill the program for a system call that it does not expect.
    if (std::exchange(has_tried_, true) || prctl(PR_GET_SECCOMP) > 0) return;
    faults_.take(syscall(SYS_userfaultfd, O_CLOEXEC | user_mode_only));
    uffdio_api handshake{UFFD_API, asynchronous_protection, 0};
    if (ioctl(faults_.number(), UFFDIO_API, &handshake)) return faults_.close();
    pagemap_.take(open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
  }

  // Registers all of it, since a part would split the mapping, after which mremap would refuse it.
  bool register_for_protection(const Mapping& mapping) {
    open_descriptors();
    uffdio_register request{{mapping.start, mapping.end - mapping.start}, protection_mode, 0};
    return faults_.is_ours() && pagemap_.is_ours() && !ioctl(faults_.number(), UFFDIO_REGISTER, &request);
  }

  // Returns the mapping of a line of /proc/self/maps, ready to be asked.
  Mapping prepared(const char* line) {
    Mapping mapping;
    char access[5] = "";
    uint64_t inode = 0;
    int name_at = 0;
    std::sscanf(line, "%" SCNxPTR "-%" SCNxPTR " %4s %*s %*s %" SCNu64 " %n", &mapping.start, &mapping.end, access,
                &inode, &name_at);
    std::string name(line + name_at);
    if (name.ends_with('\n')) name.pop_back();
    if (inode) {
      mapping.file = name;
      mapping.version = version_of(name);
      if (std::get<0>(mapping.version) != inode || !shows_its_changes(name)) return mapping;
    } else if (!(name.empty() || name == "[heap]" || name.starts_with("[anon:"))) {
      return mapping;
    }
    if (access[3] == 'p' && register_for_protection(mapping)) mapping.kind = Kind::Protected;
    if (access[3] == 's' && access[1] == '-' && inode) mapping.kind = Kind::ReadOnlyFile;
    return mapping;
  }

  Mapping read_mapping(uintptr_t address) {
    Mapping mapping;
    FILE* maps = std::fopen("/proc/self/maps", "re");
    char* line = nullptr;
    size_t capacity = 0;
    while (maps && !mapping.end && getline(&line, &capacity, maps) > 0) {
      char* dash;
      uintptr_t start = std::strtoul(line, &dash, 16);
      if (start <= address && address < std::strtoul(dash + 1, nullptr, 16)) mapping = prepared(line);
    }
    std::free(line);
    if (maps) std::fclose(maps);
    return mapping;
  }

  template <class Changed>
  Mapping* mapping_at(uintptr_t address, Changed changed) {
    auto known = mappings_.upper_bound(address);
    if (known != mappings_.end() && known->second.start <= address) return &known->second;
    Mapping mapping = read_mapping(address);
    if (!mapping.end) return nullptr;
    auto replaced = mappings_.upper_bound(mapping.start);
    while (replaced != mappings_.end() && replaced->second.start < mapping.end) replaced = mappings_.erase(replaced);
    if (mapping.kind != Kind::Unknowable && !mapping.file.empty()) changed(mapping.start, mapping.end);
    return &(mappings_[mapping.end] = mapping);
  }

  // Protects the pages again as it reports them. One that is absent may have been discarded, and so counts too.
  template <class Changed>
  bool scan(uintptr_t start, uintptr_t end, Changed changed) {
    if (!pagemap_.is_ours()) return false;
    constexpr size_t most_runs = 64;
    PageRun runs[most_runs];
    ScanRequest request{};
    request.size = sizeof request;
    request.flags = protects_matches | needs_registration;
    request.end = end;
    request.runs = uintptr_t(runs);
    request.most_runs = most_runs;
    request.inverted = page_is_present;
    request.any_of = page_is_written | page_is_present;
    request.returned = page_is_written;
    for (request.start = start; request.start < end; request.start = request.walk_end) {
      int count = ioctl(pagemap_.number(), _IOWR('f', 16, ScanRequest), &request);
      if (count < 0) return false;
      for (int n = 0; n < count; n++) changed(runs[n].start, runs[n].end);
    }
    return true;
  }

 public:
  // Calls `changed(start, end)` for all pages in a range that may have changed since they were last reported,
  // and perhaps for others. Returns false if it cannot tell, and then any page in the range may have.
  template <class Changed>
  bool report(uintptr_t start, uintptr_t end, Changed changed) {
    while (start < end) {
      Mapping* mapping = mapping_at(start, changed);
      if (!mapping || mapping->kind == Kind::Unknowable) return false;
      if (!mapping->file.empty() && version_of(mapping->file) != mapping->version) {
        mapping->kind = Kind::Unknowable;  // further writes to a dirty page would leave the file's times alone
        return false;
      }
      uintptr_t stop = std::min(end, mapping->end);
      if (!(mapping->kind == Kind::Protected ? scan(start, stop, changed) : still_maps_its_file(*mapping))) {
        mappings_.erase(uintptr_t(mapping->end));  // something else lies there now
        return false;
      }
      start = stop;
    }
    return true;
  }

  // For a forked child, in which the descriptors stand for its parent's memory.
  void abandon() {
    faults_.close();
    pagemap_.close();
  }
};

}  // namespace dbgext
