// Optimised, `image` lives in registers, and its pitch is gone by the time of the checkpoint.
struct Image {
  float* pixels;
  long pitch, rows, cols;
};
float values[64];

extern "C" __attribute__((noipa)) void checkpoint() { asm volatile("" : : : "memory"); }

__attribute__((noipa)) float corner(float* data, long rows, long cols, const long* pitch) {
  Image image{data, *pitch, rows, cols};
  checkpoint();
  return image.pixels[image.rows] + image.pixels[image.cols];
}

int main() {
  long pitch = 8;
  return corner(values, 2, 3, &pitch);
}
