// With GCC's -O2, `scale` begins with an instruction of ten bytes, and has a cold part that begins with a shorter one.
#include <cstdio>

unsigned long state = 1;

[[gnu::cold, gnu::noinline]] void complain(const float* values) { std::printf("rare %g\n", values[0]); }

extern "C" [[gnu::noipa]] void scale(float* values, bool is_rare) {
  state *= 0x9E3779B97F4A7C15;
  for (int n = 0; n < 8; n++) values[n] *= state >> 8 * n & 255;
  if (is_rare) {
    complain(values);
    complain(values + 1);
  }
}

int main() {
  for (int call = 0; call < 3; call++) {
    float values[8];
    for (float& each : values) each = call + 1;
    scale(values, call == 0);
    std::printf("result");
    for (float each : values) std::printf(" %g", each);
    std::printf("\n");
  }
}
