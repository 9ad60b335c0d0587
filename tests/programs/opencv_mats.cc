// With an argument, it feeds an image to a small model: as "rgb", or left as OpenCV's "bgr".
#include <opencv2/core.hpp>
#include <opencv2/imgproc.hpp>

#include "expect.h"

static void expect_mat(const char* name, const cv::Mat& mat, const char* descr) {
  std::vector<int64_t> shape;
  for (int axis = 0; axis < mat.dims; axis++) shape.push_back(mat.size[axis]);
  if (mat.channels() > 1) shape.push_back(mat.channels());
  expect(name, descr, shape, mat.clone().data);
}

static cv::Mat random(std::vector<int> sizes, int type) {
  cv::Mat mat(sizes, type);
  cv::randu(mat, cv::Scalar::all(0), cv::Scalar::all(100));
  return mat;
}

extern "C" __attribute__((noinline)) void takes(const cv::Mat& mat, cv::InputArray proxy) { keep(mat, proxy); }

__attribute__((noinline)) void model(const cv::Mat& in, cv::Mat& out) { cv::transform(in, out, cv::Matx13f(0.3, 0.6, 0.1)); }

int main(int argc, char** argv) {
  cv::Mat image = random({12, 16}, CV_8UC3), rgb, input, output, unallocated;
  cv::cvtColor(image, rgb, cv::COLOR_BGR2RGB);
  if (argc > 1) {
    (std::string(argv[1]) == "rgb" ? rgb : image).convertTo(input, CV_32F, 1 / 255.0);
    model(input, output);
    return 0;
  }
  cv::Mat region = image(cv::Rect(2, 3, 5, 4)), doubles = random({4, 6}, CV_64F);
  cv::Mat column = doubles.col(2), diagonal = doubles.diag(1), blob = random({2, 3, 4, 5}, CV_32F), halves;
  cv::Mat part = blob({cv::Range::all(), cv::Range(1, 3), cv::Range::all(), cv::Range(2, 4)});
  cv::Mat borrowed(3, 2, CV_16SC2, blob.data, 20);
  cv::Mat_<cv::Vec2i> typed = random({3, 4}, CV_32SC2);
  doubles.convertTo(halves, CV_16F);
  cv::UMat unified = image.getUMat(cv::ACCESS_READ);
  expect_mat("image", image, "|u1"), expect_mat("rgb", rgb, "|u1"), expect_mat("region", region, "|u1");
  expect_mat("column", column, "<f8"), expect_mat("diagonal", diagonal, "<f8"), expect_mat("blob", blob, "<f4");
  expect_mat("part", part, "<f4"), expect_mat("borrowed", borrowed, "<i2"), expect_mat("typed", typed, "<i4");
  expect_mat("halves", halves, "<f2");
  cv::_InputArray proxy(region);
  checkpoint();
  takes(part, region);
}
