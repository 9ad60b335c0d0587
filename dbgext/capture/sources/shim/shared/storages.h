// Notices when memory has changed where no operator was seen, as capture/regions.py does from a debugger.
#pragma once

#include <map>
#include <unordered_map>
#include <unordered_set>

#include "guards.h"
#include "measure.h"
#include "own_heap.h"

namespace dbgext {

using Range = std::pair<const char*, size_t>;  // a start and a length

struct Storage {
  explicit Storage(OwnHeap& heap) : shown(heap.resource()), guards(heap.resource()) {}
  uint64_t length = 0, fingerprint = 0;
  uint64_t epoch = 0;  // changes when the memory is used again, or is written outside an operator
  // Until this step the writer knows which record made the values, and so has no need to read them.
  int64_t known_until = -1;
  int64_t written_in = -1;                  // the step in which an operator last wrote it
  uint64_t names_version = 0;               // that of the weights' names at that time
  std::pmr::unordered_set<uint64_t> shown;  // the views whose present values the writer could read
  // The fingerprint of a large storage takes only samples. What the writer may have hashed is checked whole.
  std::pmr::map<Range, Guard> guards;
};

constexpr size_t checked_whole_up_to = 256 << 10;

inline uint64_t fingerprint(const char* data, size_t length) {
  if (length <= checked_whole_up_to) return checksum(data, length);
  constexpr size_t samples = 128, sample_bytes = 256;
  auto sample = [&](size_t n) { return data + (length - sample_bytes) * n / (samples - 1); };
  for (size_t n = 0; n < samples; n++) __builtin_prefetch(sample(n));
  uint64_t sum = 0;
  for (size_t n = 0; n < samples; n++) sum += block_checksum(sample(n), sample_bytes, n);
  return sum;
}

class Storages {
  static constexpr size_t most = 1 << 15, most_guards = 1 << 12;
  OwnHeap heap_;
  std::pmr::unordered_map<const char*, Storage> recent_{heap_.resource()}, older_{heap_.resource()};
  uint64_t epochs_ = 0;
  PageChecksums pages_;

  bool guards_hold(Storage& storage, Range read) {
    if (auto own = storage.guards.find(read); own != storage.guards.end()) return own->second.holds(pages_);
    if (storage.guards.size() >= most_guards) return false;
    for (auto& [range, guard] : storage.guards) {
      if (guard.overlaps(read.first, read.second) && !guard.holds(pages_)) return false;
    }
    return true;
  }

 public:
  // References stay valid until the next call.
  Storage& at(const char* data) {
    if (auto found = recent_.find(data); found != recent_.end()) return found->second;
    if (recent_.size() >= most) {
      older_ = std::move(recent_);
      recent_.clear();
    }
    auto kept = older_.extract(data);
    return kept ? recent_.insert(std::move(kept)).position->second : recent_.try_emplace(data, heap_).first->second;
  }

  Storage& renewed(const char* data, size_t length, uint64_t contents) {
    Storage& storage = at(data);
    storage.length = length;
    storage.fingerprint = contents;
    storage.epoch = ++epochs_;
    storage.known_until = -1;
    storage.guards.clear();
    if (!storage.shown.empty()) storage.shown.clear();
    return storage;
  }

  // Returns a storage of which `read` is about to be read, with a new epoch if it has changed.
  Storage& checked(const char* data, size_t length, Range read) {
    return has_changed(data, length, read) ? renewed(data, length, fingerprint(data, length)) : at(data);
  }

  bool has_changed(const char* data, size_t length, Range read) {
    Storage& storage = at(data);
    bool is_same = storage.epoch && storage.length == length && storage.fingerprint == fingerprint(data, length);
    return !(is_same && guards_hold(storage, read));
  }

  // From now on, any change of a range that has just been checked gives its storage a new epoch.
  void guard(Storage& storage, Range range) {
    if (storage.length > checked_whole_up_to) storage.guards.try_emplace(range, range.first, range.second, pages_);
  }

  // Accepts what an operator has written.
  void written(Storage& storage, Range range) {
    for (auto& [guarded, guard] : storage.guards) {
      if (guard.overlaps(range.first, range.second)) guard.written(range.second >= guarded.second, pages_);
    }
  }

  // In a forked child.
  void abandon() { pages_.abandon(); }
};

}  // namespace dbgext
