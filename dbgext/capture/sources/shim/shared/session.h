// What the files of the preloaded library share. See session.py.
#pragma once

#include <sys/types.h>

#define SESSION_VARIABLE "DBGEXT_RECORDER"

#pragma GCC visibility push(hidden)

// Returns the session's folder, or NULL. It is kept from the first call, since the environment may change.
const char* session_folder(void);

// Appends "KIND PID TEXT" to the session's log.
void note(const char* kind, pid_t pid, const char* text);

#pragma GCC visibility pop
