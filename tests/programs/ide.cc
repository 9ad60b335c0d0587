#include <vector>

struct Image {
  int rows, cols, pitch;
  float* pixels;
};

__attribute__((noinline)) void show(Image& wide, Image* small) {
  volatile int rows = wide.rows + small->rows;  // the stop
}

int main() {
  std::vector<float> values(1000);
  for (int i = 0; i < 1000; i++) values[i] = i;
  Image wide{2, 250, 300, values.data()}, small{2, 2, 3, values.data()};
  for (int round = 0; round < 2; round++) {
    show(wide, &small);
    values[300 + 207] = -1;
  }
}
