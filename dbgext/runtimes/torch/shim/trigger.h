// What PyTorch's trigger offers to its shim.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

// Called with the std::optional<at::StepCallbacks> that PyTorch has chosen for a call, which it may change.
extern void (*dbgext_torch_callbacks_chosen)(void* callbacks, int scope);

#ifdef __cplusplus
}
#endif
