// onednn_int8 f32|int8|int7: one convolution, in float or with uint8 activations of 8 or 7 bits.
#include <cmath>
#include <dnnl.hpp>
#include <random>
#include <string>

using namespace dnnl;
using type = memory::data_type;

int main(int, char** argv) {
  const std::string mode = argv[1];
  const bool is_float = mode == "f32";
  constexpr int C = 32, SIDE = 12;
  engine cpu(engine::kind::cpu, 0);
  stream queue(cpu);
  auto any = memory::format_tag::any;
  memory::dims image = {1, C, SIDE, SIDE}, filters = {C, C, 3, 3};
  type source_type = is_float ? type::f32 : type::u8, weight_type = is_float ? type::f32 : type::s8;
  convolution_forward::primitive_desc chosen(
      cpu, prop_kind::forward_inference, algorithm::convolution_direct, {image, source_type, any},
      {filters, weight_type, any}, {image, is_float ? type::f32 : type::s32, any}, {1, 1}, {1, 1}, {1, 1});

  std::mt19937 random(1);
  auto filled = [&](memory::dims dims, type element, float low, int top_code, const memory::desc& layout) {
    memory plain({dims, element, memory::format_tag::abcd}, cpu), result(layout, cpu);
    for (int i = 0; i < dims[0] * dims[1] * dims[2] * dims[3]; i++) {
      float value = std::uniform_real_distribution<float>(low, 1)(random);
      if (is_float) ((float*)plain.get_data_handle())[i] = value;
      else ((uint8_t*)plain.get_data_handle())[i] = std::lround(value * top_code);
    }
    reorder(plain, result).execute(queue, plain, result);
    return result;
  };
  memory source = filled(image, source_type, 0, mode == "int7" ? 127 : 255, chosen.src_desc());
  memory weights = filled(filters, weight_type, -1, 127, chosen.weights_desc());
  memory sums(chosen.dst_desc(), cpu);
  convolution_forward(chosen).execute(queue, {{DNNL_ARG_SRC, source}, {DNNL_ARG_WEIGHTS, weights}, {DNNL_ARG_DST, sums}});
  queue.wait();
}
