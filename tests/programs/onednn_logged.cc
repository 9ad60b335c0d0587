// Runs one primitive through the C interface that oneDNN 2 and 3 nearly share, and names its kernel.
#include <dnnl.h>

#include <cstdio>

int main() {
  dnnl_engine_t engine;
  dnnl_stream_t stream;
  dnnl_engine_create(&engine, dnnl_cpu, 0);
  dnnl_stream_create(&stream, engine, dnnl_stream_default_flags);
  dnnl_dims_t dims = {2, 16, 5, 5};
  dnnl_primitive_desc_t description;
  dnnl_memory_t memory;
#if DNNL_VERSION_MAJOR >= 3
  dnnl_memory_desc_t layout;
  dnnl_memory_desc_create_with_tag(&layout, 4, dims, dnnl_f32, dnnl_nhwc);
  dnnl_eltwise_forward_primitive_desc_create(&description, engine, dnnl_forward_inference, dnnl_eltwise_relu,
                                             layout, layout, 0, 0, nullptr);
  dnnl_memory_create(&memory, layout, engine, DNNL_MEMORY_ALLOCATE);
#else
  dnnl_memory_desc_t layout;
  dnnl_eltwise_desc_t relu;
  dnnl_memory_desc_init_by_tag(&layout, 4, dims, dnnl_f32, dnnl_nhwc);
  dnnl_eltwise_forward_desc_init(&relu, dnnl_forward_inference, dnnl_eltwise_relu, &layout, 0, 0);
  dnnl_primitive_desc_create(&description, &relu, nullptr, engine, nullptr);
  dnnl_memory_create(&memory, &layout, engine, DNNL_MEMORY_ALLOCATE);
#endif
  const char* kernel;
  dnnl_primitive_desc_query(description, dnnl_query_impl_info_str, 0, &kernel);
  dnnl_primitive_t primitive;
  dnnl_primitive_create(&primitive, description);
  dnnl_exec_arg_t arguments[] = {{DNNL_ARG_SRC, memory}, {DNNL_ARG_DST, memory}};
  dnnl_primitive_execute(primitive, stream, 2, arguments);
  dnnl_stream_wait(stream);
  std::printf("kernel %s\n", kernel);
}
