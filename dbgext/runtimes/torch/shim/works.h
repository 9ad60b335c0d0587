// Tells when the program waits for a collective's c10d::Work, whose header takes long to compile.
#pragma once

#include <cstdint>
#include <cstring>
#include <unordered_map>

#pragma GCC visibility push(default)
extern void* const work_vtable[] asm("_ZTVN4c10d4WorkE") __attribute__((weak));
extern const char work_wait[] asm("_ZN4c10d4Work4waitENSt6chrono8durationIlSt5ratioILl1ELl1000EEEE") __attribute__((weak));
#pragma GCC visibility pop

namespace dbgext {

// A watched Work gets a copy of its class's vtable, with another `wait`. The first lies ahead of the header.
class Works {
  static constexpr int header = 2, slots = 64;
  std::unordered_map<void**, void**> copies_;

 public:
  using Wait = bool (*)(void* work, int64_t timeout);

  static Wait original(void* work) { return Wait((*(void***)work)[-header - 1]); }

  bool watch(void* work, Wait instead) {
    int slot = 0;
    while (work_vtable && slot < slots && work_vtable[header + slot] != work_wait) slot++;
    if (!work_vtable || slot == slots) return false;
    void** vtable = *(void***)work;
    if (vtable[slot] == (void*)instead) return true;
    void**& copy = copies_[vtable];
    if (!copy) {
      copy = new void*[1 + header + slots] + 1 + header;
      std::memcpy(copy - header, vtable - header, (header + slots) * sizeof(void*));
      copy[-header - 1] = vtable[slot], copy[slot] = (void*)instead;
    }
    __atomic_store_n((void***)work, copy, __ATOMIC_RELEASE);
    return true;
  }
};

}  // namespace dbgext
