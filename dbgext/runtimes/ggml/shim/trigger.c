// ggml calls these through the dynamic linker, even from within its own libraries.
#define _GNU_SOURCE
#include "trigger.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <stddef.h>

#include "preload.h"

struct dbgext_ggml_hooks dbgext_ggml_hooks;

enum { most_callers = 64 };
struct definitions {
  unsigned count;
  struct {
    const void *caller, *backend;
    void* function;
  } known[most_callers];
};

// Code of the back end whose graph this thread is computing. A tail call from there hides the true caller.
static __thread const void* backend_code;

static int is_ours(const void* address) {
  Dl_info ours, other;
  return dladdr(&dbgext_ggml_hooks, &ours) && dladdr(address, &other) && ours.dli_fbase == other.dli_fbase;
}

static void* defined_under(const char* library, const char* name) {
  void* handle = library[0] ? dlopen(library, RTLD_LAZY | RTLD_NOLOAD) : NULL;
  void* found = handle ? dlsym(handle, name) : NULL;
  if (found && !is_ours(found)) return found;  // the handle stays open, so the address stays good
  if (handle) dlclose(handle);
  return NULL;
}

static void* defined_near(const void* code, const char* name) {
  Dl_info where;
  return code && dladdr(code, &where) ? defined_under(where.dli_fname, name) : NULL;
}

// As the linker would bind it without us. A process may hold several copies of ggml, each in its own scope.
static void* look_up(const char* name, const void* caller) {
  int saved = errno;
  void* found = dlsym(RTLD_NEXT, name);
  if (!found) found = defined_near(caller, name);
  if (!found) found = defined_near(backend_code, name);
  for (struct link_map* each = _r_debug.r_map; each && !found; each = each->l_next)
    found = defined_under(each->l_name, name);
  dlerror();
  static void* started;
  Dl_info base;
  void* in_base = started ? NULL : defined_near(found, "ggml_nbytes");
  if (in_base && dladdr(in_base, &base)) dbgext_trigger("ggml", base.dli_fname, "ggml_nbytes", &started);
  errno = saved;
  return found;
}

static dbgext_ggml_function original(struct definitions* table, const char* name, const void* caller) {
  for (unsigned n = 0; n < most_callers; n++) {
    void* function = __atomic_load_n(&table->known[n].function, __ATOMIC_ACQUIRE);
    if (!function) break;
    if (table->known[n].caller == caller && table->known[n].backend == backend_code) return function;
  }
  void* found = look_up(name, caller);
  unsigned n = table->count < most_callers ? __atomic_fetch_add(&table->count, 1, __ATOMIC_RELAXED) : most_callers;
  if (n < most_callers) {
    table->known[n].caller = caller, table->known[n].backend = backend_code;
    __atomic_store_n(&table->known[n].function, found, __ATOMIC_RELEASE);
  }
  return found;
}

#define STANDS_IN(name)                                                                            \
  uintptr_t name(char* a, char* b, char* c, char* d) {                                             \
    static struct definitions table;                                                               \
    dbgext_ggml_function next = original(&table, #name, __builtin_return_address(0));              \
    /* A back end starts with its id, and then its functions. */                                   \
    if (&dbgext_ggml_hooks.name == &dbgext_ggml_hooks.ggml_backend_graph_compute_async)            \
      backend_code = ((void**)a)[1];                                                               \
    dbgext_ggml_hook hook = __atomic_load_n(&dbgext_ggml_hooks.name, __ATOMIC_ACQUIRE);            \
    return hook ? hook(next, a, b, c, d) : next(a, b, c, d);                                       \
  }
DBGEXT_GGML_FUNCTIONS(STANDS_IN)
