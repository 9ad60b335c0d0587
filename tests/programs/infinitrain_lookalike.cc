// Classes with the names and memory layout of InfiniTrain's, which no package registry has.
#include <memory>
#include <unordered_map>

#include "expect.h"

#define HOOKED __attribute__((noinline, noipa))

namespace infini_train {

enum class DataType : int8_t {
#ifndef WITHOUT_BOOL
  kBOOL,
#endif
  kUINT8, kINT8, kUINT16, kINT16, kUINT32, kINT32, kUINT64, kINT64, kBFLOAT16, kFLOAT16, kFLOAT32, kFLOAT64
};

std::unordered_map<DataType, size_t> kDataTypeToSize = [] {
  std::unordered_map<DataType, size_t> sizes;
  for (int code = 0; code <= int(DataType::kFLOAT64); ++code) sizes[DataType(code)];
  return sizes;
}();

struct Device {
  virtual int Rank() const { return 0; }
  int8_t type_ = 0, index_ = 0;
};

struct TensorBuffer {
  Device device_;
  size_t size_;
  void* data_;
};

namespace autograd { struct Function; }

struct Tensor : std::enable_shared_from_this<Tensor> {
  std::shared_ptr<TensorBuffer> buffer_;
  size_t offset_ = 8;
  std::vector<int64_t> dims_ = {2, 3};
  size_t num_elements_ = 6;
  DataType dtype_ = DataType::kFLOAT32;
  std::shared_ptr<Tensor> grad_;
  bool requires_grad_ = false;
  std::shared_ptr<autograd::Function> grad_fn_;
  int output_idx_ = 0;

  float* values() { return static_cast<float*>(buffer_->data_) + 2; }
};

using Tensors = std::vector<std::shared_ptr<Tensor>>;

std::shared_ptr<Tensor> scaled(Tensor* from, float factor) {
  auto made = std::make_shared<Tensor>();
  made->buffer_.reset(new TensorBuffer{{}, 32, new float[8]()});
  for (int i = 0; i < 6; ++i) made->values()[i] = factor * (from ? from->values()[i] : i + 1);
  return made;
}

namespace autograd {
struct Function : std::enable_shared_from_this<Function> {
  virtual ~Function() = default;
  std::vector<int> saved_;
  std::string type_ = "AFunctionThatScales";
  float factor_;

  HOOKED Tensors Apply(const Tensors& given) {
    auto made = scaled(given[0].get(), factor_);
    made->grad_fn_ = shared_from_this();
    return {made};
  }
  HOOKED Tensors Backward(const Tensors& gradients) { return {scaled(gradients[0].get(), factor_)}; }
};
}  // namespace autograd

namespace nn {
struct Module : std::enable_shared_from_this<Module> {
  virtual ~Module() = default;
  Device device_;
  std::string type_ = "Block";
  std::unordered_map<std::string, std::shared_ptr<Module>> modules_;
  std::unordered_map<std::string, std::shared_ptr<Tensor>> parameters_, buffers_;
  std::shared_ptr<autograd::Function> function_ = std::make_shared<autograd::Function>();

  HOOKED Tensors operator()(const Tensors& given) {
    return function_->Apply(modules_.empty() ? given : (*modules_.begin()->second)(given));
  }
};
}  // namespace nn
}  // namespace infini_train

using namespace infini_train;

Tensor* held;

int main() {
  nn::Module root;
  auto middle = root.modules_["h"] = std::make_shared<nn::Module>();
  auto inner = middle->modules_["0"] = std::make_shared<nn::Module>();
  inner->function_->factor_ = 2, middle->function_->factor_ = 3, root.function_->factor_ = 5;
  inner->parameters_["weight"] = scaled(nullptr, 7);
  std::shared_ptr<Tensor> result;
  for (int step = 0; step < 2; ++step) {
    result = root({scaled(nullptr, step + 1)})[0];
    Tensors gradients = {scaled(nullptr, -1)};
    for (auto* module : {&root, middle.get(), inner.get()}) gradients = module->function_->Backward(gradients);
    expect("gradient", "<f4", {2, 3}, gradients[0]->values());
  }
  expect("result", "<f4", {2, 3}, result->values());
  auto gpu = scaled(nullptr, 1), damaged = scaled(nullptr, 1);
  gpu->buffer_->device_.type_ = 1;
  damaged->num_elements_ = 5;
  held = result.get();
  keep(result, gpu, damaged);
  checkpoint();
  keep(result, gpu, damaged, held);
}
