// Each memory is the library's own reorder of plain data, which is therefore the expected value.
#include <dnnl.hpp>

#include "expect.h"

using namespace dnnl;
using tag = memory::format_tag;
using type = memory::data_type;

int main() {
  engine cpu(engine::kind::cpu, 0);
  stream queue(cpu);
  auto make = [&](const char* name, memory::dims dims, type element, tag layout) {
    memory plain({dims, type::f32, tag::abcd}, cpu), result({dims, element, layout}, cpu);
    auto* values = (float*)plain.get_data_handle();
    for (size_t i = 0; i < plain.get_desc().get_size() / 4; i++) values[i] = rand() % 251 - 125;
    reorder(plain, result).execute(queue, plain, result);
    queue.wait();
    expect(name, "<f4", dims, values);
    return result;
  };
  memory nhwc = make("nhwc", {2, 20, 3, 5}, type::f32, tag::nhwc);
  memory padded = make("padded", {2, 20, 3, 5}, type::f32, tag::nChw8c);
  memory brain = make("brain", {1, 17, 2, 2}, type::bf16, tag::nChw16c);
  memory weights = make("weights", {20, 12, 3, 3}, type::f32, tag::OIhw8i8o);
  memory codes = make("codes", {20, 12, 3, 3}, type::s8, tag::OIhw2i8o4i);
  memory part(padded.get_desc().submemory_desc({1, 8, 2, 5}, {1, 8, 1, 0}), cpu, padded.get_data_handle());
  dnnl_memory_t c_handle = padded.get();
  memory unset, no_buffer(padded.get_desc(), cpu, DNNL_MEMORY_NONE);
  checkpoint();
  keep(nhwc, padded, brain, weights, codes, part, c_handle, unset, no_buffer);
}
