// Pointers into the memory of cuda_lookalike.cc. It also stops inside the driver's lock.
#include <unistd.h>

#include "expect.h"

extern "C" {
void* lookalike_upload(const void* values, size_t size, bool is_pooled);
void lookalike_hold(bool is_held);
int lookalike_retained();
int cuCtxSynchronize();
}

struct DLTensor {
  void* data;
  int device, device_id, rank;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *sizes, *strides;
  uint64_t offset;
};

int main() {
  float values[12];
  for (int i = 0; i < 12; i++) values[i] = i * 0.5f - 1;
  expect("values", "<f4", {3, 4}, values);
  auto* plain = (float*)lookalike_upload(values, sizeof values, false);
  auto* pooled = (float*)lookalike_upload(values, sizeof values, true);
  auto* wild = (float*)4096;
  int64_t sizes[] = {4, 3}, strides[] = {1, 4};
  DLTensor transposed{plain, 2, 3, 2, 2, 32, 1, sizes, strides, 0};
  volatile double live = 0.25;
  errno = 77;
  lookalike_hold(true);  // first stop
  lookalike_hold(false);  // second stop
  int kept = errno;
  for (int i = 0; i < 500 && lookalike_retained(); i++) usleep(10000);
  printf("result %g %d %d %d\n", live, kept, lookalike_retained(), cuCtxSynchronize());
}
