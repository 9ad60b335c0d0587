// Bugs of ggml, the library under llama.cpp. Run as `ggml_graphs CASE (good | bad)`; it writes good.f32 or bad.f32.
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpu.h>
#include <ggml.h>

#include <cstdio>
#include <map>
#include <random>
#include <string>
#include <vector>

ggml_context* c = ggml_init({16 << 20, nullptr, true});
ggml_backend_t cpu = ggml_backend_cpu_init();

ggml_tensor* noise(const char* name, std::vector<int64_t> sizes, ggml_type type = GGML_TYPE_F32) {
  static std::mt19937 random;
  ggml_context* own = ggml_init({ggml_tensor_overhead(), nullptr, true});
  ggml_tensor* made = ggml_set_name(ggml_new_tensor(own, type, sizes.size(), sizes.data()), name);
  ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors(own, cpu);
  if (*name == 'x') ggml_set_input(made);
  else ggml_backend_buffer_set_usage(buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
  std::vector<float> values(ggml_nelements(made));
  for (float& each : values) each = std::normal_distribution<float>(0, 0.5)(random);
  ggml_quantize_chunk(type, values.data(), made->data, 0, ggml_nrows(made), sizes[0], nullptr);
  return made;
}

ggml_tensor* dense(const char* name, ggml_tensor* x, int64_t width) {
  return ggml_mul_mat(c, noise(name, {x->ne[0], width}), x);
}

// Applies a layer to each item of a batch in turn.
template <class Layer>
ggml_tensor* one_by_one(ggml_tensor* x, int axis, Layer layer) {
  ggml_tensor* all = nullptr;
  for (int i = 0; i < x->ne[axis]; i++) {
    ggml_tensor* one = layer(ggml_view_3d(c, x, x->ne[0], x->ne[1], axis == 3 ? x->ne[2] : 1, x->nb[1], x->nb[2], i * x->nb[axis]));
    all = all ? ggml_concat(c, all, one, axis) : one;
  }
  return all;
}

ggml_tensor* permuted_sum(bool bad) {
  ggml_tensor* x = ggml_sigmoid(c, dense("first", noise("x", {8, 5}), 24));
  ggml_tensor* turned = ggml_transpose(c, x);
  return dense("last", ggml_div(c, x, ggml_sum(c, bad ? turned : ggml_cont(c, turned))), 3);
}

ggml_tensor* batched_deconvolution(bool bad) {
  ggml_tensor* x = ggml_tanh(c, dense("first", noise("x", {6, 5, 4, 2}), 6));
  ggml_tensor* filter = noise("filter", {2, 2, 3, 4}, GGML_TYPE_F16);
  auto up = [&](ggml_tensor* each) { return ggml_conv_transpose_2d_p0(c, filter, each, 2); };
  return dense("last", ggml_tanh(c, bad ? up(x) : one_by_one(x, 3, up)), 3);
}

ggml_tensor* batched_conv1d(bool bad) {
  ggml_tensor* x = ggml_tanh(c, dense("first", noise("x", {8, 4, 2}), 12));
  ggml_tensor* filter = noise("filter", {3, 4, 5}, GGML_TYPE_F16);
  auto convolve = [&](ggml_tensor* each) { return ggml_conv_1d(c, filter, each, 1, 1, 1); };
  return dense("last", ggml_silu(c, bad ? convolve(x) : one_by_one(x, 2, convolve)), 3);
}

// One step of a backward pass. A tensor that is marked as an output is never overwritten.
ggml_tensor* norm_gradient(bool bad) {
  ggml_tensor* x = dense("first", noise("x", {8, 4}), 16);
  ggml_tensor* gradient = dense("back", ggml_tanh(c, ggml_rms_norm(c, x, 1e-5)), 16);
  if (!bad) ggml_set_output(gradient);
  return dense("last", ggml_rms_norm_back(c, gradient, x, 1e-5), 8);
}

int main(int, char** words) {
  std::map<std::string, ggml_tensor* (*)(bool)> cases = {{"permuted_sum", permuted_sum},
                                                         {"batched_deconvolution", batched_deconvolution},
                                                         {"batched_conv1d", batched_conv1d},
                                                         {"norm_gradient", norm_gradient}};
  std::string variant = words[2];
  ggml_tensor* result = cases.at(words[1])(variant == "bad");
  ggml_set_output(result);
  ggml_cgraph* graph = ggml_new_graph(c);
  ggml_build_forward_expand(graph, result);
  ggml_gallocr_alloc_graph(ggml_gallocr_new(ggml_backend_cpu_buffer_type()), graph);
  ggml_backend_cpu_set_n_threads(cpu, 1);
  ggml_backend_graph_compute(cpu, graph);
  FILE* file = fopen((variant + ".f32").c_str(), "wb");
  fwrite(result->data, 1, ggml_nbytes(result), file);
  return fclose(file);
}
