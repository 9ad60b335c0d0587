// A chain of primitives with awkward arguments. Each line that it prints says what it asked of the library.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <dnnl.hpp>
#include <string>

using namespace dnnl;
using tag = memory::format_tag;
using type = memory::data_type;
using flag = normalization_flags;
constexpr auto inference = prop_kind::forward_inference;

#if DNNL_VERSION_MAJOR >= 3
#define MAKE(kind, attributes, ...) kind(kind::primitive_desc(cpu, __VA_ARGS__, attributes))
#define ALSO(...) __VA_ARGS__,
#else
#define MAKE(kind, attributes, ...) kind(kind::primitive_desc(kind::desc(__VA_ARGS__), attributes, cpu))
#define ALSO(...)
#endif

int main() {
  engine cpu(engine::kind::cpu, 0);
  stream queue(cpu);
  int seed = 0;
  auto tensor = [&](memory::dims dims, type element = type::f32) {
    tag order = dims.size() == 1 ? tag::a : dims.size() == 2 ? tag::ab : tag::abcd;
    memory made({dims, element, order}, cpu);
    for (size_t i = 0; element == type::f32 && i < made.get_desc().get_size() / 4; i++)
      ((float*)made.get_data_handle())[i] = 1.5 + std::sin(++seed);
    return made;
  };
  auto of = [](memory& m) { return m.get_desc(); };
  auto run = [&](primitive work, std::unordered_map<int, memory> given, std::string asked) {
    work.execute(queue, given);
    std::replace(asked.begin(), asked.end(), '\n', ' ');
    printf("result {%s}\n", asked.c_str());
  };
  primitive_attr plain, fused, scaled;

  auto x = tensor({2, 4, 9, 8}), filter = tensor({6, 4, 3, 2}), bias = tensor({6});
  auto y = tensor({2, 6, 5, 7}), gate = tensor({1, 6, 1, 1});
  post_ops after;
  after.append_sum(0.5);
#if DNNL_VERSION_MAJOR >= 3
  after.append_eltwise(algorithm::eltwise_clip, -1.5, 600);
#else
  after.append_eltwise(1, algorithm::eltwise_clip, -1.5, 600);
#endif
  after.append_binary(algorithm::binary_mul, of(gate));
  fused.set_post_ops(after);
  run(MAKE(convolution_forward, fused, inference, algorithm::convolution_direct, of(x), of(filter), of(bias), of(y),
           {2, 1}, {0, 1}, {1, 0}, {1, 1}),
      {{DNNL_ARG_SRC, x}, {DNNL_ARG_WEIGHTS, filter}, {DNNL_ARG_BIAS, bias}, {DNNL_ARG_DST, y},
       {DNNL_ARG_ATTR_MULTIPLE_POST_OP(2) | DNNL_ARG_SRC_1, gate}},
      R"("op": "convolution", "kind": "convolution",
         "inputs": {"src": "input", "weights": null, "bias": null, "post_op_2.src_1": null, "dst": null},
         "arguments": {"strides": [2, 1], "dilations": [0, 1], "padding_l": [1, 0], "padding_r": [1, 1], "post_ops": [
           {"kind": "sum", "scale": 0.5, "zero_point": 0},
           {"kind": "eltwise", "alg_kind": "eltwise_clip", "alpha": -1.5, "beta": 600, "scale": 1},
           {"kind": "binary", "alg_kind": "binary_mul"}]})");

  auto normal = tensor({2, 6, 5, 7}), mean = tensor({6}), variance = tensor({6}), scale = tensor({6}), shift = tensor({6});
  std::unordered_map<int, memory> norm = {{DNNL_ARG_SRC, y}, {DNNL_ARG_DST, normal}, {DNNL_ARG_MEAN, mean},
                                          {DNNL_ARG_VARIANCE, variance}, {DNNL_ARG_SCALE, scale}, {DNNL_ARG_SHIFT, shift}};
  run(MAKE(batch_normalization_forward, plain, prop_kind::forward_training, of(y), ALSO(of(y)) 0.25,
           flag::use_scale | flag::use_shift),
      norm, R"("op": "batch_normalization", "kind": "normalization", "inputs": {"src": [0, 0], "scale": null, "shift": null},
               "arguments": {"prop_kind": "forward_training", "epsilon": 0.25, "flags": ["use_scale", "use_shift"]})");
  run(MAKE(batch_normalization_forward, plain, inference, of(y), ALSO(of(y)) 0.125, flag::use_global_stats),
      {{DNNL_ARG_SRC, y}, {DNNL_ARG_DST, normal}, {DNNL_ARG_MEAN, mean}, {DNNL_ARG_VARIANCE, variance}},
      R"("op": "batch_normalization", "kind": "normalization", "inputs": {"src": [0, 0], "mean": [1, 1], "variance": [1, 2]},
         "arguments": {"epsilon": 0.125, "flags": ["use_global_stats"]})");
  run(MAKE(eltwise_forward, plain, inference, algorithm::eltwise_gelu_erf, of(y), ALSO(of(y)) 0.f, 0.f),
      {{DNNL_ARG_SRC, normal}, {DNNL_ARG_DST, normal}},
      R"("op": "eltwise", "kind": "activation", "inputs": {"src": [2, 0]}, "arguments": {"alg_kind": "eltwise_gelu_erf"})");
  run(MAKE(eltwise_forward, plain, inference, algorithm::eltwise_linear, of(y), ALSO(of(y)) 2.f, 3.f),
      {{DNNL_ARG_SRC, normal}, {DNNL_ARG_DST, normal}},
      R"("op": "eltwise", "kind": "elementwise", "inputs": {"src": [3, 0]}, "arguments": {"alpha": 2, "beta": 3})");

  auto small = tensor({2, 6, 2, 4}), other = tensor({2, 6, 2, 4});
  run(MAKE(pooling_forward, plain, inference, algorithm::pooling_avg_exclude_padding, of(y), of(small), {2, 2}, {3, 2},
           ALSO({0, 0}) {0, 1}, {0, 0}),
      {{DNNL_ARG_SRC, normal}, {DNNL_ARG_DST, small}},
      R"("op": "pooling", "kind": "pooling", "inputs": {"src": [4, 0]}, "arguments":
         {"alg_kind": "pooling_avg_exclude_padding", "strides": [2, 2], "kernel": [3, 2], "padding_l": [0, 1]})");
  run(MAKE(lrn_forward, plain, inference, algorithm::lrn_across_channels, of(small), ALSO(of(small)) 3, 0.5, 0.75, 2),
      {{DNNL_ARG_SRC, small}, {DNNL_ARG_DST, other}},
      R"("op": "lrn", "kind": "normalization", "inputs": {"src": [5, 0]},
         "arguments": {"local_size": 3, "alpha": 0.5, "beta": 0.75, "k": 2})");
  run(MAKE(layer_normalization_forward, plain, inference, of(small), ALSO(of(small)) 0.0625, flag::none),
      {{DNNL_ARG_SRC, other}, {DNNL_ARG_DST, other}},
      R"("op": "layer_normalization", "kind": "normalization", "inputs": {"src": [6, 0]}, "arguments": {"epsilon": 0.0625})");
  run(MAKE(softmax_forward, plain, inference, ALSO(algorithm::softmax_accurate, of(small)) of(small), 2),
      {{DNNL_ARG_SRC, other}, {DNNL_ARG_DST, other}},
      R"("op": "softmax", "kind": "softmax", "inputs": {"src": [7, 0]}, "arguments": {"axis": 2, "alg_kind": "softmax_accurate"})");

  // The same memory under other descriptors.
  memory left({{12, 8}, type::f32, tag::ab}, cpu, small.get_data_handle());
  memory right({{8, 12}, type::f32, tag::ba}, cpu, other.get_data_handle());
  auto product = tensor({12, 12}), codes = tensor({12, 12}, type::s8);
  run(MAKE(matmul, plain, of(left), of(right), of(product)),
      {{DNNL_ARG_SRC, left}, {DNNL_ARG_WEIGHTS, right}, {DNNL_ARG_DST, product}},
      R"("op": "matmul", "kind": "matmul", "inputs": {"src": [5, 0], "weights": [8, 0]}, "arguments": {})");

  std::unordered_map<int, memory> given = {{DNNL_ARG_SRC, product}, {DNNL_ARG_DST, codes}};
#if DNNL_VERSION_MAJOR >= 3
  scaled.set_scales_mask(DNNL_ARG_DST, 0);
  scaled.set_zero_points_mask(DNNL_ARG_DST, 0);
  given[DNNL_ARG_ATTR_SCALES | DNNL_ARG_DST] = tensor({1});
  *(int*)(given[DNNL_ARG_ATTR_ZERO_POINTS | DNNL_ARG_DST] = tensor({1}, type::s32)).get_data_handle() = 3;
  std::string rest = R"("inputs": {"src": [9, 0], "scales.dst": null, "zero_points.dst": null}, "arguments": {})";
#else
  scaled.set_output_scales(0, {0.375});
  scaled.set_zero_points(DNNL_ARG_DST, 0, {3});
  std::string rest = R"("inputs": {"src": [9, 0]}, "arguments": {"output_scales": [0.375], "zero_points.dst": 3})";
#endif
  run(reorder(product, codes, scaled), given, R"("op": "reorder", "kind": "quantize", )" + rest);

#if DNNL_VERSION_MAJOR >= 3
  run(MAKE(group_normalization_forward, plain, inference, of(y), of(y), 3, 0.5, flag::none),
      {{DNNL_ARG_SRC, y}, {DNNL_ARG_DST, normal}},
      R"("op": "group_normalization", "kind": "normalization", "inputs": {"src": [0, 0]},
         "arguments": {"groups": 3, "epsilon": 0.5})");
#endif
}
