// Three layers on a GPU, with their results in plain, pooled and managed memory. It writes those to files.
#include <cstdio>
#include <numeric>
#include <vector>

constexpr int rows = 4, columns = 8, count = rows * columns;

__global__ void mirror_rows(const float* in, float* out) {
  __shared__ float row[columns];
  int at = blockIdx.x * columns + threadIdx.x;
  float multiples[3] = {in[at], 2 * in[at], 3 * in[at]};
  row[threadIdx.x] = in[at];
  __syncthreads();
  out[at] = row[columns - 1 - threadIdx.x] + multiples[threadIdx.x % 3];  // in the kernel
}

__attribute__((noinline)) void layer(const float* in, float* out, int size) {
  mirror_rows<<<size / columns, columns>>>(in, out);
}

__attribute__((noinline)) void launched(const float* plain, const float* pooled, const float* managed) {}

void save(const char* name, const float* values) {
  std::vector<float> copy(count);
  cudaMemcpy(copy.data(), values, count * sizeof(float), cudaMemcpyDefault);
  FILE* file = std::fopen(name, "wb");
  std::fwrite(copy.data(), sizeof(float), count, file);
  std::fclose(file);
}

int main() {
  constexpr size_t bytes = count * sizeof(float);
  std::vector<float> values(count);
  std::iota(values.begin(), values.end(), 1.0f);
  float *in, *plain, *pooled, *managed;
  cudaMalloc(&in, bytes);
  cudaMalloc(&plain, bytes);
  cudaMallocAsync(&pooled, bytes, nullptr);
  cudaMallocManaged(&managed, bytes);
  cudaMemcpy(in, values.data(), bytes, cudaMemcpyHostToDevice);
  layer(in, plain, count);
  layer(plain, pooled, count);
  layer(pooled, managed, count);
  launched(plain, pooled, managed);
  save("plain.bin", plain);
  save("pooled.bin", pooled);
  save("managed.bin", managed);
  std::printf("result %s\n", cudaGetErrorName(cudaDeviceSynchronize()));
}
