// Follows the programs that a process starts, whatever environment it gives them.
//
// A program that would start without our two variables is lent them. Once this library has loaded in it, they are
// taken back, so that it sees the environment that it was given. All of this must be safe between vfork and exec.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "session.h"

#define PRELOAD "LD_PRELOAD="
#define SESSION SESSION_VARIABLE "="
#define LENT "DBGEXT_LENT="  // its value has P if our library was added, and S if the session was

static const char* own_path;
static __typeof__(execve)*next_execve, *next_execvpe;
static __typeof__(fexecve)* next_fexecve;
static __typeof__(posix_spawn)*next_posix_spawn, *next_posix_spawnp;
static __typeof__(system)* next_system;
static __typeof__(popen)* next_popen;

// Runs as the library loads, since dlsym is not safe between vfork and exec, or sooner if a program is started sooner.
static void prepare(void) {
  if (own_path) return;
  session_folder();
  next_execve = dlsym(RTLD_NEXT, "execve");
  next_execvpe = dlsym(RTLD_NEXT, "execvpe");
  next_fexecve = dlsym(RTLD_NEXT, "fexecve");
  next_posix_spawn = dlsym(RTLD_NEXT, "posix_spawn");
  next_posix_spawnp = dlsym(RTLD_NEXT, "posix_spawnp");
  next_system = dlsym(RTLD_NEXT, "system");
  next_popen = dlsym(RTLD_NEXT, "popen");
  Dl_info library;
  own_path = dladdr(&own_path, &library) ? library.dli_fname : "";
}

// Returns the last entry that begins with `prefix`, as the loader takes it, or NULL. A shell has a getenv of its own.
static char** find_variable(char* const* variables, const char* prefix) {
  char* const* found = NULL;
  for (; variables && *variables; variables++) {
    if (!strncmp(*variables, prefix, strlen(prefix))) found = variables;
  }
  return (char**)found;
}

static void remove_variable(char** entry) {
  for (; entry && *entry; entry++) entry[0] = entry[1];
}

__attribute__((constructor)) static void take_back_variables(void) {
  prepare();
  char** lent = find_variable(environ, LENT);
  if (!lent) return;
  const char* which = *lent + strlen(LENT);
  remove_variable(lent);
  if (strchr(which, 'S')) remove_variable(find_variable(environ, SESSION));
  char** preload = strchr(which, 'P') ? find_variable(environ, PRELOAD) : NULL;
  char* ours = preload ? strstr(*preload, own_path) : NULL;
  if (!ours) return;
  if (ours[-1] == '=') {
    remove_variable(preload);
  } else {
    ours[-1] = '\0';
  }
}

// AddressSanitizer would end a program in which it is not the first library. This one hides nothing from it.
const char* __asan_default_options(void) { return "verify_asan_link_order=0"; }

enum Program {
  Ordinary,    // it will load this library, or it is a script, or it cannot be started at all
  Static,      // it will not, but its children may
  PastGlibc,   // it will, but as a Go program it starts its children by itself
  Foreign,     // it is for another processor or C library
  Privileged,  // it ignores LD_PRELOAD
};

static enum Program kind_of_elf(int file, const Elf64_Ehdr* header) {
  if (header->e_machine != EM_X86_64 || header->e_ident[EI_CLASS] != ELFCLASS64) return Foreign;
  bool has_loader = false, is_go = false;
  for (int n = 0; n < header->e_phnum; n++) {
    Elf64_Phdr segment;
    char text[512] = "";
    if (pread(file, &segment, sizeof segment, header->e_phoff + n * sizeof segment) != sizeof segment) break;
    if (segment.p_type != PT_INTERP && segment.p_type != PT_NOTE) continue;
    if (pread(file, text, sizeof text - 1, segment.p_offset) < 0) break;
    if (segment.p_type == PT_INTERP && strstr(text, "ld-musl")) return Foreign;
    has_loader |= segment.p_type == PT_INTERP;
    is_go |= segment.p_type == PT_NOTE && !strcmp(text + sizeof(Elf64_Nhdr), "Go");
  }
  return !has_loader ? Static : is_go ? PastGlibc : Ordinary;
}

static bool is_executable(const char* path, struct stat* status) {
  return !stat(path, status) && S_ISREG(status->st_mode) && !access(path, X_OK);
}

