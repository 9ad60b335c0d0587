// Decodes a prompt of N tokens and then one more. With `save`, llama.cpp's own callback saves every
// contiguous float node as expected_STEP_NAME_OP.npy. With `list`, it describes each node in nodes.jsonl,
// and `list-unfused` also turns flash attention off.
#include <ggml-backend.h>
#include <llama.h>

#include "expect.h"

int step;

bool save(ggml_tensor* node, bool asking, void*) {
  if (asking || node->type != GGML_TYPE_F32 || !ggml_is_contiguous(node)) return true;
  std::vector<int64_t> shape(node->ne, node->ne + ggml_n_dims(node));
  std::vector<float> values(ggml_nelements(node));
  ggml_backend_tensor_get(node, values.data(), 0, ggml_nbytes(node));
  expect(std::to_string(step) + "_" + node->name + "_" + ggml_op_desc(node), "<f4", {shape.rbegin(), shape.rend()},
         values.data());
  if (node->name == std::string("l_out-0"))
    fflush(stdout);  // the first block is done
  return true;
}

void describe(FILE* file, ggml_tensor* tensor, bool is_node) {
  fprintf(file, R"({"step": %d, "at": %zu, "is_node": %d, "name": "%s", "op": "%s", "src": [)", step, (size_t)tensor,
          is_node, tensor->name, ggml_op_desc(tensor));
  int count = 0;
  for (ggml_tensor* source : tensor->src)
    if (source) fprintf(file, count++ ? ", %zu" : "%zu", (size_t)source);
  fprintf(file, R"(], "params": [%d)", tensor->op_params[0]);
  for (int i = 1; i < 16; i++) fprintf(file, ", %d", tensor->op_params[i]);
  fprintf(file, "]}\n");
}

bool list(ggml_tensor* node, bool, void* file) {
  for (ggml_tensor* source : node->src)
    if (source) describe((FILE*)file, source, false);
  describe((FILE*)file, node, true);
  return false;  // so the graph is not split at each node
}

int main(int argc, char** argv) {
  llama_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
  llama_model_params model_options = llama_model_default_params();
  model_options.n_gpu_layers = getenv("GGML_VK_VISIBLE_DEVICES") ? 99 : 0;
  llama_model* model = llama_model_load_from_file(argv[1], model_options);
  llama_context_params options = llama_context_default_params();
  options.n_ctx = 64;
  options.n_threads = options.n_threads_batch = 2;
  std::string mode = argc > 3 ? argv[3] : "";
  if (mode == "save") options.cb_eval = save;
  if (mode.find("list") == 0) options.cb_eval = list, options.cb_eval_user_data = fopen("nodes.jsonl", "w");
  if (mode == "list-unfused") options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  llama_context* context = llama_init_from_model(model, options);
  std::vector<llama_token> tokens(atoi(argv[2]));
  for (size_t i = 0; i < tokens.size(); i++) tokens[i] = i * 7 % 64;
  for (step = 0; step < 2; step++) {
    llama_decode(context, llama_batch_get_one(tokens.data(), step ? 1 : tokens.size()));  // the decode call
    printf("result %a\n", llama_get_logits(context)[5]);
  }
}
