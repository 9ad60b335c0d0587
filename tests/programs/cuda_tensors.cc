// An engine on the stand-in for CUDA's driver. Its kernels are slow, so a read that does not wait sees old values.
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cmath>
#include <cstring>
#include <thread>

#include "cuda_standin/types.h"
#include "expect.h"

extern "C" {
int cuInit(unsigned);
int cuDevicePrimaryCtxRetain(CUcontext*, int);
int cuDevicePrimaryCtxRelease_v2(int);
int cuDevicePrimaryCtxGetState(int, unsigned*, int*);
int cuCtxSetCurrent(CUcontext);
int cuCtxSynchronize();
int cuMemAlloc_v2(float**, size_t);
int cuMemAllocAsync(float**, size_t, CUstream);
int cuMemHostAlloc(float**, size_t, unsigned);
int cuMemcpy(void*, const void*, size_t);
int cuStreamCreate(CUstream*, unsigned);
int cuLaunchHostFunc(CUstream, CUhostFn, void*);
int cuStreamBeginCapture_v2(CUstream, CUstreamCaptureMode);
int cuStreamEndCapture(CUstream, CUgraph*);
int standin_close_gate(CUstream);
int standin_open_gates();
float* standin_translate(const float*);
}

struct DLTensor {
  void* data;
  int device, device_id, rank;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *sizes, *strides;
  uint64_t offset;
};

constexpr int kDevice = 1, kCount = 12;
static CUcontext context;
static CUstream stream;

struct Launch {
  const float* in;
  float* out;
  int count;
  float factor;
};

static void kernel(void* argument) {
  auto* launch = static_cast<Launch*>(argument);
  usleep(50000);
  for (int i = 0; i < launch->count; i++)
    standin_translate(launch->out)[i] = standin_translate(launch->in)[i] * launch->factor;
}

[[gnu::noinline]] double layer(const float* in, float* out, int count, float factor) {
  cuLaunchHostFunc(stream, kernel, new Launch{in, out, count, factor});
  return factor + count;
}

[[gnu::noinline]] void described(const DLTensor* tensor) { keep(tensor); }

static float* allocated() {
  float* pointer;
  cuMemAlloc_v2(&pointer, kCount * sizeof(float));
  return pointer;
}

// Returns the errors of a capture that is under way while `during` runs.
template <class Body>
int captured(unsigned flags, bool on_another_thread, Body during) {
  CUstream own;
  CUgraph graph;
  cuStreamCreate(&own, flags);
  int error = 0;
  auto capture = [&](auto wait) {
    cuCtxSetCurrent(context);
    error = cuStreamBeginCapture_v2(own, CU_STREAM_CAPTURE_MODE_GLOBAL);
    wait();
    error += cuStreamEndCapture(own, &graph);
  };
  if (on_another_thread)
    std::thread([&] { capture([&] { std::thread(during).join(); }); }).join();
  else
    capture(during);
  return error;
}

float *input, *hidden, *last, *pinned, *wild = reinterpret_cast<float*>(4096);
int64_t sizes[] = {4, 3}, strides[] = {1, 4};
DLTensor transposed{nullptr, 2, kDevice, 2, 2, 32, 1, sizes, strides, 0};

static double stops() {
  volatile double live = 0.25;
  errno = 77;
  layer(input, hidden, kCount, 2);
  checkpoint();  // after a launch
  live = live + errno;
  layer(input, hidden, kCount, 3);
  live = live + captured(CU_STREAM_NON_BLOCKING, false, checkpoint);
  live = live + captured(0, true, checkpoint);
  standin_close_gate(stream);
  checkpoint();  // the device is stuck
  standin_open_gates();
  return live;
}

static double layers(float factor) {
  double sum = layer(input, hidden, kCount, 2);
  sum += layer(hidden + 4, last, 8, factor);
  described(&transposed);  // between layers
  return sum + layer(last, pinned, 8, 4);
}

int main(int, char** words) {
  cuInit(0);
  cuDevicePrimaryCtxRetain(&context, kDevice);
  cuCtxSetCurrent(context);
  cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING);
  float values[kCount];
  for (int i = 0; i < kCount; i++) values[i] = i * 0.5f - 1;
  expect("values", "<f4", {3, 4}, values);
  cuMemAllocAsync(&input, sizeof values, stream);
  transposed.data = hidden = allocated();
  last = allocated();
  cuMemHostAlloc(&pinned, sizeof values, 0);
  cuMemcpy(input, values, sizeof values);
  cuCtxSynchronize();
  std::string mode = words[1];
  if (mode == "helper" || mode == "worker") {  // the driver starts a helper under cuda-gdb
    if (!fork()) _exit(mode == "helper" ? execl("/bin/true", "true", nullptr) : 0);
    wait(nullptr);
  }
  double result = mode == "stops"     ? stops()
                  : mode == "capture" ? captured(CU_STREAM_NON_BLOCKING, false, [] { layer(input, hidden, kCount, 2); })
                                      : layers(mode == "nan" ? NAN : 3);
  int error = cuCtxSynchronize();
  int is_retained = 1;
  cuDevicePrimaryCtxRelease_v2(kDevice);
  for (int i = 0; i < 500 && is_retained; i++) {  // a copy that was given up ends by itself
    cuDevicePrimaryCtxGetState(kDevice, nullptr, &is_retained);
    usleep(is_retained * 10000);
  }
  printf("result %g %d %d\n", result, error, is_retained);
}
