// Preloaded into GDB, this fails as the kernel does when GDB's XSAVE buffer is too small for the CPU.
#include <dlfcn.h>
#include <elf.h>

#include <cerrno>

extern "C" long ptrace(int request, int pid, void* address, void* data) {
  constexpr int set_register_set = 0x4205;
  if (request == set_register_set && address == (void*)NT_X86_XSTATE) return errno = EFAULT, -1;
  return ((decltype(&ptrace))dlsym(RTLD_NEXT, "ptrace"))(request, pid, address, data);
}
