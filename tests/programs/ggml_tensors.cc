// The expected values of quantised tensors come from ggml's own C code.
#include <ggml-cpu.h>
#include <ggml.h>

#include <cmath>

#include "expect.h"

// ggml keeps these to itself.
extern "C" void quantize_row_q8_K_ref(const float*, void*, int64_t), dequantize_row_q8_K(const void*, float*, int64_t);

int main() {
  ggml_context* context = ggml_init({64 << 20, nullptr, false});
  std::vector<float> values(3 * 512), restored(values.size());
  for (size_t i = 0; i < values.size(); i++) values[i] = std::sin(i * i);
  auto make = [&](ggml_type type) {
    ggml_tensor* tensor = ggml_new_tensor_2d(context, type, 512, 3);
    ggml_quantize_chunk(type, values.data(), tensor->data, 0, 3, 512, nullptr);
    ggml_get_type_traits(type)->to_float(tensor->data, restored.data(), restored.size());
    expect(ggml_type_name(type), "<f4", {3, 512}, restored.data());
    return tensor;
  };
  ggml_tensor *q4_0 = make(GGML_TYPE_Q4_0), *q8_0 = make(GGML_TYPE_Q8_0), *q4_K = make(GGML_TYPE_Q4_K),
              *q6_K = make(GGML_TYPE_Q6_K), *iq4_nl = make(GGML_TYPE_IQ4_NL), *bf16 = make(GGML_TYPE_BF16);
  ggml_tensor *nvfp4 = make(GGML_TYPE_NVFP4), *q1_0 = make(GGML_TYPE_Q1_0);
  ggml_tensor* q8_K = ggml_new_tensor_2d(context, GGML_TYPE_Q8_K, 512, 3);
  quantize_row_q8_K_ref(values.data(), q8_K->data, values.size());
  dequantize_row_q8_K(q8_K->data, restored.data(), restored.size());
  expect("q8_K", "<f4", {3, 512}, restored.data());
  ggml_tensor* q8_1 = ggml_new_tensor_2d(context, GGML_TYPE_Q8_1, 512, 3);  // it holds the values of Q8_0
  ggml_get_type_traits(GGML_TYPE_Q8_1)->from_float_ref(values.data(), q8_1->data, values.size());
  ggml_tensor* transposed = ggml_transpose(context, bf16);
  checkpoint();
  keep(q4_0, q8_0, q4_K, q6_K, iq4_nl, bf16, nvfp4, q1_0, q8_K, q8_1, transposed);
}
