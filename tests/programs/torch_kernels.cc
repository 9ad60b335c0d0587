// Kernels for torch_kernels.py. pybind11's headers take long to compile, so this calls PyTorch's real caster just as
// pybind11's generated code does.
#include <c10/core/TensorImpl.h>
#include <c10/core/UndefinedTensorImpl.h>

struct Caster {
  c10::TensorImpl* tensor = c10::UndefinedTensorImpl::singleton();
  ~Caster() { c10::raw::intrusive_ptr::decref(tensor); }
};

bool load(Caster* caster, void* object,
          bool converts) asm("_ZN8pybind116detail11type_casterIN2at6TensorEvE4loadENS_6handleEb");

extern "C" void scale(const float* x, float* y, int count, float factor) {
  for (int n = 0; n < count; n++) y[n] = x[n] * factor;
}

extern "C" void scale_tensor(void* python_x, void* python_y, float factor) {
  Caster x, y;
  if (load(&x, python_x, true) && load(&y, python_y, true)) {
    scale((const float*)x.tensor->data(), (float*)y.tensor->mutable_data(), x.tensor->numel(), factor);
  }
}
