// Two threads run one loop, and only one traps. The instruction after the trap is RIP-relative AVX-512.
#include <atomic>
#include <cstdio>
#include <thread>

alignas(64) float ones[16] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
std::atomic<bool> is_done;
std::atomic<long> wrong, rounds;

__attribute__((noinline, target("avx512f"))) void divide(float x) {
  float loaded;
  asm volatile("vdivss %1, %1, %%xmm1; vmovaps ones(%%rip), %%zmm2; vmovss %%xmm2, %0"
               : "=m"(loaded) : "x"(x) : "xmm1", "xmm2");
  wrong += loaded != 1;
}

int main() {
  std::thread other([] { while (!is_done) divide(1), rounds++; });
  while (!rounds) {}
  for (int i = 0; i < 40; i++) divide(0);
  is_done = true;
  other.join();
  printf("result %ld\n", wrong.load());
}
