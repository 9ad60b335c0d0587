// Stands in for libopenvino.so with a request of the GPU plugin, since no test machine has such a GPU.
namespace ov {
namespace intel_gpu {
struct AsyncInferRequest {
  virtual ~AsyncInferRequest() = default;
};
}  // namespace intel_gpu

struct InferRequest {
  intel_gpu::AsyncInferRequest* _impl;
  void infer();
};

void InferRequest::infer() {}
}  // namespace ov

extern "C" void infer_on_a_gpu() {
  ov::intel_gpu::AsyncInferRequest request;
  ov::InferRequest{&request}.infer();
}
