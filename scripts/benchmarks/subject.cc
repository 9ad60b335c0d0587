// `dump`: holds a 256 MiB matrix, and times its own write() of it before each checkpoint.
// `stops`: times calls of a function that has a breakpoint.
#include <fcntl.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <string>
#include <vector>

extern "C" __attribute__((noinline)) void checkpoint(const float* data, double write_seconds) { asm volatile(""); }

template <class Work>
double seconds(Work work) {
  auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

int main(int, char** argv) {
  if (argv[1] == std::string("stops")) {
    for (int round = 0; round < 5; round++)
      printf("stop %g\n", seconds([] { for (int i = 0; i < 1000; i++) checkpoint(nullptr, 0); }) / 1000);
    return 0;
  }
  std::vector<float> data(8192 * 8192);
  for (size_t i = 0; i < data.size(); i++) data[i] = i % 1000;
  while (true) {
    double taken = seconds([&] {
      int file = open("own.bin", O_WRONLY | O_CREAT, 0666);
      if (write(file, data.data(), data.size() * 4) < 0) _exit(1);
      close(file);
    });
    unlink("own.bin");
    checkpoint(data.data(), taken);
  }
}
