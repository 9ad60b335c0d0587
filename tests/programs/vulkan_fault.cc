// Linked into a program, it plants a fault below ggml, where no graph shows it.
// With WRONG_EPSILON=N, the Nth kernel that is given an epsilon of 1e-5 gets 1.
#include <dlfcn.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <vector>

using Push = void (*)(void* commands, uint64_t layout, uint32_t stages, uint32_t offset, uint32_t size, const void* values);
static Push push;

static void push_wrongly(void* commands, uint64_t layout, uint32_t stages, uint32_t offset, uint32_t size, const void* values) {
  static int left = getenv("WRONG_EPSILON") ? atoi(getenv("WRONG_EPSILON")) : 0;
  std::vector<float> constants((float*)values, (float*)values + size / 4);
  for (float& each : constants)
    if (each == 1e-5f && --left == 0) each = 1;
  push(commands, layout, stages, offset, size, constants.data());
}

extern "C" void* vkGetInstanceProcAddr(void* instance, const char* name) {
  void* found = ((decltype(&vkGetInstanceProcAddr))dlsym(RTLD_NEXT, "vkGetInstanceProcAddr"))(instance, name);
  return found && !strcmp(name, "vkCmdPushConstants") ? push = Push(found), (void*)push_wrongly : found;
}
