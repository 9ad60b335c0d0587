// Runs the meter's own source on the CPU, as kernels for the stand-in driver. Each thread of a block is a fibre.
//
// Blocks, warps and lanes run in a new order each time, and the blocks of launches on several streams take turns.
// With $METER_FAULT set, one instruction gives wrong results.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <numeric>
#include <random>
#include <thread>
#include <utility>
#include <vector>

// Saves this fibre's stack pointer in `*from`, and goes on with the fibre whose stack is at `to`.
extern "C" [[gnu::visibility("hidden")]] void meter_switch(void** from, void* to);
asm(R"(
  .pushsection .text
meter_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
  .popsection
)");

namespace {

constexpr unsigned warp_size = 32, most_threads = 128;
enum class Stop { AtWarp, AtBlock, AtEnd };

struct Fibre {
  void* stack_pointer;
  Stop stop;
  unsigned exchanges;
  uint64_t offered[2];  // a lane may offer its next value before the others have read this one
  alignas(16) void* stack[1030];
};

Fibre fibres[most_threads];
void* scheduler;
struct {
  unsigned x;
} threadIdx, blockIdx, gridDim;

void stop(Stop where) {
  Fibre& own = fibres[threadIdx.x];
  own.stop = where;
  meter_switch(&own.stack_pointer, scheduler);
}

// Returns which of its two values each lane has offered.
unsigned offer(uint64_t value) {
  Fibre& own = fibres[threadIdx.x];
  const unsigned turn = own.exchanges++ % 2;
  own.offered[turn] = value;
  stop(Stop::AtWarp);
  return turn;
}

void __syncthreads() { stop(Stop::AtBlock); }
void __syncwarp() { stop(Stop::AtWarp); }
void __threadfence() {}
void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

unsigned long long __shfl_xor_sync(unsigned, uint64_t value, int apart) {
  const unsigned turn = offer(value);
  return fibres[threadIdx.x ^ apart].offered[turn];
}

bool __any_sync(unsigned, bool value) {
  const unsigned turn = offer(value);
  const Fibre* warp = fibres + threadIdx.x / warp_size * warp_size;
  return std::any_of(warp, warp + warp_size, [&](const Fibre& lane) { return lane.offered[turn]; });
}

// Only one fibre runs at a time.
unsigned long long atomicAdd(unsigned long long* at, uint64_t value) { return std::exchange(*at, *at + value); }
unsigned atomicExch(unsigned* at, unsigned value) { return std::exchange(*at, value); }
unsigned atomicInc(unsigned* at, unsigned most) { return std::exchange(*at, *at >= most ? 0 : *at + 1); }
unsigned atomicCAS(unsigned* at, unsigned old, unsigned value) { return std::exchange(*at, *at == old ? value : *at); }

float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
double __longlong_as_double(long long bits) { return std::bit_cast<double>(bits); }
long long __double_as_longlong(double value) { return std::bit_cast<long long>(value); }
int __double2hiint(double value) { return __double_as_longlong(value) >> 32; }
double __hiloint2double(unsigned high, unsigned low) { return __longlong_as_double(uint64_t(high) << 32 | low); }
uint64_t __umul64hi(uint64_t one, uint64_t other) { return (unsigned __int128)one * other >> 64; }

// As on a GPU, a NaN loses, and -0 is less than 0.
template <class T>
T min(T one, T other) {
  return one != one || other < one || (other == one && std::signbit(other)) ? other : one;
}

template <class T>
T max(T one, T other) {
  return one != one || other > one || (other == one && !std::signbit(other)) ? other : one;
}

const auto halves = [] {
  std::vector<float> values(1 << 16);
  for (unsigned bits = 0; bits < values.size(); bits++) values[bits] = std::bit_cast<_Float16>(uint16_t(bits));
  return values;
}();

float from_half(uint16_t bits) { return halves[bits]; }

template <class Choose>
unsigned chosen_halves(unsigned one, unsigned other, Choose choose) {
  auto half = [&](uint16_t first, uint16_t second) -> unsigned {
    return __float_as_uint(choose(halves[first], halves[second])) == __float_as_uint(halves[first]) ? first : second;
  };
  return half(one, other) | half(one >> 16, other >> 16) << 16;
}

const bool is_faulty = getenv("METER_FAULT");

unsigned pair_min(unsigned one, unsigned other) { return chosen_halves(one, other, min<float>); }
unsigned pair_max(unsigned one, unsigned other) { return chosen_halves(one, other, max<float>); }

unsigned pair_count_zeros(unsigned counts, unsigned pair) {
  auto half = [](uint16_t count, uint16_t value) -> unsigned {
    return halves[value] == 0 && !is_faulty ? std::bit_cast<uint16_t>(_Float16(halves[count] + 1)) : count;
  };
  return half(counts, pair) | half(counts >> 16, pair >> 16) << 16;
}

// It reads, so that an address outside the allocation shows.
void prefetch(const volatile char* address) { [[maybe_unused]] char byte = *address; }

void launch(void (*body)(const void*), unsigned blocks, unsigned threads, const void* job);

}  // namespace

