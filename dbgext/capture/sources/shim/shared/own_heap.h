// Memory for what a shim keeps, apart from the program's heap.
//
// malloc would put a small, lasting entry into the space of a freed tensor, which then cannot merge with its
// neighbours. If shapes grow, the next tensor fits no such hole, lies at a new address, and so gets another entry.
#pragma once

#include <sys/mman.h>

#include <memory_resource>
#include <new>

namespace dbgext {

// For one thread at a time.
class OwnHeap {
  class Pages : public std::pmr::memory_resource {
    void* do_allocate(size_t bytes, size_t) override {
      void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (pages == MAP_FAILED) throw std::bad_alloc();
      return pages;
    }
    void do_deallocate(void* pages, size_t bytes, size_t) override { munmap(pages, bytes); }
    bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
  };

  Pages pages_;
  std::pmr::unsynchronized_pool_resource pool_{&pages_};

 public:
  std::pmr::memory_resource* resource() { return &pool_; }
};

}  // namespace dbgext
