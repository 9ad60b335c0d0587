// ONNX Runtime's C++ interface: values of each kind, and then a model.
#include <onnxruntime_cxx_api.h>

#include <numeric>

#include "expect.h"

namespace onnxruntime {
class Tensor;  // its header compiles only inside ONNX Runtime's own build
}

int main(int, char** argv) {
  Ort::Env env(ORT_LOGGING_LEVEL_FATAL);
  Ort::AllocatorWithDefaultOptions allocator;
  auto cpu = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  std::vector<float> pixels(2 * 3 * 9 * 11);
  std::iota(pixels.begin(), pixels.end(), -5.0f);
  std::vector<int64_t> shape{2, 3, 9, 11}, long_shape{1, 2, 3, 1, 3, 3, 11}, one{1};
  int64_t k = 4;
  bool flag = true;
  Ort::Value feeds[] = {Ort::Value::CreateTensor(cpu, pixels.data(), pixels.size(), shape.data(), 4),
                        Ort::Value::CreateTensor(cpu, &k, 1, one.data(), 1),
                        Ort::Value::CreateTensor(cpu, &flag, 1, nullptr, 0)};
  const char *inputs[] = {"x", "k", "flag"}, *outputs[] = {"narrow"};
  Ort::Session session(env, argv[1], Ort::SessionOptions());
  auto made = session.Run(Ort::RunOptions(), inputs, feeds, 3, outputs, 1);  // the run

  Ort::Value rank7 = Ort::Value::CreateTensor(cpu, pixels.data(), pixels.size(), long_shape.data(), 7);
  Ort::ConstValue constant = feeds[0].GetConst();
  OrtValue* raw = feeds[2];
  auto* tensor = *reinterpret_cast<onnxruntime::Tensor**>(static_cast<OrtValue*>(feeds[1]));
  Ort::Value& half = made[0];
  Ort::Value strings = Ort::Value::CreateTensor(allocator, one.data(), 1, ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING);
  Ort::Value null{nullptr};
  expect("rank7", "<f4", long_shape, pixels.data());
  expect("constant", "<f4", shape, pixels.data());
  expect("raw", "|b1", {}, &flag);
  expect("tensor", "<i8", one, &k);
  expect("half", "<f2", half.GetTensorTypeAndShapeInfo().GetShape(), half.GetTensorRawData());
  keep(rank7, constant, raw, tensor, half, strings, null);
  checkpoint();  // the values
}
