// At -O2, GCC 12's debug info gives softmax the first row as its input in every call.
#include <cmath>
#include <cstdio>
#include <vector>

struct Matrix {
  int rows, cols;
  std::vector<float> values;
  Matrix(int rows, int cols) : rows(rows), cols(cols), values(rows * cols) {}
  float& at(int row, int col) { return values[row * cols + col]; }
};

static void softmax(const float* x, float* y, int n) {
  float sum = 0;
  for (int i = 0; i < n; i++) sum += y[i] = std::exp(x[i]);
  for (int i = 0; i < n; i++) y[i] /= sum;
}

__attribute__((noipa)) void fill(Matrix& matrix) {
  for (int i = 0; i < matrix.rows * matrix.cols; i++) matrix.values[i] = std::sin(i * i);
}

int main() {
  Matrix scores(3, 5), shares(3, 5);
  fill(scores), fill(shares);
  for (int row = 0; row < 3; row++) softmax(&scores.at(row, 0), &shares.at(row, 0), 5);
  printf("result %g\n", shares.at(2, 4));
}
