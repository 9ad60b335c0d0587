// onednn_convolutions SEED f32|int8|int7
// f32 runs three convolutions with ReLU. The others run one on 8- or 7-bit activations, and
// write the exact sums to expected_sums.npy.
#include <dnnl.hpp>
#include <random>

#include "../../../tests/programs/expect.h"

using namespace dnnl;
using tag = memory::format_tag;
using type = memory::data_type;

constexpr int C = 32, SIDE = 14;
const memory::dims image = {1, C, SIDE, SIDE}, filters = {C, C, 3, 3};
engine cpu(engine::kind::cpu, 0);
stream queue(cpu);

memory in_layout(memory from, const memory::desc& wanted) {
  if (from.get_desc() == wanted) return from;
  memory to(wanted, cpu);
  reorder(from, to).execute(queue, from, to);
  return to;
}

memory convolve(memory source, type source_type, memory weights, type weight_type, type result_type) {
  memory::desc src(image, source_type, tag::any), wei(filters, weight_type, tag::any), dst(image, result_type, tag::any);
  auto kind = prop_kind::forward_inference;
  auto direct = algorithm::convolution_direct;
#if DNNL_VERSION_MAJOR >= 3
  convolution_forward::primitive_desc chosen(cpu, kind, direct, src, wei, dst, {1, 1}, {1, 1}, {1, 1});
#else
  convolution_forward::primitive_desc chosen({kind, direct, src, wei, dst, {1, 1}, {1, 1}, {1, 1}}, cpu);
#endif
  memory result(chosen.dst_desc(), cpu);
  convolution_forward(chosen).execute(queue, {{DNNL_ARG_SRC, in_layout(source, chosen.src_desc())},
                                              {DNNL_ARG_WEIGHTS, in_layout(weights, chosen.weights_desc())},
                                              {DNNL_ARG_DST, result}});
  return result;
}

void relu(memory data) {
  auto kind = prop_kind::forward_inference;
#if DNNL_VERSION_MAJOR >= 3
  eltwise_forward::primitive_desc chosen(cpu, kind, algorithm::eltwise_relu, data.get_desc(), data.get_desc(), 0.f);
#else
  eltwise_forward::primitive_desc chosen({kind, algorithm::eltwise_relu, data.get_desc(), 0.f}, cpu);
#endif
  eltwise_forward(chosen).execute(queue, {{DNNL_ARG_SRC, data}, {DNNL_ARG_DST, data}});
}

template <class T, class Draw>
memory filled(memory::dims dims, type element, Draw draw) {
  memory result({dims, element, tag::abcd}, cpu);
  for (size_t i = 0; i < result.get_desc().get_size() / sizeof(T); i++) ((T*)result.get_data_handle())[i] = draw();
  return result;
}

int main(int, char** argv) {
  std::mt19937 random(atoi(argv[1]));
  std::string mode = argv[2];
  if (mode == "f32") {
    auto draw = [&] { return std::normal_distribution<float>()(random); };
    memory data = filled<float>(image, type::f32, draw);
    for (int layer = 0; layer < 3; layer++) {
      data = convolve(data, type::f32, filled<float>(filters, type::f32, draw), type::f32, type::f32);
      relu(data);
    }
    return 0;
  }
  memory data = filled<uint8_t>(image, type::u8, [&] { return random() % (mode == "int8" ? 256 : 128); });
  memory weights = filled<int8_t>(filters, type::s8, [&] { return int(random() % 255) - 127; });
  convolve(data, type::u8, weights, type::s8, type::s32);
  auto x = (uint8_t(*)[SIDE][SIDE])data.get_data_handle();
  auto w = (int8_t(*)[C][3][3])weights.get_data_handle();
  static int32_t sums[C][SIDE][SIDE];
  for (int out = 0; out < C; out++)
    for (int in = 0; in < C; in++)
      for (int place = 0; place < SIDE * SIDE * 9; place++) {
        int row = place / 9 / SIDE, column = place / 9 % SIDE, down = place % 9 / 3, across = place % 3;
        int from_row = row + down - 1, from_column = column + across - 1;
        if (from_row >= 0 && from_row < SIDE && from_column >= 0 && from_column < SIDE)
          sums[out][row][column] += x[in][from_row][from_column] * w[out][in][down][across];
      }
  expect("sums", "<i4", image, sums);
}
