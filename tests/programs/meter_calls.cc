// Gives Python the meter, on the stand-in driver. A function that returns text returns what it threw.
#include "../../dbgext/capture/sources/cuda/meter.h"

using namespace dbgext;
using cuda::Meter;

namespace {

template <class Body>
const char* thrown(Body body) {
  static std::string text;
  try {
    body();
    return nullptr;
  } catch (const std::runtime_error& error) {
    text = error.what();
    return text.c_str();
  }
}

// The stand-in has too few processors for several teams of blocks.
void pretend_to_have(int processors) {
  static int pretended;
  pretended = processors;
  static const auto real = cuda::driver().cuDeviceGetAttribute;
  const_cast<cuda::Driver&>(cuda::driver()).cuDeviceGetAttribute = [](int* value, int attribute, int device) {
    const int status = real(value, attribute, device);
    if (attribute == cuda::device_attribute_multiprocessor_count) *value = pretended;
    return status;
  };
}

}  // namespace

extern "C" {

const char* meter_open(Meter** meter, int device, int processors) {
  return thrown([&] {
    pretend_to_have(processors);
    *meter = new Meter(device, "image");
  });
}

const char* meter_measure(Meter* meter, const Strided* tensor, void* stream, uint64_t tag, bool is_captured) {
  return thrown([&] { meter->measure(*tensor, stream, tag, is_captured); });
}

const char* meter_take(Meter* meter, bool* is_taken, uint64_t* tag, Measurement* result) {
  return thrown([&] { *is_taken = meter->take(*tag, *result); });
}

int meter_architecture(int device) { return Meter::architecture(device); }
bool meter_takes(const Strided* tensor) { return Meter::takes(*tensor); }
void measure_on_cpu(const Strided* tensor, Measurement* result) { *result = measure(*tensor); }
}
