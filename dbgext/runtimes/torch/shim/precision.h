// Says, as one number, how precisely an operator on a CUDA device may compute. precision.py reads it.
#pragma once

#include <ATen/Context.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <unordered_map>

namespace dbgext {
namespace precision {

// These two are also in precision.py, in this order.
enum class Setting {
  MatmulTf32,
  ConvolutionTf32,
  RnnTf32,
  Tf32Suspended,
  Float16Reduction,
  Bfloat16Reduction,
  Float16Accumulation,
  NarrowMathAttention,
  Deterministic,
  DeterministicWarnsOnly,
  Cudnn,
  CudnnBenchmark,
  CudnnDeterministic,
  FlashAttention,
  EfficientAttention,
  CudnnAttention,
  MathAttention,
};

enum class Kernel {
  Product = 32,
  CudnnConvolution,
  DepthwiseConvolution,
  CudnnRnn,
  FlashAttention,
  EfficientAttention,
  CudnnAttention,
  MathAttention,
  Atomics,
};

template <class Place>
constexpr uint64_t bit(Place place, bool is_set = true) {
  return uint64_t(is_set) << int(place);
}

template <class Result, class Context, class Backend, class Operation>
bool uses_tf32(const Context& context, Result (Context::*get)(Backend, Operation) const, Setting setting) {
  bool is_matmul = setting == Setting::MatmulTf32;
  bool is_rnn = setting == Setting::RnnTf32;
  if constexpr (std::is_enum_v<Result>) {
    Operation operation = is_matmul ? Operation::MATMUL : is_rnn ? Operation::RNN : Operation::CONV;
    return (context.*get)(Backend::CUDA, operation) == Result::TF32;
  } else {  // torch 2.9 has strings
    return (context.*get)("cuda", is_matmul ? "matmul" : is_rnn ? "rnn" : "conv") == "tf32";
  }
}

// The old setters write the new table too. The old getters throw once a program has used the new setters.
template <class Context>
uint64_t tf32_bit(const Context& context, Setting setting) {
  if constexpr (requires { &Context::float32Precision; }) {
    return bit(setting, uses_tf32(context, &Context::float32Precision, setting));
  } else {
    return bit(setting, setting == Setting::MatmulTf32 ? context.allowTF32CuBLAS() : context.allowTF32CuDNN());
  }
}

template <class Option>
bool allows_narrow_reduction(Option option) {
  if constexpr (std::is_enum_v<Option>) {
    return option == Option::AllowReducedPrecisionWithSplitK;
  } else {
    return option;
  }
}

template <class Context>
bool accumulates_in_float16(const Context& context) {
  if constexpr (requires { context.allowFP16AccumulationCuBLAS(); }) {
    return context.allowFP16AccumulationCuBLAS();
  } else {
    return false;
  }
}

}  // namespace precision

// Returns the settings that the calling thread's next operator runs under.
inline uint64_t precision_settings() {
  using namespace precision;
  const at::Context& context = at::globalContext();
  uint64_t bits = tf32_bit(context, Setting::MatmulTf32);
  bits |= tf32_bit(context, Setting::ConvolutionTf32);
  bits |= tf32_bit(context, Setting::RnnTf32);
  bits |= bit(Setting::Tf32Suspended, at::NoTF32Guard::should_disable_tf32());
  bits |= bit(Setting::Float16Reduction, allows_narrow_reduction(context.allowFP16ReductionCuBLAS()));
  bits |= bit(Setting::Bfloat16Reduction, allows_narrow_reduction(context.allowBF16ReductionCuBLAS()));
  bits |= bit(Setting::Float16Accumulation, accumulates_in_float16(context));
  bits |= bit(Setting::NarrowMathAttention, context.allowFP16BF16ReductionMathSDP());
  bits |= bit(Setting::Deterministic, context.deterministicAlgorithms());
  bits |= bit(Setting::DeterministicWarnsOnly, context.deterministicAlgorithmsWarnOnly());
  bits |= bit(Setting::Cudnn, context.userEnabledCuDNN());
  bits |= bit(Setting::CudnnBenchmark, context.benchmarkCuDNN());
  bits |= bit(Setting::CudnnDeterministic, context.deterministicCuDNN());
  bits |= bit(Setting::FlashAttention, context.userEnabledFlashSDP());
  bits |= bit(Setting::EfficientAttention, context.userEnabledMemEfficientSDP());
  bits |= bit(Setting::CudnnAttention, context.userEnabledCuDNNSDP());
  bits |= bit(Setting::MathAttention, context.userEnabledMathSDP());
  return bits;
}

// Returns what a nested operator, such as "aten::addmm", shows of the one around it, or 0.
inline uint64_t kernel_bit(std::string_view name) {
  using precision::Kernel;
  // It is never freed, since operators may still run while the program exits.
  static const auto& kernels = *new std::unordered_map<std::string_view, Kernel>{
      {"mm", Kernel::Product},
      {"addmm", Kernel::Product},
      {"bmm", Kernel::Product},
      {"baddbmm", Kernel::Product},
      {"addbmm", Kernel::Product},
      {"addmm_activation", Kernel::Product},
      {"slow_conv2d_forward", Kernel::Product},
      {"slow_conv_dilated2d", Kernel::Product},
      {"slow_conv_dilated3d", Kernel::Product},
      {"slow_conv_transpose2d", Kernel::Product},
      {"slow_conv_transpose3d", Kernel::Product},
      {"cudnn_convolution", Kernel::CudnnConvolution},
      {"cudnn_convolution_transpose", Kernel::CudnnConvolution},
      {"conv_depthwise2d", Kernel::DepthwiseConvolution},
      {"conv_depthwise3d", Kernel::DepthwiseConvolution},
      {"cudnn_rnn", Kernel::CudnnRnn},
      {"scaled_dot_product_flash_attention", Kernel::FlashAttention},
      {"scaled_dot_product_efficient_attention", Kernel::EfficientAttention},
      {"scaled_dot_product_cudnn_attention", Kernel::CudnnAttention},
      {"scaled_dot_product_attention_math", Kernel::MathAttention},
      {"index_add", Kernel::Atomics},
      {"scatter_add", Kernel::Atomics},
      {"scatter_reduce", Kernel::Atomics},
      {"nll_loss2d_forward", Kernel::Atomics},
      {"embedding_dense_backward", Kernel::Atomics},
      {"embedding_bag_dense_backward", Kernel::Atomics},
      {"cumsum", Kernel::Atomics},
  };
  constexpr std::string_view own = "aten::";
  name.remove_prefix(name.starts_with(own) ? own.size() : 0);
  name = name.substr(0, name.find('.'));
  name.remove_prefix(name.starts_with('_'));
  name.remove_suffix(name.ends_with('_'));
  auto found = kernels.find(name);
  return found == kernels.end() ? 0 : precision::bit(found->second);
}

}  // namespace dbgext
