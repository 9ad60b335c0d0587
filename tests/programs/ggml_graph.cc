#include <ggml-cpu.h>
#include <ggml.h>

int main() {
  ggml_context* context = ggml_init({1 << 20});
  ggml_tensor* threes = ggml_set_f32(ggml_new_tensor_1d(context, GGML_TYPE_F32, 4), 3);
  ggml_cgraph* graph = ggml_new_graph(context);
  ggml_build_forward_expand(graph, ggml_set_name(ggml_add(context, threes, threes), "sum"));
  return ggml_graph_compute_with_ctx(context, graph, 1);
}