static enum Program kind_of(const char* path) {
  struct stat status;
  if (!is_executable(path, &status)) return Ordinary;
  if (status.st_mode & S_ISUID && status.st_uid != getuid()) return Privileged;
  if (status.st_mode & S_ISGID && status.st_gid != getgid()) return Privileged;
  int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return Ordinary;
  Elf64_Ehdr header;
  bool is_elf = read(file, &header, sizeof header) == sizeof header && !memcmp(header.e_ident, ELFMAG, SELFMAG);
  enum Program kind = is_elf ? kind_of_elf(file, &header) : Ordinary;
  close(file);
  return kind;
}

// Returns the file that execvp would start, which may lie in `found`.
static const char* search_path(const char* name, char found[PATH_MAX]) {
  char** variable = find_variable(environ, "PATH=");
  const char* folder = variable ? *variable + strlen("PATH=") : "/bin:/usr/bin";
  struct stat status;
  for (int length; !strchr(name, '/'); folder += length + 1) {
    length = strcspn(folder, ":");
    snprintf(found, PATH_MAX, "%.*s%s%s", length, folder, length ? "/" : "", name);
    if (is_executable(found, &status)) return found;
    if (!folder[length]) break;
  }
  return name;
}

// Notes what the program will not be able to note itself. `pid` is 0 for a process that is yet to be made.
static void note_program(const char* path, enum Program kind, pid_t pid) {
  char text[PATH_MAX];
  if (kind == Static && realpath(path, text)) note("loaded", pid, text);
  if (kind != Foreign && kind != Privileged) return;
  const char* cause = kind == Foreign ? "is not built for x86-64 and glibc" : "is setuid or setgid";
  snprintf(text, sizeof text, "%s %s", basename(path), cause);
  note("unfollowed", pid, text);
}

struct Loan {
  bool of_library, of_session;
  const char* preloaded;  // the program's own LD_PRELOAD, or NULL
};

static struct Loan loan_for(char* const* variables) {
  prepare();
  char** preload = find_variable(variables, PRELOAD);
  struct Loan loan = {false, false, preload ? *preload + strlen(PRELOAD) : NULL};
  // After a chroot, the loader would complain of a missing file.
  int saved = errno;
  if (session_folder() && !access(own_path, R_OK)) {
    loan.of_library = !(preload && strstr(*preload, "dbgext-preload"));
    loan.of_session = !find_variable(variables, SESSION);
  }
  errno = saved;
  return loan;
}

static size_t loan_bytes(struct Loan loan) {
  if (!loan.of_library && !loan.of_session) return 1;
  return strlen(loan.preloaded ? loan.preloaded : "") + strlen(own_path) + strlen(session_folder()) +
         sizeof(PRELOAD ":") + sizeof SESSION + sizeof(LENT "PS");
}

// Writes the variables of a loan into `text`, and adds them to `entries`. Returns the new end of those.
static char** add_loan(char** entries, char* text, struct Loan loan, bool is_taken_back) {
  if (loan.of_library) {
    *entries++ = text;
    text +=
        1 + sprintf(text, PRELOAD "%s%s%s", loan.preloaded ? loan.preloaded : "", loan.preloaded ? ":" : "", own_path);
  }
  if (loan.of_session) {
    *entries++ = text;
    text += 1 + sprintf(text, SESSION "%s", session_folder());
  }
  if (is_taken_back) {
    *entries++ = text;
    sprintf(text, LENT "%s%s", loan.of_library ? "P" : "", loan.of_session ? "S" : "");
  }
  return entries;
}

struct Launch {
  const char* path;
  bool searches;
  char* const* words;
  const int* file;  // for fexecve
  bool spawns;      // with the next three
  pid_t* pid;
  const posix_spawn_file_actions_t* actions;
  const posix_spawnattr_t* options;
};

static int start(struct Launch launch, char* const* variables) {
  if (launch.spawns) {
    return (launch.searches ? next_posix_spawnp : next_posix_spawn)(launch.pid, launch.path, launch.actions,
                                                                    launch.options, launch.words, variables);
  }
  if (launch.file) return next_fexecve(*launch.file, launch.words, variables);
  return (launch.searches ? next_execvpe : next_execve)(launch.path, launch.words, variables);
}