#define __CUDACC__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __shared__ static
#define DBGEXT_KERNEL(name, ...)                                                                    \
  extern "C" const size_t name##_parameters[] = {sizeof(Job), 0};                                   \
  extern "C" void name(unsigned blocks, unsigned threads, void** parameters) {                      \
    launch([](const void* job) { __VA_ARGS__(*(const Job*)job); }, blocks, threads, parameters[0]); \
  }
#include "../../dbgext/capture/sources/cuda/meter.cu"

namespace {

std::mutex one_block_at_a_time;
void (*running_body)(const void*);
const void* running_job;

void start_fibre() {
  running_body(running_job);
  stop(Stop::AtEnd);
}

void require_together(Stop one, Stop other) {
  if (one == other) return;
  fputs("the meter's threads stopped at different kinds of barrier\n", stderr);
  abort();
}

// Runs a warp as far as it can go without the others.
Stop run_warp(unsigned warp, unsigned order) {
  Fibre* lanes = fibres + warp * warp_size;
  do {
    for (unsigned n = 0; n < warp_size; n++) {
      threadIdx.x = warp * warp_size + (n ^ order % warp_size);
      meter_switch(&scheduler, fibres[threadIdx.x].stack_pointer);
    }
    for (unsigned n = 1; n < warp_size; n++) require_together(lanes[0].stop, lanes[n].stop);
  } while (lanes[0].stop == Stop::AtWarp);
  return lanes[0].stop;
}

void spoil_shared_memory() {
  using namespace dbgext::cuda::kernel;
  std::memset(weights, 0x5A, sizeof weights);
  std::memset(checksum_keys, 0x5A, sizeof checksum_keys);
  std::memset(sketches, 0x5A, sizeof sketches);
  std::memset(warp_totals, 0x5A, sizeof warp_totals);
}

void run_block(std::minstd_rand& random) {
  constexpr unsigned warps = most_threads / warp_size;
  spoil_shared_memory();
  for (Fibre& fibre : fibres) {
    void** top = std::end(fibre.stack);
    top[-2] = (void*)start_fibre;  // above six registers, and below the place of a return address
    fibre.stack_pointer = top - 8;
    fibre.exchanges = 0;
  }
  for (Stop where = Stop::AtBlock; where != Stop::AtEnd;) {
    const unsigned first = random() % warps;
    where = run_warp(first, random());
    for (unsigned n = 1; n < warps; n++) require_together(where, run_warp(first ^ n, random()));
  }
}

void launch(void (*body)(const void*), unsigned blocks, unsigned threads, const void* job) {
  if (threads != most_threads) abort();
  thread_local std::minstd_rand random;
  std::vector<unsigned> order(blocks);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  for (unsigned block : order) {
    if (block != order[0]) std::this_thread::sleep_for(std::chrono::microseconds(1));
    std::lock_guard lock(one_block_at_a_time);
    running_body = body;
    running_job = job;
    gridDim.x = blocks;
    blockIdx.x = block;
    run_block(random);
  }
}

}  // namespace
