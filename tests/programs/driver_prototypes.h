// Compiles only if each call of driver.h is declared in NVIDIA's cuda.h with the same parameters.
#include "../../dbgext/capture/sources/cuda/driver.h"

// With this, the header declares every version of a call under the name that the library exports.
#define __CUDA_API_VERSION_INTERNAL
#include <cuda.h>

#include <type_traits>

// Spells a type as driver.h does: a handle is a void*, and an enumeration an int.
template <class T>
struct Plain {
  using type = std::conditional_t<std::is_enum_v<T>, int, std::conditional_t<std::is_class_v<T>, void, T>>;
  static_assert(sizeof(std::conditional_t<std::is_enum_v<T>, T, int>) == sizeof(int));
};

template <class T>
struct Plain<T*> {
  using type = typename Plain<T>::type*;
};

template <class T>
struct Plain<const T> {
  using type = const typename Plain<T>::type;
};

template <class... Parameters>
struct Plain<CUresult(Parameters...)> {
  using type = int(typename Plain<Parameters>::type...);
};

using dbgext::cuda::DeviceAddress;
#define CHECK(name, ...) static_assert(std::is_same_v<Plain<decltype(name)>::type, int(__VA_ARGS__)>, #name);
DBGEXT_CUDA_CALLS(CHECK)
