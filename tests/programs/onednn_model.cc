// Convolution, relu and pooling, twice. With an argument it saves each result, reordered by the library.
#include <cmath>
#include <dnnl.hpp>

#include "expect.h"

using namespace dnnl;
using tag = memory::format_tag;
constexpr auto f32 = memory::data_type::f32;
constexpr auto inference = prop_kind::forward_inference;

#if DNNL_VERSION_MAJOR >= 3
#define DESCRIBE(kind, ...) kind::primitive_desc(cpu, __VA_ARGS__)
#else
#define DESCRIBE(kind, ...) kind::primitive_desc(kind::desc(__VA_ARGS__), cpu)
#endif

int main(int argc, char** argv) {
  try {
    throw 0;  // before the executor starts
  } catch (int) {
  }
  engine cpu(engine::kind::cpu, 0);
  stream queue(cpu);
  auto fill = [](memory& m, int seed) {
    for (size_t i = 0; i < m.get_desc().get_size() / 4; i++) ((float*)m.get_data_handle())[i] = std::sin(i * i + seed);
  };
  auto save = [&](std::string name, memory m, memory::dims dims) {
    if (argc == 1) return;
    memory plain({dims, f32, tag::nchw}, cpu);
    reorder(m, plain).execute(queue, m, plain);
    expect(name, "<f4", dims, plain.get_data_handle());
  };
  memory::dims in{1, 20, 8, 8}, kernel{20, 20, 3, 3}, out{1, 20, 6, 6}, small{1, 20, 3, 3};
  auto any = [](memory::dims dims) { return memory::desc(dims, f32, tag::any); };
  auto conv = DESCRIBE(convolution_forward, inference, algorithm::convolution_direct, any(in), any(kernel), any(out),
                       {1, 1}, {0, 0}, {0, 0});
#if DNNL_VERSION_MAJOR >= 3
  auto relu = DESCRIBE(eltwise_forward, inference, algorithm::eltwise_relu, conv.dst_desc(), conv.dst_desc(), 0.f);
  auto pool = DESCRIBE(pooling_forward, inference, algorithm::pooling_max, conv.dst_desc(), any(small), {2, 2}, {2, 2},
                       {0, 0}, {0, 0}, {0, 0});
#else
  auto relu = DESCRIBE(eltwise_forward, inference, algorithm::eltwise_relu, conv.dst_desc(), 0.f);
  auto pool = DESCRIBE(pooling_forward, inference, algorithm::pooling_max, conv.dst_desc(), any(small), {2, 2}, {2, 2},
                       {0, 0}, {0, 0});
#endif
  memory image({in, f32, tag::nchw}, cpu), plain_weights({kernel, f32, tag::oihw}, cpu);
  memory src(conv.src_desc(), cpu), weights(conv.weights_desc(), cpu), dst(conv.dst_desc(), cpu);
  memory pooled(pool.dst_desc(), cpu);
  fill(plain_weights, 7);
  reorder(plain_weights, weights).execute(queue, plain_weights, weights);
  reorder bring_in(image, src);
  convolution_forward convolve(conv);
  eltwise_forward rectify(relu);
  pooling_forward shrink(pool);
  for (int step = 0; step < 2; step++) {
    std::string prefix = std::to_string(step) + "_";
    fill(image, step);
    save(prefix + "input", image, in);
    bring_in.execute(queue, image, src);
    convolve.execute(queue, {{DNNL_ARG_SRC, src}, {DNNL_ARG_WEIGHTS, weights}, {DNNL_ARG_DST, dst}});  // the convolution
    save(prefix + "convolution", dst, out);
    rectify.execute(queue, {{DNNL_ARG_SRC, dst}, {DNNL_ARG_DST, dst}});
    save(prefix + "eltwise", dst, out);
    shrink.execute(queue, {{DNNL_ARG_SRC, dst}, {DNNL_ARG_DST, pooled}});
    save(prefix + "pooling", pooled, small);
    if (argc > 1 && argv[1] == std::string("throw")) throw 1;  // the late throw
    printf("result %a\n", ((float*)pooled.get_data_handle())[3]);
  }
}
