// Many unconnected operators, each on its own values.
// With an argument, a few that have words and sources which only a later release would set.
#include <ggml-cpu.h>
#include <ggml.h>

#include <random>
#include <vector>

int main(int count, char**) {
  ggml_context* c = ggml_init({64 << 20});
  ggml_cgraph* graph = ggml_new_graph(c);
  std::mt19937 random;
  auto of = [&](ggml_type type, std::vector<int64_t> sizes) {
    ggml_tensor* made = ggml_new_tensor(c, type, sizes.size(), sizes.data());
    std::vector<float> values(ggml_nelements(made));
    for (float& each : values) each = std::normal_distribution<float>()(random);
    ggml_quantize_chunk(type, values.data(), made->data, 0, ggml_nrows(made), sizes[0], nullptr);
    return made;
  };
  auto f = [&](auto... sizes) { return of(GGML_TYPE_F32, {sizes...}); };
  auto half = [&](auto... sizes) { return of(GGML_TYPE_F16, {sizes...}); };
  auto counting = [&](int columns, int rows, int step, int limit) {
    ggml_tensor* made = ggml_new_tensor_2d(c, GGML_TYPE_I32, columns, rows);
    for (int i = 0; i < columns * rows; i++) ((int*)made->data)[i] = (i + 1) * step % limit;
    return made;
  };
  auto add = [&](ggml_tensor* node) { ggml_build_forward_expand(graph, node); };

  if (count > 1) {
    auto with_word = [&](ggml_tensor* node, int word, int value) {
      node->op_params[word] = value;
      add(node);
    };
    with_word(ggml_rope(c, f(32, 2, 4), counting(4, 1, 9, 99), 32, 0), 3, 1);
    with_word(ggml_l2_norm(c, f(8, 2), 0.1), 1, 1);
    with_word(ggml_swiglu(c, f(8, 2)), 1, 256);
    with_word(ggml_mul_mat(c, f(8, 2), f(8, 2)), 0, 40);
    ggml_tensor* attention = ggml_flash_attn_ext(c, f(32, 1, 2), f(32, 8, 2), f(32, 8, 2), nullptr, 0.2, 0, 0);
    attention->src[5] = counting(8, 1, 3, 8);
    add(attention);
    add(ggml_neg(c, f(8)));
    return ggml_graph_compute_with_ctx(c, graph, 1);
  }
  for (ggml_type type : {GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_Q8_0, GGML_TYPE_Q4_K}) {
    add(ggml_mul_mat(c, of(type, {256, 8, 2}), f(256, 3, 4)));
    add(ggml_get_rows(c, of(type, {256, 5}), counting(3, 1, 2, 5)));
  }
  add(ggml_mul_mat_id(c, f(16, 6, 4), f(16, 1, 3), counting(2, 3, 3, 4)));
  for (auto function : {ggml_gelu, ggml_gelu_erf, ggml_gelu_quick, ggml_silu, ggml_elu, ggml_hardswish, ggml_softplus,
                        ggml_geglu, ggml_swiglu_swapped, ggml_reglu, ggml_sum_rows, ggml_mean, ggml_cumsum, ggml_sqr})
    add(function(c, f(16, 3)));
  add(ggml_swiglu_oai(c, f(16, 3), f(16, 3), 1.7, 1));
  add(ggml_div(c, f(8, 6, 2), f(4, 3)));
  add(ggml_scale_bias(c, f(8), 0.5, 2));
  add(ggml_norm(c, f(32, 3), 0.1));
  add(ggml_l2_norm(c, f(32, 3), 0.1));
  add(ggml_mul(c, ggml_rms_norm(c, f(32, 3), 0.1), f(32)));
  ggml_tensor* soft = ggml_soft_max_ext(c, f(8, 4, 6), half(8, 4), 0.5, 8);
  ggml_soft_max_add_sinks(soft, f(6));
  add(soft);
  add(ggml_flash_attn_ext(c, f(16, 3, 4), half(16, 32, 2), half(16, 32, 2), half(32, 3), 0.25, 0, 5));
  add(ggml_rope(c, f(128, 2, 4), counting(4, 1, 7001, 30000), 128, 0));
  add(ggml_rope_ext(c, f(32, 2, 4), counting(4, 1, 9, 99), ggml_exp(c, f(8)), 16, GGML_ROPE_TYPE_NEOX, 512, 500, 0.5,
                    0.25, 1.5, 32, 2));
  add(ggml_set_rows(c, half(8, 7), f(8, 4), counting(4, 1, 3, 7)));
  add(ggml_set_rows(c, of(GGML_TYPE_Q8_0, {64, 7}), f(64, 4), counting(4, 1, 3, 7)));
  add(ggml_conv_2d(c, half(3, 2, 4, 5), f(9, 8, 4, 2), 2, 1, 1, 0, 1, 2));
  add(ggml_conv_2d_direct(c, f(3, 2, 4, 5), f(9, 8, 4, 2), 2, 1, 1, 0, 1, 2));
  add(ggml_conv_1d(c, half(3, 4, 5), f(9, 4), 2, 1, 1));
  add(ggml_pool_2d(c, f(9, 8, 2), GGML_OP_POOL_AVG, 2, 3, 1, 2, 0, 1));
  add(ggml_concat(c, f(4, 2), f(4, 3), 1));
  add(ggml_repeat(c, f(4, 2), f(8, 4, 2)));
  add(ggml_pad(c, f(4, 2), 1, 2, 0, 0));
  add(ggml_conv_3d_direct(c, f(3, 2, 2, 6), f(7, 6, 5, 4), 2, 1, 1, 1, 0, 1, 1, 2, 1, 2, 2, 3));
  add(ggml_conv_transpose_1d(c, f(3, 5, 4), f(9, 4), 2, 0, 1));
  add(ggml_conv_transpose_2d_p0(c, half(3, 2, 5, 4), f(6, 5, 4), 2));
  add(ggml_ssm_conv(c, f(8, 6, 2), f(4, 6)));
  add(ggml_pool_1d(c, f(9, 3, 2), GGML_OP_POOL_AVG, 3, 2, 1));
  add(ggml_group_norm(c, f(4, 3, 8, 2), 3, 0.1));
  add(ggml_pad_reflect_1d(c, f(6, 2), 1, 3));
  add(ggml_roll(c, f(4, 3, 2), 1, -1, 1, 0));
  add(ggml_diag_mask_inf(c, f(6, 4, 2), 2));
  add(ggml_acc(c, f(6, 4), f(2, 3), 24, 96, 96, 28));
  add(ggml_set_1d(c, f(9), f(3), 8));
  add(ggml_arange(c, -1, 2, 0.1));
  add(ggml_argsort(c, ggml_relu(c, f(40, 3)), GGML_SORT_ORDER_ASC));  // with ties
  add(ggml_argsort(c, f(8, 3), GGML_SORT_ORDER_DESC));
  add(ggml_argmax(c, f(8, 3)));
  add(ggml_cross_entropy_loss(c, f(8, 3), ggml_soft_max(c, f(8, 3))));

  add(ggml_cross_entropy_loss_back(c, f(1), f(8, 3), f(8, 3)));
  add(ggml_out_prod(c, f(5, 7, 2), f(3, 7, 4)));
  add(ggml_rms_norm_back(c, f(16, 3), f(16, 3), 0.1));
  add(ggml_soft_max_ext_back(c, f(16, 3), ggml_soft_max(c, f(16, 3)), 0.5, 0));
  add(ggml_silu_back(c, f(16, 3), f(16, 3)));
  add(ggml_rope_ext_back(c, f(32, 2, 4), counting(4, 1, 9, 99), nullptr, 32, 0, 0, 500, 1, 0, 1, 32, 2));
  add(ggml_repeat_back(c, f(8, 4, 2), f(4, 2)));
  add(ggml_get_rows_back(c, f(8, 6), counting(6, 1, 1, 4), f(8, 5)));
  ggml_graph_compute_with_ctx(c, graph, 1);
}
