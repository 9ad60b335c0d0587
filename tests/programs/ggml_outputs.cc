// One graph, computed five times. Its outputs are a view, and a tensor that a later node changes.
#include <ggml-backend.h>
#include <ggml-cpu.h>
#include <ggml.h>

#include "expect.h"

int main() {
  ggml_backend_t cpu = ggml_backend_cpu_init();
  ggml_context* context = ggml_init({1 << 20});
  ggml_tensor* x = ggml_set_name(ggml_new_tensor_2d(context, GGML_TYPE_F32, 3, 2), "x");
  ggml_set_input(x);
  ggml_tensor* squares = ggml_sqr(context, x);
  ggml_tensor* row = ggml_set_name(ggml_view_1d(context, squares, 3, squares->nb[1]), "row");
  ggml_tensor* sum = ggml_set_name(ggml_add(context, squares, x), "sum");
  ggml_cgraph* graph = ggml_new_graph(context);
  for (ggml_tensor* output : {row, sum}) {
    ggml_set_output(output);
    ggml_build_forward_expand(graph, output);
  }
  ggml_build_forward_expand(graph, ggml_scale_inplace(context, sum, 0.5));
  for (int step = 0; step < 5; step++) {
    for (int i = 0; i < 6; i++) ggml_set_f32_1d(x, i, step + i);
    ggml_backend_graph_compute(cpu, graph);
  }
  expect("row", "<f4", {3}, row->data);
  expect("sum", "<f4", {2, 3}, sum->data);
}
