// `dump`: holds a square matrix, 8192 wide unless a width follows, and times its own write() of it before each checkpoint.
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

int main(int argc, char** argv) {
  if (argv[1] == std::string("stops")) {
    for (int round = 0; round < 5; round++)
      printf("stop %g\n", seconds([] { for (int i = 0; i < 1000; i++) checkpoint(nullptr, 0); }) / 1000);
    return 0;
  }
  size_t side = argc > 2 ? std::stoul(argv[2]) : 8192;
  std::vector<float> data(side * side);
  for (size_t i = 0; i < data.size(); i++) data[i] = i % 1000;
  while (true) {
    double taken = seconds([&] {
      int file = open("own.bin", O_WRONLY | O_CREAT, 0666);
      for (ssize_t done = 0, size = data.size() * 4, written; done < size; done += written)
        if ((written = write(file, (char*)data.data() + done, size - done)) < 0) _exit(1);
      close(file);
    });
    unlink("own.bin");
    checkpoint(data.data(), taken);
  }
}
