// Notices when memory has changed where no operator was seen, as capture/regions.py does from a debugger.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "measure.h"
#include "own_heap.h"

namespace dbgext {

struct Storage {
  explicit Storage(OwnHeap& heap) : shown(heap.resource()) {}
  uint64_t length = 0, fingerprint = 0;
  uint64_t epoch = 0;  // changes when the memory is used again, or is written outside an operator
  // Until this step the writer knows which record made the values, and so has no need to read them.
  int64_t known_until = -1;
  int64_t written_in = -1;                  // the step in which an operator last wrote it
  std::pmr::unordered_set<uint64_t> shown;  // the views whose present values the writer could read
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
  static constexpr size_t most = 1 << 15;
  OwnHeap heap_;
  std::pmr::unordered_map<const char*, Storage> recent_{heap_.resource()}, older_{heap_.resource()};
  uint64_t epochs_ = 0;

 public:
  // References stay valid until the next call.
  Storage& at(const char* data) {
    if (auto found = recent_.find(data); found != recent_.end()) return found->second;
    if (recent_.size() >= most) older_ = std::move(recent_), recent_.clear();
    auto kept = older_.extract(data);
    return kept ? recent_.insert(std::move(kept)).position->second : recent_.try_emplace(data, heap_).first->second;
  }

  Storage& renewed(const char* data, size_t length, uint64_t contents) {
    Storage& storage = at(data);
    storage.length = length, storage.fingerprint = contents, storage.epoch = ++epochs_, storage.known_until = -1;
    if (!storage.shown.empty()) storage.shown.clear();
    return storage;
  }

  Storage& checked(const char* data, size_t length) {
    Storage& storage = at(data);
    uint64_t contents = fingerprint(data, length);
    bool is_same = storage.epoch && storage.length == length && storage.fingerprint == contents;
    return is_same ? storage : renewed(data, length, contents);
  }
};

}  // namespace dbgext
