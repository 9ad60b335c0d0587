// Reads what a watched call of the driver launches: its name, its stream and the addresses that it is given.
#pragma once

#include <cxxabi.h>

#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "cuda_calls.h"
#include "driver.h"

namespace dbgext::cuda {

struct Launched {
  std::string name;
  std::vector<const char*> words;  // any of which may be an address
  bool has_all_words = true;       // a driver before CUDA 12.4 cannot tell how long the parameters are
};

struct LaunchConfig {  // the start of CUlaunchConfig
  unsigned dimensions[6];
  unsigned shared_bytes;
  void* stream;
};

inline void* stream_of(const CudaCall& call, const uint64_t* given) {
  constexpr uintptr_t stream_per_thread = 2;
  void* stream = call.stream_at < 0 ? nullptr : (void*)given[call.stream_at];
  if (call.kind == LaunchesAConfiguredKernel && given[0]) stream = ((const LaunchConfig*)given[0])->stream;
  return stream || !call.has_threads_stream ? stream : (void*)stream_per_thread;
}

// Returns a function's own name, without its namespaces, template arguments and parameters.
inline std::string short_name(const char* symbol) {
  std::unique_ptr<char, void (*)(void*)> demangled(abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr), free);
  if (!demangled || symbol[0] != '_') return symbol;
  std::string name;
  int depth = 0;
  for (const char* at = demangled.get(); *at; at++) {
    depth += *at == '<' || *at == '(';
    if (!depth && (*at == ':' || *at == ' ')) {
      name.clear();
    } else if (!depth) {
      name += *at;
    }
    depth -= *at == '>' || *at == ')';
  }
  return name.empty() ? symbol : name;
}

inline void add_words(Launched& launched, const void* bytes, size_t length) {
  for (size_t at = 0; at + sizeof(char*) <= length; at += sizeof(char*)) {
    std::memcpy(&launched.words.emplace_back(), (const char*)bytes + at, sizeof(char*));
  }
}

// `extra` lists keys and values, which give all parameters as one buffer.
inline void add_packed_words(Launched& launched, void* const* extra) {
  enum : uintptr_t { buffer_pointer = 1, buffer_size = 2 };
  const void* buffer = nullptr;
  size_t length = 0;
  for (; extra[0]; extra += 2) {
    if (uintptr_t(extra[0]) == buffer_pointer) buffer = extra[1];
    if (uintptr_t(extra[0]) == buffer_size) length = *(const size_t*)extra[1];
  }
  if (buffer) add_words(launched, buffer, length);
}

inline Launched launched_by(const CudaCall& call, const uint64_t* given) {
  if (call.kind == WritesMemory) {
    bool copies = !std::strncmp(call.name, "cuMemcpy", 8);
    return {copies ? "memcpy" : "memset", {(const char*)given[copies], (const char*)given[0]}};
  }
  bool is_configured = call.kind == LaunchesAConfiguredKernel;
  void* function = (void*)given[is_configured];
  auto* parameters = (void* const*)given[is_configured ? 2 : 9];
  auto* extra = call.extra_at ? (void* const*)given[call.extra_at] : nullptr;
  // The handle is a CUfunction or a CUkernel, and only one pair of calls takes it.
  const Driver& calls = driver();
  const char* symbol = nullptr;
  auto parameter = calls.cuFuncGetParamInfo;
  if (calls.cuFuncGetName && calls.cuFuncGetName(&symbol, function) != success) {
    parameter = calls.cuKernelGetName(&symbol, function) == success ? calls.cuKernelGetParamInfo : nullptr;
  }
  Launched launched{symbol ? short_name(symbol) : "kernel", {}, parameter || !parameters};
  size_t offset = 0, length = 0;
  for (size_t n = 0; parameters && parameter && parameter(function, n, &offset, &length) == success; n++) {
    add_words(launched, parameters[n], length);
  }
  if (extra) add_packed_words(launched, extra);
  return launched;
}

}  // namespace dbgext::cuda
