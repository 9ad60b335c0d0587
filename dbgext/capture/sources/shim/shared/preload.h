// What the preloaded library offers to each runtime's trigger and shim.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

// A socket to a new writer, or -1 if the recording has ended. The writer answers with the shim's path.
int dbgext_connect(const char* runtime, const char* library, char* shim, unsigned long capacity);

// Connects to a new writer, and loads and starts the runtime's shim.
void dbgext_start_shim(const char* runtime, const char* library);

// Does that once, and gives the definition of `symbol` that the trigger hides.
// `soname` is that of the library which has it.
void* dbgext_trigger(const char* runtime, const char* soname, const char* symbol, void** original);

// The shim's entry point.
typedef void (*dbgext_start_function)(int socket, const char* library);

// Called with the status when the process exits, also through _exit.
extern void (*dbgext_on_exit)(int status);

// Called as each library loads, with the loader's lock held.
extern void (*dbgext_on_load)(const char* path);

#ifdef __cplusplus
}
#endif
