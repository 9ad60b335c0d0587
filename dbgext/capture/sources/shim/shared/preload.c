// Preloaded into every process of the program. It does nothing until a runtime runs its first operator,
// apart from noting the libraries that load, and following the programs that start (launch.c).
#define _GNU_SOURCE
#include "preload.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include "session.h"

void (*dbgext_on_exit)(int status);
void (*dbgext_on_load)(const char* path);

const char* session_folder(void) {
  static char folder[sizeof(((struct sockaddr_un*)0)->sun_path) - 16];
  const char* value = folder[0] ? NULL : getenv(SESSION_VARIABLE);
  if (value && strlen(value) < sizeof folder) strcpy(folder, value);
  return folder[0] ? folder : NULL;
}

// It holds no descriptor that the program could close.
void note(const char* kind, pid_t pid, const char* text) {
  if (!session_folder()) return;
  int saved = errno;
  char line[PATH_MAX + 64];
  snprintf(line, sizeof line, "%s/log", session_folder());
  int log = open(line, O_WRONLY | O_APPEND | O_CLOEXEC);
  if (log >= 0) {
    (void)!write(log, line, snprintf(line, sizeof line, "%s %d %.*s\n", kind, pid, PATH_MAX, text));
    close(log);
  }
  errno = saved;
}

static int note_if_it_holds(struct dl_phdr_info* file, size_t size, void* address) {
  for (int n = 0; n < file->dlpi_phnum; n++) {
    const ElfW(Phdr)* part = &file->dlpi_phdr[n];
    if (part->p_type == PT_LOAD && (size_t)address - file->dlpi_addr - part->p_vaddr < part->p_memsz) {
      char program[PATH_MAX] = "";
      if (!file->dlpi_name[0]) (void)!readlink("/proc/self/exe", program, sizeof program - 1);
      note("loaded", getpid(), program[0] ? program : file->dlpi_name);
      if (dbgext_on_load) dbgext_on_load(file->dlpi_name);
      return 1;
    }
  }
  return 0;
}

// Every library's start-up code calls this if it exists. Wrapping dlopen would change its search path.
void __gmon_start__(void) { dl_iterate_phdr(note_if_it_holds, __builtin_return_address(0)); }

int dbgext_connect(const char* runtime, const char* library, char* shim, unsigned long capacity) {
  struct sockaddr_un address = {AF_UNIX};
  if (!session_folder()) return -1;
  snprintf(address.sun_path, sizeof address.sun_path, "%s/socket", session_folder());
  char greeting[PATH_MAX + 64] = "";
  snprintf(greeting, sizeof greeting, "%s %s", runtime, library);
  int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), failed;
  do failed = connect(connection, (struct sockaddr*)&address, sizeof address);
  while (failed && errno == EINTR);
  if (failed || send(connection, greeting, strlen(greeting) + 1, MSG_NOSIGNAL) < 0) {
    note("unfollowed", getpid(), "it could not connect to dbgext");
    if (connection >= 0) close(connection);
    return -1;
  }
  for (unsigned long length = 0; length < capacity;) {
    ssize_t count = recv(connection, shim + length, 1, 0);
    if (count == 1 && !shim[length++]) return connection;
    if (count == 0 || (count < 0 && errno != EINTR)) break;
  }
  close(connection);  // the writer has said why
  return -1;
}

void dbgext_start_shim(const char* runtime, const char* library) {
  char path[PATH_MAX];
  int connection = dbgext_connect(runtime, library, path, sizeof path);
  if (connection < 0) return;
  void* shim = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  dbgext_start_function start = shim ? (dbgext_start_function)dlsym(shim, "dbgext_start") : NULL;
  if (start) return start(connection, library);
  dlerror();
  note("unfollowed", getpid(), "it could not load dbgext's shim");
  close(connection);
}

static pthread_mutex_t starting = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

void* dbgext_trigger(const char* runtime, const char* soname, const char* symbol, void** original) {
  int saved = errno;
  void* library = dlopen(soname, RTLD_LAZY | RTLD_NOLOAD);
  void* found = library ? dlsym(library, symbol) : dlsym(RTLD_NEXT, symbol);
  static __thread int is_inside;  // the shim may call the trigger as it starts
  pthread_mutex_lock(&starting);
  Dl_info where;
  if (!*original && !is_inside && dladdr(found, &where)) {
    is_inside = 1;
    dbgext_start_shim(runtime, where.dli_fname);
    is_inside = 0;
    __atomic_store_n(original, found, __ATOMIC_RELEASE);
  }
  pthread_mutex_unlock(&starting);
  errno = saved;
  return found;
}

static void exiting(int status, void* unused) {
  if (dbgext_on_exit) dbgext_on_exit(status & 0xFF);
}

void _exit(int status) {
  exiting(status, NULL);
  for (;;) syscall(SYS_exit_group, status);
}

void _Exit(int status) { _exit(status); }

int kill(pid_t pid, int signal) {
  char id[16];
  if (signal == SIGTERM && snprintf(id, sizeof id, "%d", pid)) note("terminated", getpid(), id);
  return syscall(SYS_kill, pid, signal);
}

__attribute__((constructor)) static void begin(void) { on_exit(exiting, NULL); }
