// A kernel with a tensor in each of a GPU's kinds of memory. It never runs: a test writes a core dump of it.
struct __nv_bfloat16 {
  unsigned short __x;
};

struct Matrix {
  float* data;
  int rows, columns;
  float scales[2];
};

struct Staging {
  int count;
  float rows[2][3];
};

__device__ float table[4];
__constant__ float weights[4];
__shared__ float tile[2][4];
__shared__ Staging staging;

extern "C" __global__ void kernel(const float* in, __nv_bfloat16* halves, Matrix matrix, int n) {
  extern __shared__ float dynamic[];
  float own[4] = {in[0], in[1], in[2], in[3]};
  Staging mine = staging;
  float sum = own[n] + mine.rows[n][n] + table[n] + weights[n];
  tile[n][n] = dynamic[n] = staging.rows[n][n] = sum;
  halves[n] = {1};
  matrix.data[n] = sum;  // the stop
}
