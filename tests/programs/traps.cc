// Raises floating-point exceptions in the way that its first argument names, and prints what came of it.
#include <fenv.h>
#include <immintrin.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <barrier>
#include <cmath>
#include <cstring>
#include <thread>

#include "expect.h"

#define APART extern "C" __attribute__((noipa))

volatile float zero = 0, one = 1, huge = 3e38f;

APART float divide(float a, float b) { return a / b; }  // the scalar division
APART float multiply(float a, float b) { return a * b; }
APART long double divide_x87(long double a, long double b) { return a / b; }  // the x87 division
APART long double divide_x87_by(long double a, const double* b) { return a / *b; }
APART int truncate_x87(long double a) { return a; }
APART bool is_less_x87(long double a, long double b) { return a < b; }
APART __attribute__((target("avx"))) void divide_avx(const float* a, const float* b, float* out) {
  _mm256_storeu_ps(out, _mm256_div_ps(_mm256_loadu_ps(a), _mm256_loadu_ps(b)));
}

APART __attribute__((target("avx2,fma"))) float forms(const float* a, const double* d) {
  auto lane = [](auto vector, int number) __attribute__((always_inline, target("avx2"))) {
    asm volatile("" : "+x"(vector));
    return (float)vector[number];
  };
  volatile float kept;
  kept = lane(_mm_sqrt_ps(_mm_loadu_ps(a)), 0);
  kept = lane(_mm_div_pd(_mm_set1_pd(1), _mm_loadu_pd(d)), 0);
  __m256 left = _mm256_setr_ps(1, 1, 1, 1, 1, 1, INFINITY, 1), sum = _mm256_set1_ps(7);
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(left), "x"(_mm256_set1_ps(zero)));
  __m128 large = _mm_setr_ps(1, 1, huge, 1);
  kept = lane(_mm_mul_ps(large, large), 0);
  kept = _mm_cvttss_si32(_mm_set_ss(huge));
  __m128 opposite = _mm_setr_ps(INFINITY, INFINITY, 0, one);
  return lane(_mm_hsub_ps(opposite, opposite), 1);
}
APART __attribute__((target("avx512f"))) float divide_masked(const float* a) {
  __m512 values = _mm512_loadu_ps(a), out = _mm512_set1_ps(2);
  asm volatile("vdivps %1, %1, %0%{%2%}" : "+v"(out) : "v"(values), "Yk"((__mmask16)0xff00));
  return out[3] + out[15];
}
APART void hot_loop() {
  for (int i = 0; i < 100000; i++) divide(zero, zero);
}

void show(const char* what, double value) { printf("result %s %a flags %x\n", what, value, fetestexcept(FE_ALL_EXCEPT)); }

APART void enclosing() {
  checkpoint();
  show("inside", divide(one, zero));
  asm volatile("");
}

std::barrier gate(2);

APART void guarded(bool throws) {
  if (throws) throw 1;
  gate.arrive_and_wait();
  gate.arrive_and_wait();
}

int main(int, char** argv) {
  setvbuf(stdout, nullptr, _IOLBF, 0);
  std::string mode = argv[1];
  if (mode == "scalar") {
    show("a", divide(zero, zero));
    show("b", divide(one, zero));
    show("c", divide(zero, zero));
    show("d", multiply(huge, huge));
  } else if (mode == "avx") {
    float a[8] = {1, 2, 3, 4, 5, 0, 7, 8}, b[8] = {1, 1, 1, 1, 1, 0, 1, 1}, out[8];
    divide_avx(a, b, out);
    show("lanes", out[5] + out[7]);
  } else if (mode == "x87") {
    show("a", divide_x87(zero, zero));
    double divisor = zero;
    show("b", divide_x87_by(-one, &divisor));
  } else if (mode == "x87-store") {
    show("a", truncate_x87(huge));
  } else if (mode == "x87-compare") {
    show("a", is_less_x87(NAN, one));
    show("b", is_less_x87(zero, one));
  } else if (mode == "inside") {
    enclosing();
    show("after", divide(zero, zero));
  } else if (mode == "libm") {
    show("a", std::log(-one));
  } else if (mode == "threads") {
    std::thread early([] { gate.arrive_and_wait(), show("early", divide(zero, zero)); });
    checkpoint();
    gate.arrive_and_wait();
    early.join();
    std::thread([] { show("late", divide(one, zero)); }).join();
  } else if (mode == "during") {
    std::thread worker([] {
      gate.arrive_and_wait();
      show("inside", divide(one, zero));
      gate.arrive_and_wait();
      gate.arrive_and_wait();
      show("worker after", divide(zero, zero));
    });
    show("before", divide(zero, zero));
    try {
      guarded(true);
    } catch (int) {
    }
    show("after throw", divide(zero, zero));
    guarded(false);
    gate.arrive_and_wait();
    worker.join();
    show("after", divide(zero, zero));
  } else if (mode == "own") {
    feenableexcept(FE_OVERFLOW);
    fesetround(FE_UPWARD);
    divide_x87(zero, zero);
    checkpoint();
    show("armed", divide(one, one));
    checkpoint();
    printf("result traps %x rounding %x\n", fegetexcept(), fegetround());
    printf("result mxcsr %x\n", _mm_getcsr() & ~0x3f);
    show("after", divide(zero, zero));
  } else if (mode == "integer") {
    signal(SIGFPE, [](int) { puts("result handler"), _exit(0); });
    show("a", (int)one / (int)zero);
  } else if (mode == "forms") {
    float a[4] = {1, -2.5, 4, 9};
    double d[2] = {1, 0};
    show("a", forms(a, d));
  } else if (mode == "avx512") {
    float a[16] = {1, 0, 1, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0, 1, 5};
    show("a", divide_masked(a));
  } else if (mode == "hot") {
    hot_loop();
    show("a", multiply(huge, huge));
  } else if (mode == "reset") {
    fesetenv(FE_DFL_ENV);
    show("a", divide(zero, zero));
    execl(argv[0], argv[0], "scalar", nullptr);
  } else if (mode == "handler") {
    signal(SIGFPE, [](int) { puts("result handler"), _exit(0); });
    feenableexcept(FE_INVALID);
    show("a", divide(zero, zero));
  } else if (mode == "wait") {
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    puts("ready");
    while (access("go", F_OK)) usleep(1000);
    show("a", divide(zero, zero));
  } else if (mode == "fork") {
    if (fork() == 0) return show("child", divide(zero, zero)), 0;
    int status;
    wait(&status);
    printf("result status %d\n", status);
    show("parent", divide(zero, zero));
  }
}
