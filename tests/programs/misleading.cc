// Values that are easy to read wrongly. Each element is 10 * row + column, counted from 1.
#include <fcntl.h>
#include <sys/mman.h>

#include <opencv2/core.hpp>

#define ARMA_DONT_USE_WRAPPER
#include <armadillo>

struct Grid {
  float* data;
  int rows, cols;
};

union {
  int words[2];
  double value;
} nameless[2] = {{{1, 2}}}, *to_nameless = nameless;

extern "C" __attribute__((noipa)) void kernel(cv::Mat* mat) {}
extern "C" __attribute__((noipa)) void grow(cv::Mat* mat) { *mat = cv::Mat(1, 3, CV_32F, cv::Scalar(5)); }

int main() {
  arma::fmat matrix = {{11, 12, 13}, {21, 22, 23}};
  arma::fvec column = matrix.col(1);
  arma::fcube cube(2, 3, 2);
  cube.slice(0) = matrix, cube.slice(1) = -matrix;
  auto part = matrix.cols(0, 1);
  Grid grid{matrix.memptr(), 2, 3};
  float* mapped = (float*)mmap(nullptr, 4 << 12, PROT_READ, MAP_SHARED, open("weights.bin", O_RDONLY), 4096);
  cv::Mat mat(2, 2, CV_32F, cv::Scalar(7));
  kernel(&mat);
  grow(&mat);
}
