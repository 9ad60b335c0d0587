// Tells whether a thread is at a place that it has been before, so that the writer reads each stack once.
// A thread's own frames cannot change while it runs an operator, so this needs no GIL.
#pragma once

#include <dlfcn.h>
#include <unwind.h>

#include <string_view>
#include <vector>

#include "measure.h"

namespace dbgext {

// Offsets from the writer, in the order of process.py. `frame` is 0 if there is no Python to read.
struct PythonLayout {
  uint64_t frame, c_frame, code, caller, position, owner, locals, file, name, lines, text, dict_version;
  uint64_t position_bytes, frame_bytes, code_bytes;
};
constexpr uint64_t absent = ~uint64_t(0);
constexpr int owned_by_the_interpreter = 3;

struct Whereabouts {
  uint64_t place = 0;      // stands for the whole stack, and the modules on it
  uint64_t root_call = 0;  // stands for the call of the outermost module, if any
  uint64_t stepper = 0;    // stands for the objects whose `step` is running, as an optimiser's
  bool is_python = false;
};

inline const char* pointer_at(const char* address) { return load<const char*>(address); }

inline const char* innermost_frame(const PythonLayout& at) {
  static auto state_of_thread = (char* (*)())dlsym(RTLD_DEFAULT, "PyGILState_GetThisThreadState");
  static auto is_initialized = (int (*)())dlsym(RTLD_DEFAULT, "Py_IsInitialized");
  // Python frees the frames of other threads as it shuts down.
  const char* state = at.frame && state_of_thread && is_initialized() ? state_of_thread() : nullptr;
  const char* frame = state ? pointer_at(state + at.frame) : nullptr;
  return frame && at.c_frame != absent ? pointer_at(frame + at.c_frame) : frame;
}

template <class Visit>
void for_each_frame(const PythonLayout& at, Visit visit) {
  constexpr int most_frames = 300;
  const char* frame = innermost_frame(at);
  for (int count = 0; frame && count < most_frames; frame = pointer_at(frame + at.caller), count++)
    if (at.owner == absent || frame[at.owner] < owned_by_the_interpreter)
      visit(frame, (const char*)(load<uint64_t>(frame + at.code) & ~3));
}

inline bool is_text(const PythonLayout& at, const char* text, std::string_view wanted) {
  return load<size_t>(text + 16) == wanted.size() && !memcmp(text + at.text, wanted.data(), wanted.size());
}

// Whether the thread's innermost frame is of a function with this name.
inline bool runs_function(const PythonLayout& at, std::string_view name) {
  const char* frame = innermost_frame(at);
  const char* code = frame ? (const char*)(load<uint64_t>(frame + at.code) & ~3) : nullptr;
  return code && (at.owner == absent || frame[at.owner] < owned_by_the_interpreter) && is_text(at, pointer_at(code + at.name), name);
}

inline bool has_function_on_stack(const PythonLayout& at, std::string_view name) {
  bool is_found = false;
  for_each_frame(at, [&](const char*, const char* code) { is_found |= is_text(at, pointer_at(code + at.name), name); });
  return is_found;
}

// Modules are called through `module_call(self, *args, **kwargs)`. `counted_call` numbers the outermost, or is 0.
inline Whereabouts whereabouts(const PythonLayout& at, std::string_view module_call, uint64_t counted_call = 0) {
  Whereabouts found;
  for_each_frame(at, [&](const char* frame, const char* code) {
    const char* name = pointer_at(code + at.name);
    auto is_named = [&](std::string_view wanted) { return is_text(at, name, wanted); };
    auto local = [&](int number) { return load<uint64_t>(frame + at.locals + 8 * number) & ~3; };
    uint64_t position = at.position_bytes == 8 ? load<uint64_t>(frame + at.position) : load<uint32_t>(frame + at.position);
    // A freed code object's address is soon used again, so the address alone is no key.
    uint64_t mark = mix(position ^ uint64_t(code) << 20) + mix(load<uint64_t>(code + at.lines) ^ uint64_t(name) << 20) +
                    load<uint64_t>(code + at.file);
    if (is_named(module_call) && local(0) && local(2)) {
      mark += mix(local(0) ^ load<uint64_t>((const char*)local(0) + 8) << 20);
      // Each call has a new kwargs. Without its version or a count, any operator may begin a call.
      static thread_local uint64_t operators;
      if (at.dict_version != absent) found.root_call = load<uint64_t>((const char*)local(2) + at.dict_version);
      else found.root_call = counted_call ? counted_call : ~++operators;
    } else if (is_named("__init__") && local(0)) {
      mark += mix(load<uint64_t>((const char*)local(0) + 8));
    } else if (is_named("step")) {
      found.stepper = mix(found.stepper + local(0));
    }
    found.place = mix(found.place + mark), found.is_python = true;
  });
  return found;
}

inline void native_stack(std::vector<uint64_t>& addresses) {
  _Unwind_Backtrace(
      [](_Unwind_Context* frame, void* list) {
        auto& addresses = *(std::vector<uint64_t>*)list;
        addresses.push_back(_Unwind_GetIP(frame));
        return addresses.size() < 400 ? _URC_NO_REASON : _URC_END_OF_STACK;
      },
      &addresses);
}

}  // namespace dbgext
