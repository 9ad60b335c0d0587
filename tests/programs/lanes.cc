// Vector divisions with 0/0 in some lanes. With no argument, nothing uses those lanes.
#include <immintrin.h>
#include <stdio.h>
#include <string.h>

#define APART extern "C" __attribute__((noipa, target("avx2")))

APART void pair(const float* a, const float* b, float* out) {
  auto load = [](const float* p) { return _mm_loadl_pi(_mm_setzero_ps(), (const __m64*)p); };
  _mm_storel_pi((__m64*)out, _mm_div_ps(load(a), load(b)));
}

APART void tail(const float* a, const float* b, float* out) {
  __m256i three = _mm256_setr_epi32(-1, -1, -1, 0, 0, 0, 0, 0);
  _mm256_maskstore_ps(out, three, _mm256_div_ps(_mm256_maskload_ps(a, three), _mm256_maskload_ps(b, three)));
}

APART void guarded(const float* a, const float* b, float* out) {
  __m128 divisor = _mm_loadu_ps(b), is_safe = _mm_cmpneq_ps(divisor, _mm_setzero_ps());
  _mm_storeu_ps(out, _mm_and_ps(is_safe, _mm_div_ps(_mm_loadu_ps(a), divisor)));
}

APART float summed(const float* a, const float* b) {
  __m128 quotients = _mm_div_ps(_mm_loadu_ps(a), _mm_loadu_ps(b));
  quotients = _mm_hadd_ps(quotients, quotients);
  return _mm_cvtss_f32(_mm_hadd_ps(quotients, quotients));
}

int main(int argc, char** argv) {
  float good[8] = {1, 2, 3, 4}, bad[8] = {1, 0, 3, 4}, out[8] = {};
  auto is = [&](const char* mode) { return argc > 1 && !strcmp(argv[1], mode); };
  bool is_summed = is("summed"), is_stored = is("stored");
  pair(good, good, out);
  printf("result %g\n", out[1]);
  tail(good, good, out);
  printf("result %g\n", out[2]);
  guarded(bad, bad, out);
  printf("result %g\n", out[1]);
  if (is_stored) tail(bad, bad, out);
  if (is_summed) printf("result %g\n", summed(bad, bad));
}
