// What to measure in a graph that is computed again, and when that is still the same graph. See replay.py.
#pragma once

#include <vector>

#include "storages.h"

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

  int64_t at(int64_t n) const { return index_bytes == 8 ? load<int64_t>(indices + 8 * n) : load<int32_t>(indices + 4 * n); }
  bool are_in_a_row() const {
    for (int64_t n = 1; n < count; n++)
      if (at(n) != at(0) + n) return false;
    return at(0) >= 0 && at(0) + count <= limit;
  }
};

struct Guard {  // memory that nothing but the graph may have written
  enum Kind : int64_t { Constant, Weight, Cache };
  const char* data;
  size_t length;
  Kind kind;
  uint64_t contents;

  // Weights and caches are too large to read for each token. ggml's own way of writing them is watched.
  uint64_t now() const {
    constexpr size_t samples = 8, sample_bytes = 64;
    if (kind == Constant || length <= samples * sample_bytes) return fingerprint(data, length);
    uint64_t sum = 0;
    for (size_t n = 0; n < samples; n++) sum += block_checksum(data + (length - sample_bytes) * n / (samples - 1), sample_bytes, n);
    return sum;
  }
};

struct Plan {
  uint64_t key = 0;  // 0 if there is none
  std::vector<Task> tasks;
  std::vector<Rows> rows;
  std::vector<Guard> guards;
  std::vector<int64_t> first_rows;

  // From three counts, and then the items.
  void take(uint64_t of_graph, const char* data) {
    const char* at = data + 24;
    auto fill = [&](auto& items, int number) {
      items.resize(load<uint64_t>(data + 8 * number));
      size_t bytes = items.size() * sizeof(items[0]);
      std::memcpy((void*)items.data(), at, bytes), at += bytes;
    };
    key = of_graph, fill(tasks, 0), fill(rows, 1), fill(guards, 2);
    for (Guard& each : guards) each.contents = each.now();
  }

  // Only for a graph with the plan's key, since that shows that the memory is still there.
  bool holds() {
    first_rows.clear();
    for (const Rows& each : rows) {
      if (!each.are_in_a_row()) return false;
      first_rows.push_back(each.at(0));
    }
    return std::all_of(guards.begin(), guards.end(), [](const Guard& each) { return each.contents == each.now(); });
  }

  void computed() {
    for (Guard& each : guards)
      if (each.kind == Guard::Cache) each.contents = each.now();
  }
};

}  // namespace dbgext
