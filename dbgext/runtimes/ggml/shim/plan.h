// What to measure in a graph that is computed again, and when that is still the same graph. See plan.py.
#pragma once

#include <vector>

#include "guards.h"

namespace dbgext {

struct Task {
  const char* node;  // it is done just before this one, or if null at the end
  const char* first;
  int64_t rows;  // for a part of a cache, which of the plan's Rows moves it; or else -1
  int64_t row_bytes, span, element, rank, sizes[4], strides[4];
};

struct Rows {  // an input that says where SET_ROWS writes
  const char* indices;
  int64_t count, index_bytes, limit;

  int64_t at(int64_t n) const {
    return index_bytes == 8 ? load<int64_t>(indices + 8 * n) : load<int32_t>(indices + 4 * n);
  }
  bool are_in_a_row() const {
    for (int64_t n = 1; n < count; n++)
      if (at(n) != at(0) + n) return false;
    return at(0) >= 0 && at(0) + count <= limit;
  }
};

struct Source {  // memory that nothing but the graph may write
  const char* data;
  size_t length;
  int64_t is_written;  // by the graph, as a cache is
};

class Plan {
  PageChecksums pages_;
  std::vector<Guard> unchanging_, caches_;

  // Weights mostly lie side by side, and one guard for them all costs far less than one for each.
  void guard(std::vector<Source>& sources) {
    constexpr size_t most_padding = 31;  // too little for another tensor
    std::sort(sources.begin(), sources.end(), [](const Source& a, const Source& b) { return a.data < b.data; });
    unchanging_.clear();
    caches_.clear();
    for (auto next = sources.begin(); next != sources.end();) {
      const Source& first = *next;
      const char* end = first.data;
      for (; next != sources.end() && next->is_written == first.is_written && next->data <= end + most_padding;
           ++next) {
        end = std::max(end, next->data + next->length);
      }
      (first.is_written ? caches_ : unchanging_).emplace_back(first.data, end - first.data, pages_);
    }
  }

 public:
  uint64_t key = 0;  // 0 if there is none
  std::vector<Task> tasks;
  std::vector<Rows> rows;
  std::vector<int64_t> first_rows;

  // From three counts, and then the items.
  void take(uint64_t of_graph, const char* data) {
    const char* at = data + 24;
    auto fill = [&](auto& items, int number) {
      items.resize(load<uint64_t>(data + 8 * number));
      size_t bytes = items.size() * sizeof(items[0]);
      std::memcpy((void*)items.data(), at, bytes);
      at += bytes;
    };
    std::vector<Source> sources;
    key = of_graph;
    fill(tasks, 0);
    fill(rows, 1);
    fill(sources, 2);
    guard(sources);
  }

  // Only for a graph with the plan's key, since that shows that the memory is still there.
  bool holds() {
    first_rows.clear();
    for (const Rows& each : rows) {
      if (!each.are_in_a_row()) return false;
      first_rows.push_back(each.at(0));
    }
    auto is_intact = [this](Guard& each) { return each.holds(pages_); };
    return std::all_of(unchanging_.begin(), unchanging_.end(), is_intact) &&
           std::all_of(caches_.begin(), caches_.end(), is_intact);
  }

  void computed() {
    for (Guard& each : caches_) each.written(/*is_all=*/false, pages_);
  }

  // In a forked child.
  void abandon() { pages_.abandon(); }
};

}  // namespace dbgext