static int start_followed(struct Launch launch, char* const* variables) {
  int saved = errno;
  char found[PATH_MAX];
  struct Loan loan = loan_for(variables);
  const char* path = launch.searches ? search_path(launch.path, found) : launch.path;
  enum Program kind = kind_of(path);
  note_program(path, kind, launch.spawns ? 0 : getpid());
  errno = saved;
  if (kind == Foreign || kind == Privileged || !(loan.of_library || loan.of_session)) return start(launch, variables);

  size_t count = 0;
  while (variables && variables[count]) count++;
  char text[loan_bytes(loan)], *entries[count + 4];
  for (size_t n = 0; n < count; n++) entries[n] = variables[n];
  *add_loan(entries + count, text, loan, kind != PastGlibc) = NULL;
  if (loan.of_library && loan.preloaded) {  // it keeps its place
    entries[find_variable(variables, PRELOAD) - variables] = entries[count];
    remove_variable(entries + count);
  }
  return start(launch, entries);
}

int execve(const char* path, char* const words[], char* const variables[]) {
  return start_followed((struct Launch){.path = path, .words = words}, variables);
}

int execvpe(const char* path, char* const words[], char* const variables[]) {
  return start_followed((struct Launch){.path = path, .searches = true, .words = words}, variables);
}

int execv(const char* path, char* const words[]) {
  return start_followed((struct Launch){.path = path, .words = words}, environ);
}

int execvp(const char* path, char* const words[]) {
  return start_followed((struct Launch){.path = path, .searches = true, .words = words}, environ);
}

int fexecve(int file, char* const words[], char* const variables[]) {
  char path[32];
  snprintf(path, sizeof path, "/proc/self/fd/%d", file);
  return start_followed((struct Launch){.path = path, .words = words, .file = &file}, variables);
}

#define SPAWN(name, searches)                                                                                         \
  int name(pid_t* pid, const char* path, const posix_spawn_file_actions_t* actions, const posix_spawnattr_t* options, \
           char* const words[], char* const variables[]) {                                                            \
    return start_followed((struct Launch){path, searches, words, NULL, true, pid, actions, options}, variables);      \
  }
SPAWN(posix_spawn, false)
SPAWN(posix_spawnp, true)

static int start_listed(const char* path, bool searches, bool has_variables, const char* first, va_list rest) {
  va_list counted;
  va_copy(counted, rest);
  size_t count = 0;
  for (const char* word = first; word; word = va_arg(counted, char*)) count++;
  va_end(counted);
  char* words[count + 1];
  words[0] = (char*)first;
  for (size_t n = 1; n <= count; n++) words[n] = va_arg(rest, char*);
  char** variables = has_variables ? va_arg(rest, char**) : environ;
  return start_followed((struct Launch){.path = path, .searches = searches, .words = words}, variables);
}

#define EXECL(name, searches, has_variables)                               \
  int name(const char* path, const char* first, ...) {                     \
    va_list rest;                                                          \
    va_start(rest, first);                                                 \
    int result = start_listed(path, searches, has_variables, first, rest); \
    va_end(rest);                                                          \
    return result;                                                         \
  }
EXECL(execl, false, false)
EXECL(execlp, true, false)
EXECL(execle, false, true)

static char* append_quoted(char* end, const char* text) {
  *end++ = '\'';
  for (; *text; text++) end = *text == '\'' ? stpcpy(end, "'\\''") : mempcpy(end, text, 1);
  return stpcpy(end, "' ");
}

// system and popen start their shell from inside glibc, so that shell is told to start another, with the loan.
// Returns that command, to be freed, or NULL if the given one will do.
static char* followed_command(const char* command) {
  struct Loan loan = loan_for(environ);
  if (!command || !(loan.of_library || loan.of_session)) return NULL;
  char text[loan_bytes(loan)], *entries[4];
  *add_loan(entries, text, loan, true) = NULL;
  char* made = malloc(4 * (sizeof text + strlen(command)) + 64);
  if (!made) return NULL;
  char* end = stpcpy(made, "export ");
  for (char** entry = entries; *entry; entry++) end = append_quoted(end, *entry);
  strcpy(append_quoted(stpcpy(end, "; exec /bin/sh -c -- "), command), "sh");
  return made;
}

int system(const char* command) {
  char* followed = followed_command(command);
  int status = next_system(followed ? followed : command);
  free(followed);
  return status;
}

FILE* popen(const char* command, const char* mode) {
  char* followed = followed_command(command);
  FILE* stream = next_popen(followed ? followed : command, mode);
  free(followed);
  return stream;
}
