#include <ATen/dlpack.h>

#include "expect.h"

int main() {
  float values[24], picked[] = {2, 6, 3, 7, 4, 8};
  for (int number = 0; number < 24; number++) values[number] = number;
  int64_t shape[] = {3, 2}, strides[] = {1, 4};
  DLTensor compact{values, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, nullptr, 0};
  DLTensor lanes = compact, scalar = compact, gpu = compact, packed = compact;
  lanes.dtype.lanes = 4, scalar.ndim = 0, gpu.device = {kDLCUDA, 0}, packed.dtype = {kDLFloat4_e2m1fn, 4, 1};
  DLManagedTensor managed{{values, {kDLCUDAHost, 0}, 2, {kDLFloat, 32, 1}, shape, strides, 8}};
  DLManagedTensorVersioned versioned{{DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION}, 0, 0, 0, managed.dl_tensor};
  expect("compact", "<f4", {3, 2}, values), expect("lanes", "<f4", {3, 2, 4}, values);
  expect("scalar", "<f4", {}, values), expect("managed", "<f4", {3, 2}, picked);
  unsigned char nibbles[] = {0x21, 0x43, 0xf7};
  float unpacked[] = {0.5, 1, 1.5, 2, 6, -6};
  packed.data = nibbles;
  DLManagedTensorVersioned padded{versioned.version, 0, 0, DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED, packed};
  expect("packed", "<f4", {3, 2}, unpacked);
  expect("versioned", "<f4", {3, 2}, picked);
  checkpoint();
}
