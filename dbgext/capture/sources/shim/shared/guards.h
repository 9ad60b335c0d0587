// Tells whether any byte of a range has changed, at little cost where the kernel knows which pages were written.
#pragma once

#include <array>
#include <unordered_map>

#include "measure.h"
#include "own_heap.h"
#include "written_pages.h"

namespace dbgext {

// Checksums of ranges, as sums over their pages.
class PageChecksums {
  static constexpr uintptr_t page_bytes = 4096, pages_in_a_table = 512, table_span = page_bytes * pages_in_a_table;
  static constexpr uint64_t unknown = 0;
  OwnHeap heap_;
  std::pmr::unordered_map<uintptr_t, std::array<uint64_t, pages_in_a_table>> tables_{heap_.resource()};
  WrittenPages written_;

  static uint64_t of_page(uintptr_t page) { return block_checksum((const char*)page, page_bytes, page / page_bytes); }

  void forget(uintptr_t start, uintptr_t end) {
    for (uintptr_t stop; start < end; start = stop) {
      stop = std::min(end, (start / table_span + 1) * table_span);
      if (auto table = tables_.find(start / table_span); table != tables_.end()) {
        std::fill_n(&table->second[start % table_span / page_bytes], (stop - start) / page_bytes, unknown);
      }
    }
  }

  uint64_t remembered(uintptr_t page, uintptr_t end) {
    uint64_t sum = 0;
    while (page < end) {
      auto& table = tables_[page / table_span];
      for (size_t n = page % table_span / page_bytes; n < pages_in_a_table && page < end; n++, page += page_bytes) {
        if (table[n] == unknown) table[n] = of_page(page);
        sum += table[n];
      }
    }
    return sum;
  }

 public:
  // The result is the same whether or not it `remembers` the pages' checksums.
  uint64_t of(const char* data, size_t length, bool remembers) {
    constexpr size_t fewest_bytes_worth_asking = 64 << 10;
    if (length < fewest_bytes_worth_asking) return checksum(data, length);
    uintptr_t low = uintptr_t(data), high = low + length;
    uintptr_t start = (low + page_bytes - 1) / page_bytes * page_bytes, end = high / page_bytes * page_bytes;
    uint64_t sum = block_checksum(data, start - low, 0) + block_checksum((const char*)end, high - end, 1);
    if (remembers) {
      if (written_.report(start, end, [this](uintptr_t from, uintptr_t to) { forget(from, to); })) {
        return sum + remembered(start, end);
      }
      forget(start, end);
    }
    for (uintptr_t page = start; page < end; page += page_bytes) sum += of_page(page);
    return sum;
  }

  void abandon() { written_.abandon(); }
};

// What a range held when it was last known.
class Guard {
  // Protected pages cost a fault each when they are written, so only a range that lasts gets them.
  static constexpr uint64_t checks_before_protection = 4;
  const char* data_;
  size_t length_;
  uint64_t contents_, checks_ = 0;

  uint64_t now(PageChecksums& pages) const { return pages.of(data_, length_, checks_ > checks_before_protection); }

 public:
  Guard(const char* data, size_t length, PageChecksums& pages)
      : data_(data), length_(length), contents_(pages.of(data, length, false)) {}

  bool overlaps(const char* data, size_t length) const { return data < data_ + length_ && data_ < data + length; }

  bool holds(PageChecksums& pages) {
    checks_++;
    return contents_ == now(pages);
  }

  // Accepts the present contents, after a known write to all of the range or to a part.
  void written(bool is_all, PageChecksums& pages) {
    if (is_all) checks_ = 0;
    contents_ = now(pages);
  }
};

}  // namespace dbgext
