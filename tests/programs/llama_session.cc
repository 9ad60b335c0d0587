// Decodes a prompt and then token by token, and now and then goes back, or clears or restores the KV cache.
#include <llama.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

int main(int, char** argv) {
  llama_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
  llama_model_params model_options = llama_model_default_params();
  model_options.n_gpu_layers = 0;
  llama_context_params options = llama_context_default_params();
  options.n_ctx = 512, options.n_threads = options.n_threads_batch = 2;
  llama_context* context = llama_init_from_model(llama_model_load_from_file(argv[1], model_options), options);
  llama_memory_t memory = llama_get_memory(context);
  std::vector<llama_token> prompt(atoi(argv[2]), 3);
  llama_decode(context, llama_batch_get_one(prompt.data(), prompt.size()));
  std::vector<uint8_t> saved(llama_state_seq_get_size(context, 0));
  llama_state_seq_get_data(context, saved.data(), saved.size(), 0);
  for (llama_token token = 0; token < 22; token++) {
    if (token == 9) llama_memory_seq_rm(memory, 0, prompt.size() - 2, -1);
    if (token == 14) llama_memory_clear(memory, true);
    if (token == 18) llama_state_seq_set_data(context, saved.data(), saved.size(), 0);
    llama_decode(context, llama_batch_get_one(&token, 1));
    printf("result %a\n", llama_get_logits(context)[5]);
  }
}
