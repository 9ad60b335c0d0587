// Decodes COUNT tokens one by one on one thread, and prints the time of each.
#include <llama.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>

int main(int, char** argv) {
  llama_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
  llama_model_params model_options = llama_model_default_params();
  model_options.n_gpu_layers = 0;
  llama_context_params options = llama_context_default_params();
  options.n_ctx = 1024, options.n_threads = options.n_threads_batch = 1;
  llama_context* context = llama_init_from_model(llama_model_load_from_file(argv[1], model_options), options);
  for (llama_token token = 0; token < atoi(argv[2]); token++) {
    auto start = std::chrono::steady_clock::now();
    llama_decode(context, llama_batch_get_one(&token, 1));
    printf("%g\n", std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
}
