// What PyTorch's trigger offers to its shim.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

// Called with the std::optional<at::StepCallbacks> that PyTorch has chosen for a call, which it may change.
extern void (*dbgext_torch_callbacks_chosen)(void* callbacks, int scope);

// Called with each Python tensor that is passed to a function of an extension that pybind11 binds.
extern void (*dbgext_torch_tensor_passed)(void* python_tensor);

#ifdef __cplusplus
}
#endif
