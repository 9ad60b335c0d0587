// Which of PyTorch's storages lies at each address. It tells a tensor that was written past the dispatcher from a
// new one in the same memory, and finds the tensor behind a kernel's pointer.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "own_heap.h"
#include "seen.h"

namespace dbgext {

// It keeps the storage's own address from being used again. Dropping one may take the GIL.
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

struct Allocation {
  WeakStorage owner;
  Seen first;                  // the tensor that it was first seen as
  uint64_t latest_site = 0;    // of the last operator that read or wrote it
  bool is_unwritten = false;   // `empty` made it, and some of it may still hold anything
  bool is_untouched = false;   // and no operator has written any of it
  bool is_exposed = false;     // the program has taken its address
  bool is_arriving = false;    // a collective writes it, in its own time
  bool is_of_a_graph = false;  // a replay has written it, and PyTorch may give the same memory a new storage

  struct Written {  // by the last operator that wrote it on a GPU
    void* stream;
    uint64_t mark;  // in the outbox
  };
  std::optional<Written> written = {};
  struct Measured {  // the contiguous tensor that was measured last, if nothing has written it since
    const char* first;
    size_t bytes;
    Element element;
    uint64_t capture;
    bool operator==(const Measured&) const = default;
  } measured = {};
  std::shared_ptr<Measurement> measurement = {};

  bool is_alive() const {
    return !owner.expired() && owner._unsafe_get_target()->_mutable_data_ptr_no_checks().get() == first.data;
  }
};

class Allocations {
  OwnHeap heap_;
  std::pmr::map<const char*, Allocation> all_{heap_.resource()};
  const char* swept_to_ = nullptr;

  template <class Place>
  Place drop(Place place, std::vector<WeakStorage>& dropped) {
    dropped.push_back(std::move(place->second.owner));
    return all_.erase(place);
  }

  // A dead storage's object would keep the program's heap from merging its free space, so each addition looks for some.
  void sweep(std::vector<WeakStorage>& dropped) {
    constexpr int looked_at = 8;
    auto place = all_.upper_bound(swept_to_);
    for (int n = 0; n < looked_at && place != all_.end(); n++) {
      swept_to_ = place->first;
      bool is_kept = place->second.is_alive() || place->second.is_of_a_graph;
      place = is_kept ? std::next(place) : drop(place, dropped);
    }
    if (place == all_.end()) swept_to_ = nullptr;
  }

 public:
  Allocation* at(const char* data) {
    auto found = all_.find(data);
    return found == all_.end() ? nullptr : &found->second;
  }

  // Returns the one that a tensor lies in, unless that is new.
  Allocation* of(const Seen& seen) {
    Allocation* found = seen.storage ? at(seen.data) : nullptr;
    return found && found->is_alive() && found->first.storage_bytes == seen.storage_bytes ? found : nullptr;
  }

  Allocation* holding(const char* address) {
    auto after = all_.upper_bound(address);
    Allocation* found = after == all_.begin() ? nullptr : &std::prev(after)->second;
    return found && address < found->first.data + found->first.storage_bytes && found->is_alive() ? found : nullptr;
  }

  // The caller drops the references in `dropped` when it holds no lock.
  Allocation& add(const Seen& seen, std::vector<WeakStorage>& dropped) {
    sweep(dropped);
    auto place = all_.lower_bound(seen.data);
    while (place != all_.end() && place->first < seen.data + seen.storage_bytes) {
      if (place->first != seen.data && place->second.is_alive()) break;  // another storage shares the memory
      place = drop(place, dropped);
    }
    Allocation added{WeakStorage::reclaim_copy(seen.storage), seen.without_a_part()};
    return all_.emplace_hint(place, seen.data, std::move(added))->second;
  }

  void forget(const char* data, std::vector<WeakStorage>& dropped) {
    if (auto found = all_.find(data); found != all_.end()) drop(found, dropped);
  }

  void forget_all(std::vector<WeakStorage>& dropped) {
    while (!all_.empty()) drop(all_.begin(), dropped);
  }
};

}  // namespace dbgext
