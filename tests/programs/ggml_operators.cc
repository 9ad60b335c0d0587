// Two steps of a graph in which each parameter has a value of its own, with views, writes in place, a cache
// that CPY fills, and weights that the CPU repacks.
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpu.h>
#include <ggml.h>

#include <cmath>
#include <cstring>

#include "expect.h"

std::vector<float> waves(size_t count) {
  std::vector<float> values(count);
  for (size_t i = 0; i < count; i++) values[i] = std::sin(i * i);
  return values;
}

ggml_tensor* make_weights(ggml_backend_t cpu) {
  ggml_backend_dev_t device = ggml_backend_get_device(cpu);
  auto extras = (ggml_backend_dev_get_extra_bufts_t)ggml_backend_reg_get_proc_address(
      ggml_backend_dev_backend_reg(device), "ggml_backend_dev_get_extra_bufts");
  ggml_backend_buffer_type_t type = ggml_backend_cpu_buffer_type();
  for (auto* each = extras(device); *each; each++)
    if (ggml_cpu_has_avx2() && !strcmp(ggml_backend_buft_name(*each), "CPU_REPACK")) type = *each;
  ggml_context* context = ggml_init({1 << 12, nullptr, true});
  ggml_tensor* weights = ggml_set_name(ggml_new_tensor_2d(context, GGML_TYPE_Q4_0, 32, 32), "weights");
  ggml_backend_buffer_set_usage(ggml_backend_alloc_ctx_tensors_from_buft(context, type),
                                GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
  std::vector<float> values = waves(32 * 32);
  std::vector<char> blocks(ggml_nbytes(weights));
  ggml_quantize_chunk(GGML_TYPE_Q4_0, values.data(), blocks.data(), 0, 32, 32, nullptr);
  ggml_backend_tensor_set(weights, blocks.data(), 0, blocks.size());
  ggml_get_type_traits(GGML_TYPE_Q4_0)->to_float(blocks.data(), values.data(), values.size());
  expect("weights", "<f4", {32, 32}, values.data());
  return weights;
}

int main() {
  ggml_backend_t cpu = ggml_backend_cpu_init();
  ggml_tensor* weights = make_weights(cpu);
  ggml_context* lasting = ggml_init({1 << 16});
  ggml_tensor* cache = ggml_set_zero(ggml_set_name(ggml_new_tensor_2d(lasting, GGML_TYPE_F16, 32, 16), "cache"));
  ggml_tensor* positions = ggml_set_i32(ggml_set_name(ggml_new_tensor_1d(lasting, GGML_TYPE_I32, 4), "positions"), 3);
  ggml_gallocr_t allocator = ggml_gallocr_new(ggml_backend_cpu_buffer_type());  // which reuses memory
  for (int step = 0; step < 2; step++) {
    ggml_context* c = ggml_init({1 << 20, nullptr, true});
    ggml_cgraph* graph = ggml_new_graph(c);
    auto add = [&](const char* name, ggml_tensor* node) {
      ggml_build_forward_expand(graph, ggml_set_name(node, name));
      return node;
    };
    ggml_tensor* x = ggml_set_name(ggml_new_tensor_1d(c, GGML_TYPE_F32, 128), "x");
    ggml_set_input(x);
    ggml_tensor* product = add("product", ggml_mul_mat(c, weights, ggml_reshape_2d(c, x, 32, 4)));
    add("scaled", ggml_scale_bias_inplace(c, product, 0.5, 0.25));
    ggml_tensor* normal = add("normal", ggml_norm(c, product, 0.125));
    ggml_tensor* turned = add("turned", ggml_rope_ext(c, ggml_reshape_3d(c, normal, 16, 2, 4), positions, nullptr, 8,
                                                      GGML_ROPE_TYPE_NEOX, 77, 500, 0.5, 0.25, 1.5, 32, 2));
    add("stored", ggml_cpy(c, turned, ggml_view_1d(c, cache, 128, step * 256)));
    ggml_tensor* scores = add("scores", ggml_mul_mat(c, ggml_view_2d(c, cache, 32, 8, 64, 0), normal));
    ggml_tensor* soft = add("soft", ggml_soft_max_ext(c, scores, nullptr, 0.75, 0));
    ggml_tensor* moved = add("moved", ggml_cont(c, ggml_permute(c, soft, 1, 0, 2, 3)));
    ggml_tensor* gated = add("gated", ggml_swiglu_swapped(c, add("smooth", ggml_gelu(c, moved))));
    ggml_tensor* pooled = add("pooled", ggml_pool_2d(c, gated, GGML_OP_POOL_AVG, 1, 3, 1, 2, 0, 1));
    ggml_set_output(add("result", ggml_reshape_1d(c, pooled, ggml_nelements(pooled))));
    add("aside", ggml_concat(c, soft, soft, 1));
    ggml_gallocr_alloc_graph(allocator, graph);
    ggml_backend_tensor_set(x, waves(129).data() + step, 0, ggml_nbytes(x));
    ggml_backend_graph_compute(cpu, graph);
    ggml_free(c);
  }
}
