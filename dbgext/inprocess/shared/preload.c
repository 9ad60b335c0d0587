// Preloaded into every process of the program. It does nothing until a runtime runs its first operator,
// apart from noting the libraries that load and the programs that start without it.
#define _GNU_SOURCE
#include "preload.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#define VARIABLE "DBGEXT_RECORDER"

void (*dbgext_on_exit)(int status);

// Kept from the start, since the program may change its environment.
static const char* session_folder(void) {
  static char folder[sizeof(((struct sockaddr_un*)0)->sun_path) - 16];
  const char* value = folder[0] ? NULL : getenv(VARIABLE);
  if (value && strlen(value) < sizeof folder) strcpy(folder, value);
  return folder[0] ? folder : NULL;
}

// Appends "KIND PID TEXT" to the session's log. It holds no descriptor that the program could close.
static void note(const char* kind, const char* text) {
  if (!session_folder()) return;
  int saved = errno;
  char line[PATH_MAX + 64];
  snprintf(line, sizeof line, "%s/log", session_folder());
  int log = open(line, O_WRONLY | O_APPEND | O_CLOEXEC);
  if (log >= 0) {
    (void)!write(log, line, snprintf(line, sizeof line, "%s %d %.*s\n", kind, getpid(), PATH_MAX, text));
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
      note("loaded", program[0] ? program : file->dlpi_name);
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
    note("unfollowed", runtime);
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

static void start_shim(const char* runtime, const char* library) {
  char path[PATH_MAX];
  int connection = dbgext_connect(runtime, library, path, sizeof path);
  if (connection < 0) return;
  void* shim = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  dbgext_start_function start = shim ? (dbgext_start_function)dlsym(shim, "dbgext_start") : NULL;
  if (start) return start(connection, library);
  dlerror();
  note("unfollowed", runtime);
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
    start_shim(runtime, where.dli_fname);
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
  if (signal == SIGTERM && snprintf(id, sizeof id, "%d", pid)) note("terminated", id);
  return syscall(SYS_kill, pid, signal);
}

// A program cannot be followed if it starts without our two variables, or with rights that make it ignore them.
static void check_environment(const char* program, char* const* variables) {
  int has_session = 0, has_library = 0;
  for (; variables && *variables; variables++) {
    has_session |= !strncmp(*variables, VARIABLE "=", sizeof VARIABLE);
    has_library |= !strncmp(*variables, "LD_PRELOAD=", 11) && strstr(*variables, "dbgext-preload");
  }
  if (!(has_session && has_library)) note("unfollowed", program);
  struct stat file;
  if (strchr(program, '/') && !stat(program, &file) && S_ISREG(file.st_mode) &&
      ((file.st_mode & S_ISUID && file.st_uid != getuid()) || (file.st_mode & S_ISGID && file.st_gid != getgid())))
    note("privileged", program);
}

// The next definition is found early, since dlsym is not safe between vfork and exec.
#define STARTS_A_PROGRAM(name, variables, parameters, arguments)                                    \
  static int(*next_##name) parameters;                                                              \
  __attribute__((constructor)) static void find_##name(void) { next_##name = dlsym(RTLD_NEXT, #name); } \
  int name parameters {                                                                             \
    if (!next_##name) find_##name();                                                                \
    check_environment(path, variables);                                                             \
    return next_##name arguments;                                                                   \
  }
#define EXEC (const char* path, char* const words[])
#define EXEC_WITH (const char* path, char* const words[], char* const variables[])
#define SPAWN                                                                                      \
  (pid_t* pid, const char* path, const posix_spawn_file_actions_t* actions,                        \
   const posix_spawnattr_t* options, char* const words[], char* const variables[])
STARTS_A_PROGRAM(execv, environ, EXEC, (path, words))
STARTS_A_PROGRAM(execvp, environ, EXEC, (path, words))
STARTS_A_PROGRAM(execve, variables, EXEC_WITH, (path, words, variables))
STARTS_A_PROGRAM(execvpe, variables, EXEC_WITH, (path, words, variables))
STARTS_A_PROGRAM(posix_spawn, variables, SPAWN, (pid, path, actions, options, words, variables))
STARTS_A_PROGRAM(posix_spawnp, variables, SPAWN, (pid, path, actions, options, words, variables))

__attribute__((constructor)) static void begin(void) {
  session_folder();
  on_exit(exiting, NULL);
}
