// No registry has ncnn's headers, so this declares its Mat. The Mats themselves come from the real library.
#include <cstddef>

namespace ncnn {
struct Mat {
  void* data;
  int* refcount;
  size_t elemsize;
  int elempack;
  void* allocator;
  int dims, w, h, d, c;
  size_t cstep;
  int n;
  size_t nstep;
};
}  // namespace ncnn

extern "C" void inspect(const ncnn::Mat& mat) { asm volatile("nop" : : "r"(&mat)); }
