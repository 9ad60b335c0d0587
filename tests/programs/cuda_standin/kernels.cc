// Sample kernels for the stand-in driver.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <thread>

namespace {

template <class T>
T parameter(void** parameters, int index) {
  return *static_cast<T*>(parameters[index]);
}

}  // namespace

// gelu_kernel(const float* x, float* y, int count), one element to a thread
extern "C" const size_t gelu_kernel_parameters[] = {8, 8, 4, 0};
extern "C" void gelu_kernel(unsigned blocks, unsigned threads, void** parameters) {
  auto x = parameter<const float*>(parameters, 0);
  auto y = parameter<float*>(parameters, 1);
  int count = std::min<int>(parameter<int>(parameters, 2), blocks * threads);
  for (int i = 0; i < count; i++) y[i] = 0.5f * x[i] * (1 + std::erf(x[i] * 0.70710678f));
}

// scale_kernel(float* x, float factor, int count), in place and one element to a thread
extern "C" const size_t scale_kernel_parameters[] = {8, 4, 4, 0};
extern "C" void scale_kernel(unsigned blocks, unsigned threads, void** parameters) {
  auto x = parameter<float*>(parameters, 0);
  int count = std::min<int>(parameter<int>(parameters, 2), blocks * threads);
  for (int i = 0; i < count; i++) x[i] *= parameter<float>(parameters, 1);
}

// spin_kernel(int64_t cycles), at 2 GHz
extern "C" const size_t spin_kernel_parameters[] = {8, 0};
extern "C" void spin_kernel(unsigned, unsigned, void** parameters) {
  std::this_thread::sleep_for(std::chrono::nanoseconds(parameter<int64_t>(parameters, 0) / 2));
}
