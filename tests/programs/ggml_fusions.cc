// One graph with each of ggml-cuda's fusions, on the back end whose library is named, or else on the CPU.
#include <dlfcn.h>
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpu.h>

#include <cmath>
#include <vector>

#include "expect.h"

using Tensor = ggml_tensor*;
constexpr int kWidth = 32, kExperts = 8, kUsed = 2;
static ggml_context *weights, *nodes;
static ggml_cgraph* graph;

template <class... Sizes>
Tensor given(ggml_type type, Sizes... sizes) {
  int64_t all[] = {sizes...};
  return ggml_new_tensor(weights, type, sizeof...(sizes), all);
}

template <class... Sizes>
Tensor given(Sizes... sizes) {
  return given(GGML_TYPE_F32, sizes...);
}

static Tensor added(Tensor node) {
  ggml_build_forward_expand(graph, node);
  return node;
}

static void result(const char* name, Tensor node) { ggml_set_output(added(ggml_set_name(node, name))); }

static Tensor product(Tensor x) { return ggml_mul_mat(nodes, given(kWidth, kWidth), x); }
static Tensor biased(Tensor x) { return ggml_add(nodes, x, given(x->ne[0])); }
static Tensor scaled(Tensor x) { return ggml_mul(nodes, x, given(x->ne[0])); }

// As llama.cpp's build_moe_ffn has it. A softmax that comes late is gpt-oss's.
static void experts(const char* name, bool is_late) {
  Tensor x = given(kWidth, 1), scores = ggml_mul_mat(nodes, given(kWidth, kExperts), x);
  scores = is_late ? scores : ggml_soft_max(nodes, scores);
  Tensor ids = ggml_set_name(ggml_argsort_top_k(nodes, scores, kUsed), is_late ? "late ids" : "ids");
  Tensor shares = ggml_get_rows(nodes, ggml_reshape_3d(nodes, scores, 1, kExperts, 1), ids);
  shares = ggml_reshape_2d(nodes, shares, kUsed, 1);
  shares = is_late ? ggml_soft_max(nodes, shares)
                   : ggml_div(nodes, shares, ggml_clamp(nodes, ggml_sum_rows(nodes, shares), 1e-4, INFINITY));
  shares = added(ggml_reshape_3d(nodes, shares, 1, kUsed, 1));
  Tensor each = ggml_mul_mat_id(nodes, given(kWidth, kWidth, kExperts), given(kWidth, 1, 1), ids);
  result(name, ggml_mul(nodes, each, shares));
}

static void delta_net() {
  constexpr int kState = kWidth * kWidth;
  Tensor both =
      ggml_gated_delta_net(nodes, given(kWidth), given(kWidth), given(kWidth), given(1), given(1), given(kState));
  Tensor cache = ggml_view_1d(nodes, given(2 * kState), kState, 0);
  added(ggml_cpy(nodes, ggml_view_1d(nodes, both, kState, kWidth * sizeof(float)), cache));
  result("delta", ggml_neg(nodes, ggml_view_1d(nodes, both, kWidth, 0)));
}

static void build() {
  Tensor x = given(kWidth, 1), batch = given(kWidth, 3);
  experts("experts", false);
  experts("late experts", true);
  delta_net();
  result("gated", ggml_swiglu_split(nodes, biased(product(x)), biased(product(x))));
  result("batch", biased(product(batch)));
  result("unary", ggml_mul(nodes, ggml_sigmoid(nodes, x), x));
  result("relu", ggml_sqr(nodes, ggml_relu(nodes, x)));
  result("cap", ggml_scale(nodes, ggml_tanh(nodes, ggml_scale(nodes, x, 0.5)), 2));
  result("conv", ggml_silu(nodes, biased(ggml_ssm_conv(nodes, given(4, kWidth), given(4, kWidth)))));
  result("sum", biased(biased(biased(x))));
  result("snake", ggml_add(nodes, x, scaled(ggml_sqr(nodes, ggml_sin(nodes, scaled(x))))));
  Tensor turned = ggml_rope(nodes, scaled(ggml_rms_norm(nodes, x, 1e-5)), given(GGML_TYPE_I32, 1), kWidth, 0);
  Tensor row = ggml_view_2d(nodes, turned, kWidth, 1, turned->nb[2], 0);
  added(ggml_set_rows(nodes, given(kWidth, 2), row, given(GGML_TYPE_I64, 1)));
  Tensor shared = ggml_relu(nodes, x);
  result("read twice", ggml_sub(nodes, ggml_sqr(nodes, shared), shared));
}

static ggml_backend_t vulkan_in(const char* path) {
  void* start = dlsym(dlopen(path, RTLD_NOW), "ggml_backend_vk_init");
  return reinterpret_cast<ggml_backend_t (*)(size_t)>(start)(0);
}

int main(int count, char** words) {
  ggml_backend_t backend = count == 1 ? ggml_backend_cpu_init() : vulkan_in(words[1]);
  weights = ggml_init({1 << 20, nullptr, true});
  nodes = ggml_init({1 << 20, nullptr, true});
  graph = ggml_new_graph(nodes);
  build();
  ggml_backend_alloc_ctx_tensors(weights, backend);
  int phase = 0;
  for (Tensor each = ggml_get_first_tensor(weights); each; each = ggml_get_next_tensor(weights, each)) {
    std::vector<float> values(ggml_nbytes(each) / sizeof(float));
    for (float& value : values) value = each->type == GGML_TYPE_F32 ? std::sin(++phase * 1.7f) / 4 : 0;
    ggml_backend_tensor_set(each, values.data(), 0, ggml_nbytes(each));
  }
  ggml_gallocr_alloc_graph(ggml_gallocr_new(ggml_backend_get_default_buffer_type(backend)), graph);
  ggml_backend_graph_compute(backend, graph);
  for (int number = 0; number < ggml_graph_n_nodes(graph); number++) {
    Tensor node = ggml_graph_node(graph, number);
    if (!(node->flags & GGML_TENSOR_FLAG_OUTPUT)) continue;
    std::vector<float> values(ggml_nelements(node));
    ggml_backend_tensor_get(node, values.data(), 0, ggml_nbytes(node));
    expect(node->name, "<f4", {ggml_nelements(node)}, values.data());
  }
  ggml_backend_free(backend);
}
