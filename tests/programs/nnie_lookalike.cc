// A struct with the published layout of NNIE's blob; the SDK is in no package registry.
#include "expect.h"

typedef struct hiSVP_BLOB_S {
  uint32_t enType, u32Stride;
  uint64_t u64VirAddr, u64PhyAddr;
  uint32_t u32Num;
  union {
    struct { uint32_t u32Width, u32Height, u32Chn; } stWhc;
    struct { uint32_t u32Dim; uint64_t u64VirAddrStep; } stSeq;
  } unShape;
} SVP_BLOB_S;

int main() {
  int32_t rows[12][8];
  uint8_t pixels[12][16], bytes[60];
  float values[60];
  for (int row = 0; row < 12; ++row) {
    for (int column = 0; column < 8; ++column) rows[row][column] = 0x7fffffff, pixels[row][column] = 255;
    for (int column = 0; column < 5; ++column) {
      int place = row * 5 + column;
      values[place] = (rows[row][column] = place * 1001 - 30000) / 4096.0f;
      bytes[place] = pixels[row][column] = place;
    }
  }
  uint32_t steps[] = {5, 7};
  SVP_BLOB_S features = {0, 32, (uintptr_t)rows, 0, 2, {{5, 2, 3}}};
  SVP_BLOB_S image = {1, 16, (uintptr_t)pixels, 0, 1, {{5, 4, 3}}};
  SVP_BLOB_S sequence = {5, 32, (uintptr_t)rows, 0, 2}, narrow = features, video = image;
  sequence.unShape.stSeq = {5, (uintptr_t)steps};
  narrow.u32Stride = 16, video.enType = 2;
  expect("features", "<f4", {2, 3, 2, 5}, values);
  expect("image", "|u1", {1, 3, 4, 5}, bytes);
  expect("sequence", "<f4", {12, 5}, values);
  float* pointer = values;
  keep(features, image, sequence, narrow, video, pointer);
  checkpoint();
  keep(features, image, sequence, narrow, video, pointer);
}
