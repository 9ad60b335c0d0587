// Starts the agent in a Python that loads jaxlib, and tells it of each import from then on.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "preload.h"
#include "session.h"

#define PYTHON(result, name, ...) ((result(*)(__VA_ARGS__))dlsym(RTLD_DEFAULT, #name))

// The shim sets this. It returns the writer's reply, or 0 once the recording has ended.
unsigned long (*dbgext_jax_sender)(const char* message, unsigned long length);

static char library[PATH_MAX];

// The agent's only way out. The first message begins the recording. The agent sends one at a time.
unsigned long dbgext_jax_send(const char* message, unsigned long length) {
  static int has_started;
  if (!has_started) dbgext_start_shim("jax", library);
  has_started = 1;
  return dbgext_jax_sender ? dbgext_jax_sender(message, length) : 0;
}

static void (*on_export)(void* array);
static int (*next_export)(void* array, void* view, int flags);

static int export_buffer(void* array, void* view, int flags) {
  int status = next_export(array, view, flags);
  if (!status && on_export) on_export(array);
  return status;
}

// Has `listener` hear of each array that NumPy reads in place, or nobody if it is null. Returns whether it will.
int dbgext_jax_watch_exports(void* type, void (*listener)(void* array)) {
  enum { bf_getbuffer = 1, tp_as_buffer = 20 };  // the slot's number, and the word of the type with its table
  void** table = ((void***)type)[tp_as_buffer];
  if (!next_export) {
    next_export = PYTHON(void*, PyType_GetSlot, void*, int)(type, bf_getbuffer);
    if (!next_export || !table || *table != next_export) return 0;
    *table = export_buffer;
  }
  on_export = listener;
  return 1;
}

static const char boot[] =
    "import importlib.util, os, sys\n"
    "path = os.path.realpath(os.path.join(session, 'runtimes/jax/shim/agent/__init__.py'))\n"
    "spec = importlib.util.spec_from_file_location('_dbgext_jax', path)\n"
    "agent = sys.modules[spec.name] = importlib.util.module_from_spec(spec)\n"
    "spec.loader.exec_module(agent)\n"
    "on_import = agent.on_import\n";

static void* start_agent(void) {
  enum { file_input = 257 };
  void* names = PYTHON(void*, PyDict_New, void)();
  void* folder = PYTHON(void*, PyUnicode_DecodeFSDefault, const char*)(session_folder());
  PYTHON(int, PyDict_SetItemString, void*, const char*, void*)(names, "session", folder);
  if (PYTHON(void*, PyRun_StringFlags, const char*, int, void*, void*, void*)(boot, file_input, names, names, NULL))
    return PYTHON(void*, PyDict_GetItemString, void*, const char*)(names, "on_import");
  PYTHON(void, PyErr_Clear, void)();
  note("unfollowed", getpid(), "its Python could not load dbgext's code for JAX");
  return NULL;
}

// Python calls this with its lock held. An error, such as an interrupt, goes on to the program.
static int audited(const char* event, void* arguments, void* data) {
  (void)arguments, (void)data;
  static int has_started;
  static void* on_import;
  if (strcmp(event, "import")) return 0;
  if (!has_started) {
    has_started = 1;  // first, since the agent imports too
    on_import = start_agent();
  }
  if (!on_import) return 0;
  void* result = PYTHON(void*, PyObject_CallObject, void*, void*)(on_import, NULL);
  PYTHON(void, Py_DecRef, void*)(result);
  return result ? 0 : -1;
}

static void (*earlier_on_load)(const char* path);

// No Python code may run here, since the loader's lock is held.
static void loaded(const char* path) {
  if (earlier_on_load) earlier_on_load(path);
  if (library[0] || strcmp(basename(path), "libjax_common.so") || !session_folder()) return;
  if (!dlsym(RTLD_DEFAULT, "PySys_AddAuditHook") || !PYTHON(int, PyGILState_Check, void)()) return;
  snprintf(library, sizeof library, "%s", path);
  PYTHON(int, PySys_AddAuditHook, void*, void*)(audited, NULL);
}

__attribute__((constructor)) static void begin(void) {
  earlier_on_load = dbgext_on_load;
  dbgext_on_load = loaded;
}
