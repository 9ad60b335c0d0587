// One graph, computed many times, while one element of a large weight is changed past ggml.
// One weight is on the heap, and the other in a file that is mapped as llama.cpp maps a model.
#include <fcntl.h>
#include <ggml-backend.h>
#include <ggml-cpu.h>
#include <ggml.h>
#include <sys/mman.h>
#include <unistd.h>

#include <vector>

int main() {
  constexpr int width = 64, rows = 5000, changed = 1234 * width, bytes = 4 * width * rows;
  std::vector<float> values(width * rows), x_values(width, 1), products(2 * rows);
  int file = open("weight", O_RDWR | O_CREAT | O_TRUNC, 0600);
  if (write(file, values.data(), bytes) != bytes) return 1;
  void* mapped = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, open("weight", O_RDONLY), 0);

  ggml_backend_t cpu = ggml_backend_cpu_init();
  ggml_context* context = ggml_init({1 << 20, nullptr, true});
  ggml_tensor* x = ggml_new_tensor_1d(context, GGML_TYPE_F32, width);
  x->data = x_values.data();
  ggml_set_input(x);
  ggml_cgraph* graph = ggml_new_graph(context);
  for (int n = 0; n < 2; n++) {
    ggml_tensor* weight = ggml_new_tensor_2d(context, GGML_TYPE_F32, width, rows);
    weight->data = n ? mapped : values.data();
    ggml_tensor* product = ggml_mul_mat(context, weight, x);
    product->data = &products[n * rows];
    ggml_build_forward_expand(graph, product);
  }
  for (int step = 0; step < 30; step++) {
    float value = step;
    if (step == 10) values[changed] = value;
    if (step == 20 && pwrite(file, &value, 4, 4 * changed) != 4) return 1;
    ggml_backend_graph_compute(cpu, graph);
  }
}
