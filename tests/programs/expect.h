// Test programs write their own expected values, so that none comes from dbgext.
#pragma once
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

inline void expect(const std::string& name, const char* descr, const std::vector<int64_t>& shape,
                   const void* data) {
  std::string header = std::string("{'descr': '") + descr + "', 'fortran_order': False, 'shape': (";
  size_t bytes = atoi(descr + 2);
  for (int64_t size : shape) {
    header += std::to_string(size) + ",";
    bytes *= size;
  }
  header += ")}\n";
  uint16_t length = header.size();
  FILE* file = fopen(("expected_" + name + ".npy").c_str(), "wb");
  fwrite("\x93NUMPY\x01\x00", 1, 8, file);
  fwrite(&length, 2, 1, file);
  fwrite(header.data(), 1, length, file);
  fwrite(data, 1, bytes, file);
  fclose(file);
}

// Keeps an object alive and in memory at any optimisation level.
template <class... T>
inline void keep(const T&... objects) {
  const void* addresses[] = {&objects...};
  asm volatile("" : : "r"(addresses) : "memory");
}

extern "C" __attribute__((noinline, used)) inline void checkpoint() { asm volatile("nop" : : : "memory"); }
