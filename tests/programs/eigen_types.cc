#include <Eigen/Dense>
#include <complex>
#include <unsupported/Eigen/CXX11/Tensor>

#include "expect.h"

using namespace Eigen;

template <class M>
void expect_matrix(const char* name, const M& m, const char* descr = "<f4") {
  std::vector<typename M::Scalar> values;
  for (Index row = 0; row < m.rows(); row++)
    for (Index col = 0; col < m.cols(); col++) values.push_back(m(row, col));
  expect(name, descr, M::IsVectorAtCompileTime ? std::vector<int64_t>{m.size()} : std::vector<int64_t>{m.rows(), m.cols()},
         values.data());
}

template <class T>
void expect_tensor(const char* name, const T& t) {
  std::vector<float> values;
  for (int i = 0; i < t.dimension(0); i++)
    for (int j = 0; j < t.dimension(1); j++)
      for (int k = 0; k < t.dimension(2); k++) values.push_back(t(i, j, k));
  expect(name, "<f4", {t.dimension(0), t.dimension(1), t.dimension(2)}, values.data());
}

#define MATRIX(name, ...) expect_matrix(#name, name, ##__VA_ARGS__)
#define TENSOR(name) expect_tensor(#name, name)

int main() {
  using Rows = Matrix<float, Dynamic, Dynamic, RowMajor>;
  MatrixXf dynamic = MatrixXf::Random(7, 9), empty(0, 3);
  Rows rows = Rows::Random(5, 6);
  Matrix<double, 2, 3> fixed = Matrix<double, 2, 3>::Random();
  Matrix<int, 2, 3, RowMajor> fixed_rows = Matrix<int, 2, 3, RowMajor>::Random();
  Matrix<float, 3, Dynamic> mixed = dynamic.topRows<3>();
  Matrix<float, Dynamic, Dynamic, 0, 8, 8> bounded = dynamic.topLeftCorner(3, 2);
  VectorXf vector = dynamic.col(1);
  RowVector3f row_vector(1, 2, 3);
  ArrayXXcf waves = ArrayXXcf::Random(2, 3);
  Matrix<half, 2, Dynamic> halves = dynamic.topRows<2>().cast<half>();
  float* data = dynamic.data();
  Map<Rows> map(data + 1, 4, 5);
  Map<const Matrix<float, 2, 3>, 0, OuterStride<>> padded(data, OuterStride<>(5));
  Map<MatrixXf, 0, Stride<Dynamic, 2>> strided(data, 3, 4, Stride<Dynamic, 2>(9, 2));
  Map<Rows, 0, InnerStride<>> spread(data, 3, 4, InnerStride<>(3));
  auto block = dynamic.block(1, 2, 3, 4);
  auto nested = block.block<2, 2>(1, 1);
  auto row = dynamic.row(3);
  auto column = rows.col(2);
  auto segment = vector.segment(2, 3);
  auto transposed = block.transpose();
  auto row_of_map = strided.row(1);
  Ref<MatrixXf> ref = block;
  Ref<const MatrixXf> ref_to_copy = rows;
  Ref<RowVectorXf, 0, InnerStride<>> ref_to_row = row;
  const MatrixBase<Rows>& generic = rows;
  Matrix<double, 2, 3> several[2] = {fixed, -fixed};
  auto lazy = dynamic + dynamic;
  Tensor<float, 3> tensor(2, 3, 4);
  Tensor<float, 3, RowMajor, int> row_tensor(4, 2, 3);
  TensorFixedSize<float, Sizes<2, 3, 2>> fixed_tensor;
  std::copy_n(data, 24, tensor.data()), std::copy_n(data, 24, row_tensor.data());
  std::copy_n(data, 12, fixed_tensor.data());
  TensorMap<Tensor<const float, 3, RowMajor>> tensor_map(data, 3, 2, 5);

  MATRIX(dynamic), MATRIX(empty), MATRIX(rows), MATRIX(fixed, "<f8"), MATRIX(fixed_rows, "<i4"), MATRIX(mixed);
  MATRIX(bounded), MATRIX(vector), MATRIX(row_vector), MATRIX(waves, "<c8"), MATRIX(halves, "<f2"), MATRIX(map);
  MATRIX(padded), MATRIX(strided), MATRIX(spread), MATRIX(block), MATRIX(nested), MATRIX(row), MATRIX(column);
  MATRIX(segment), MATRIX(transposed), MATRIX(row_of_map), MATRIX(ref), MATRIX(ref_to_copy), MATRIX(ref_to_row);
  MATRIX(generic), TENSOR(tensor), TENSOR(row_tensor), TENSOR(fixed_tensor), TENSOR(tensor_map);
  checkpoint();
}
