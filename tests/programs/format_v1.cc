// The program behind tests/data/run-v1. Every value is exact in float32.
#include <cmath>
#include <vector>

using Values = std::vector<float>;

__attribute__((noinline)) void run_operator(const char* name, float (*kernel)(float), const Values& x, Values& y) {
  for (size_t i = 0; i < x.size(); i++) y[i] = kernel(x[i]);
}

__attribute__((noinline)) void run_model(float first) {
  Values a(6), b(6);
  for (int i = 0; i < 6; i++) a[i] = first + i;
  run_operator("halve", [](float x) { return x / 2; }, a, b);
  run_operator("signs", [](float x) { return std::fabs(x) / x; }, b, a);  // 0 / 0 is NaN
}

int main() {
  run_model(1);
  run_model(-2);
}
