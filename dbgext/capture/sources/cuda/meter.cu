// The kernels that take a tensor's statistics, checksum and sketch on a GPU. See measure.h for the CPU's.
//
// A warp takes a page at a time: the values in one 4096-byte block of the checksum. A lane takes groups of eight.
// Sums are in double, as on the CPU, and their order depends only on the number of values and of blocks.
// It includes no header, so NVRTC compiles it without a toolkit. The host includes it for the types.
#ifndef DBGEXT_METER_CU
#define DBGEXT_METER_CU

namespace dbgext::cuda::kernel {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

constexpr int lanes = 32, warps = 4, threads = lanes * warps, blocks_per_processor = 4;
constexpr int page_bytes = 4096, group_size = 8, buckets = 32;
constexpr int most_axes = 8;
constexpr int team_size = 32;    // a launch has at most as many teams of blocks
constexpr int slot_count = 128;  // no GPU runs more kernels at once
constexpr u64 ring_size = 1 << 16;
constexpr double shrink = 0x1p-64;  // keeps the sum of huge doubles finite

// Where each of a tensor's totals lies, after the sums of the sketch.
enum Total {
  // Doubles, which are added. The first two leave the outliers out.
  sum_at = buckets,
  squares_at,
  shrunk_outliers_at,
  // Integers, which are added.
  checksum_at,
  zeros_at,
  nan_at,
  inf_at,
  negative_inf_at,
  outliers_at,
  // Integers, of which the greatest is kept. The extremes are in the order of `ordered`.
  high_at,
  inverted_low_at,
  inverted_first_nan_at,
  total_count
};

struct Axis {
  u64 size;
  u64 reciprocal;  // ~0 / size
  i64 stride;      // in bytes
};

struct Layout {
  const char* first;
  u64 count;
  u32 element_bytes;
  u32 rank;
  u32 has_whole_groups;  // whether each group is contiguous, and aligned for one wide load
  Axis axes[most_axes];  // the innermost comes first
};

// What comes back with the totals, so that the host need remember nothing of a launch.
struct Label {
  u64 tag;
  u64 count;
  u32 element;
  u32 claim;
};

struct Result {
  u64 totals[total_count];  // or, for a tensor that is its own sketch, the bytes of its values
  Label label;
  u64 number;  // counts from 1, and is written last
};

// All zeros while no kernel runs, apart from `results`.
struct Counters {
  u64 results;
  u32 is_taken[slot_count];
  u32 arrivals[slot_count][team_size + 1];
};

// Blocks exchange their totals in a slot, which a launch holds only while it runs. Its claim is one word that is
// always its own, and tells its blocks which slot that is. So a queued or captured launch costs four bytes.
struct Workspace {
  Counters* counters;
  u32* claims;
  u64* slots;
  u64 slot_words;
  Result* ring;  // in the host's memory
};

struct Job {
  Layout layout;
  Label label;
  Workspace workspace;
};

#ifdef __CUDACC__

#ifdef __CUDA_ARCH__
__device__ float from_half(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ void prefetch(const char* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Each works on two float16 values at once.
__device__ u32 pair_min(u32 one, u32 other) {
  asm("min.f16x2 %0, %0, %1;" : "+r"(one) : "r"(other));
  return one;
}

__device__ u32 pair_max(u32 one, u32 other) {
  asm("max.f16x2 %0, %0, %1;" : "+r"(one) : "r"(other));
  return one;
}

__device__ u32 pair_count_zeros(u32 counts, u32 pair) {
  asm("set.eq.f16x2.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0));
  asm("add.f16x2 %0, %0, %1;" : "+r"(counts) : "r"(pair));
  return counts;
}
#endif

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr bool has_pairs = false;
#else
constexpr bool has_pairs = true;
#endif

constexpr u32 all_lanes = ~0u;
constexpr int round_size = lanes * group_size;  // the values of which a warp takes a group in each lane
constexpr double huge = 0x1p60;

// A type gives its Bits in memory, the Value that they decode to, and the Stored bits that the checksum covers.
template <class B, class V, V lowest_value, V highest_value>
struct Integer {
  using Bits = B;
  using Stored = B;
  using Value = V;
  static constexpr Value lowest = lowest_value, highest = highest_value;
  static __device__ Value decode(Bits bits) {
    return V(bits << (8 * (sizeof(V) - sizeof(B)))) >> (8 * (sizeof(V) - sizeof(B)));
  }
  static __device__ Stored stored(Bits bits) { return bits; }
};

template <class B, B highest = B(~B(0))>
using Unsigned = Integer<B, decltype(B() + 0u), 0, highest>;
template <class B, class V, V highest = B(~B(0)) / 2>
using Signed = Integer<B, V, -highest - 1, highest>;

struct Double {
  using Bits = u64;
  using Stored = u64;
  using Value = double;
  static constexpr Value highest = 0x1.fffffffffffffp1023, lowest = -highest;
  static __device__ Value decode(Bits bits) { return __longlong_as_double(bits); }
  static __device__ Stored stored(Bits bits) { return bits; }
};

struct Floats {
  using Value = float;
  static constexpr Value highest = 0x1.fffffep127f, lowest = -highest;
};

struct Half : Floats {
  using Bits = u16;
  using Stored = u16;
  static __device__ Value decode(Bits bits) { return from_half(bits); }
  static __device__ Stored stored(Bits bits) { return bits; }
};

// The types that are stored as float32.
template <class B, u32 (*widen)(B)>
struct Widened : Floats {
  using Bits = B;
  using Stored = u32;
  static __device__ Value decode(Bits bits) { return __uint_as_float(widen(bits)); }
  static __device__ Stored stored(Bits bits) { return widen(bits); }
};

constexpr u32 quiet_nan = 0x7FC00000;

__device__ u32 widen_f32(u32 bits) { return bits; }
__device__ u32 widen_bf16(u16 bits) { return u32(bits) << 16; }

__device__ u32 widen_e4m3(u8 bits) {
  u32 size = bits & 0x7F;
  return u32(bits & 0x80) << 24 | (size == 0x7F ? quiet_nan : __float_as_uint(256 * from_half(size << 7)));
}

__device__ u32 widen_e5m2(u8 bits) {
  u32 size = bits & 0x7F;
  return u32(bits & 0x80) << 24 | (size > 0x7C ? quiet_nan : __float_as_uint(from_half(size << 8)));
}

// Each returns bits that are in the same order as the values.
__device__ u64 ordered(u64 value) { return value; }
__device__ u64 ordered(u32 value) { return value; }
__device__ u64 ordered(i64 value) { return value ^ 1ull << 63; }
__device__ u64 ordered(int value) { return ordered(i64(value)); }
__device__ u64 ordered(double value) {
  i64 bits = __double_as_longlong(value);
  return bits < 0 ? ~bits : bits | 1ull << 63;
}

__device__ u64 mix(u64 bits) {
  bits *= 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

__device__ u32 scrambled(u32 bits) {
  bits = (bits + 1) * 0x9E3779B1;
  bits = (bits ^ bits >> 16) * 0x85EBCA6B;
  bits = (bits ^ bits >> 13) * 0xC2B2AE35;
  return bits ^ bits >> 16;
}

__device__ u64 combined(int total, u64 one, u64 other) {
  u64 sum = __double_as_longlong(__longlong_as_double(one) + __longlong_as_double(other));
  return total < checksum_at ? sum : total < high_at ? one + other : max(one, other);
}

// Every lane gets the same.
__device__ __forceinline__ u64 over_the_warp(int total, u64 bits) {
#pragma unroll
  for (int apart = lanes / 2; apart; apart /= 2) bits = combined(total, bits, __shfl_xor_sync(all_lanes, bits, apart));
  return bits;
}

struct alignas(16) FourWeights {
  int upper_halves[4];  // of doubles, whose lower halves are zero
};

__shared__ FourWeights weights[2][256];
__shared__ u64 checksum_keys[page_bytes / 8];
__shared__ double sketches[buckets][threads];
__shared__ u64 warp_totals[warps][total_count];
__shared__ u64 from_first_thread;

// Returns, in every thread, the value that the block's first thread gives.
__device__ u64 broadcast(u64 value) {
  __syncthreads();
  if (threadIdx.x == 0) from_first_thread = value;
  __syncthreads();
  return from_first_thread;
}

constexpr u32 unclaimed = 0, being_claimed = 1, first_slot = 2;

// The first block of a launch to get here finds it a slot.
__device__ void claim_a_slot(u32* claim, Counters* counters) {
  if (atomicCAS(claim, unclaimed, being_claimed) != unclaimed) return;
  u32 slot = 0;
  while (atomicCAS(&counters->is_taken[slot], 0u, 1u)) slot = (slot + 1) % slot_count;
  __threadfence();
  atomicExch(claim, first_slot + slot);
}

__device__ __noinline__ void begin_block(u32* claim, Counters* counters) {
  static_assert(threads == 128, "each thread makes a row of weights, and its opposite");
  const u32 row = threadIdx.x;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    FourWeights own, opposite;
#pragma unroll
    for (int n = 0; n < 4; n++) {
      const int at = 4 * half + n;
      const float size = float(192 + (scrambled(group_size * row + at) & 127)) / 256;
      own.upper_halves[n] = __double2hiint(row >> at & 1 ? -size : size);
      opposite.upper_halves[n] = own.upper_halves[n] ^ 1u << 31;
    }
    weights[half][row] = own;
    weights[half][255 - row] = opposite;
  }
#pragma unroll
  for (int word = 0; word < page_bytes / 8; word += threads)
    checksum_keys[word + threadIdx.x] = mix(word + threadIdx.x + 1);
#pragma unroll
  for (int bucket = 0; bucket < buckets; bucket++) sketches[bucket][threadIdx.x] = 0;
  __syncthreads();
  if (gridDim.x > 1 && threadIdx.x == 0) claim_a_slot(claim, counters);
  __syncwarp();
}

// Hands the host one word from each of the first threads.
__device__ void publish(u64 word, const Label& label, const Workspace& workspace) {
  const u64 before = broadcast(threadIdx.x == 0 ? atomicAdd(&workspace.counters->results, 1ull) : 0);
  Result* result = workspace.ring + before % ring_size;
  if (threadIdx.x < total_count) result->totals[threadIdx.x] = word;
  if (threadIdx.x == 0) result->label = label;
  __threadfence_system();
  __syncthreads();
  if (threadIdx.x == 0) *(volatile u64*)&result->number = before + 1;
}

// Returns this thread's total of some rows of totals, taken in order. They may be another block's.
__device__ __forceinline__ u64 over_rows(const volatile u64* rows, u32 count) {
  constexpr u32 at_once = 16;
  u64 word = 0;
#pragma unroll 1
  for (u32 first = 0; first < count && threadIdx.x < total_count; first += at_once) {
    u64 words[at_once];
#pragma unroll
    for (u32 n = 0; n < at_once; n++) words[n] = first + n < count ? rows[(first + n) * total_count + threadIdx.x] : 0;
#pragma unroll
    for (u32 n = 0; n < at_once; n++) word = combined(threadIdx.x, word, words[n]);
  }
  return word;
}

// The last block of each team to arrive adds the team's totals up, and the last of those adds up the teams'.
// Returns whether this block has the totals of the whole tensor.
__device__ bool over_the_grid(u64& word, u32* claim, const Workspace& workspace) {
  u32 claimed = being_claimed;
  while (threadIdx.x == 0 && claimed == being_claimed) claimed = *(volatile u32*)claim;
  __threadfence();
  const u32 slot = broadcast(claimed) - first_slot;
  u64* rows = workspace.slots + slot * workspace.slot_words;
  u32* arrivals = workspace.counters->arrivals[slot];
  for (u32 peers = gridDim.x, place = blockIdx.x; peers > 1;) {
    const u32 team = place / team_size;
    const u32 members = min(peers - team * team_size, u32(team_size));
    if (threadIdx.x < total_count) rows[place * total_count + threadIdx.x] = word;
    __threadfence();
    __syncthreads();
    const u32 earlier = threadIdx.x == 0 ? atomicInc(&arrivals[team], members - 1) : 0;  // the last leaves a 0
    __threadfence();
    if (broadcast(earlier) != members - 1) return false;
    word = over_rows(rows + team * team_size * total_count, members);
    rows += peers * total_count;
    peers = (peers + team_size - 1) / team_size;
    arrivals += peers;
    place = team;
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    atomicExch(claim, unclaimed);
    __threadfence();
    atomicExch(&workspace.counters->is_taken[slot], 0u);
  }
  return true;
}

// One thread's totals, from `sum_at` on.
struct Tally {
  u64 words[total_count - sum_at];
  __device__ u64& operator[](int total) { return words[total - sum_at]; }
};

__device__ __noinline__ void end_block(Tally tally, Label label, Workspace workspace) {
  const u32 lane = threadIdx.x % lanes, warp = threadIdx.x / lanes;
  const bool has_outliers =
      __any_sync(all_lanes, tally[nan_at] || tally[inf_at] || tally[outliers_at] || tally[shrunk_outliers_at]);
#pragma unroll
  for (int total = sum_at; total < total_count; total++) {
    const bool is_usual = total == sum_at || total == squares_at || total == checksum_at || total == zeros_at ||
                          total == high_at || total == inverted_low_at;
    if (is_usual || has_outliers) tally[total] = over_the_warp(total, tally[total]);
    if (lane == 0) warp_totals[warp][total] = tally[total];
  }
  __syncwarp();
  static_assert(buckets == lanes, "each lane adds up a bucket");
  double sum = 0;
#pragma unroll
  for (u32 n = 0; n < lanes; n++) sum += sketches[lane][warp * lanes + (n ^ lane)];  // each in a bank of its own
  warp_totals[warp][lane] = __double_as_longlong(sum);
  __syncthreads();
  u64 word = 0;
#pragma unroll
  for (int n = 0; n < warps; n++) word = combined(threadIdx.x, word, warp_totals[n][threadIdx.x % total_count]);
  if (gridDim.x == 1 || over_the_grid(word, workspace.claims + label.claim, workspace)) publish(word, label, workspace);
}

struct Place {
  const char* address;
  u64 left_in_row;
};

// Returns where the value with a row-major index lies.
__device__ __forceinline__ Place locate(const Layout& layout, u64 index) {
  Place place = {layout.first, layout.count - index};
#pragma unroll 1
  for (u32 n = 0; n + 1 < layout.rank; n++) {
    const Axis& axis = layout.axes[n];
    u64 outer = __umul64hi(index, axis.reciprocal);  // right, or one too small
    u64 inner = index - outer * axis.size;
    if (inner >= axis.size) {
      inner -= axis.size;
      outer++;
    }
    if (n == 0) place.left_in_row = axis.size - inner;
    place.address += i64(inner) * axis.stride;
    index = outer;
  }
  place.address += i64(index) * layout.axes[layout.rank - 1].stride;
  return place;
}

// Moves each down by one. A loop that does this need not be unrolled to keep its array in registers.
template <class T>
__device__ __forceinline__ void shift_in(T (&values)[group_size], T last) {
#pragma unroll
  for (int n = 0; n + 1 < group_size; n++) values[n] = values[n + 1];
  values[group_size - 1] = last;
}

template <class Bits>
struct Group {
  Bits bits[group_size];

  // It must be a whole group.
  static __device__ __forceinline__ Group at(const char* address) {
    struct alignas(sizeof(Bits) == 1 ? 8 : 16) Words {
      decltype(Bits() + 0u) words[sizeof(Bits) < 4 ? 2 * sizeof(Bits) : group_size];
    };
    const Words loaded = *(const Words*)address;
    constexpr int per_word = sizeof(loaded.words[0]) / sizeof(Bits);
    Group group;
#pragma unroll
    for (int n = 0; n < group_size; n++)
      group.bits[n] = Bits(loaded.words[n / per_word] >> n % per_word * 8 * sizeof(Bits));
    return group;
  }

  // Values past the tensor's end are zero.
  static __device__ __forceinline__ Group from(const Layout& layout, u64 index) {
    const Place place = locate(layout, index);
    Group group = {};
    if (place.left_in_row < group_size) {
#pragma unroll 1
      for (u64 next = index; next < index + group_size; next++) {
        shift_in(group.bits, next < layout.count ? *(const Bits*)locate(layout, next).address : Bits(0));
      }
    } else if (layout.has_whole_groups) {
      group = at(place.address);
    } else {
#pragma unroll
      for (int n = 0; n < group_size; n++) group.bits[n] = *(const Bits*)(place.address + n * layout.axes[0].stride);
    }
    return group;
  }
};

// What one thread has measured.
template <class Type>
class Share {
  using Value = typename Type::Value;
  using Bits = typename Type::Bits;
  static constexpr int stored_bytes = sizeof(typename Type::Stored);  // and so a group's words in the checksum

 public:
  static constexpr int rounds = page_bytes / stored_bytes / round_size;
  struct Keys {
    u64 words[stored_bytes];
  };

 private:
  struct Usual {
    double sum = 0, squares = 0;
    Value low = Type::highest, high = Type::lowest;
    u32 zeros = 0;

    __device__ __forceinline__ void add_finite(Value value) {
      low = min(low, value);
      high = max(high, value);
      zeros += value == 0;
    }

    // Below `huge`, the bits of bfloat16 values are in the same order as if they were float16.
    __device__ __forceinline__ void add_finite(const Group<Bits> (&groups)[rounds]) {
      if constexpr (sizeof(Bits) == 2 && has_pairs) {
        u32 lows = 0, highs = 0, counts = 0;
#pragma unroll
        for (int n = 0; n < rounds * group_size; n += 2) {
          const Bits* two = groups[n / group_size].bits + n % group_size;
          const u32 pair = two[0] | u32(two[1]) << 16;
          lows = n ? pair_min(lows, pair) : pair;
          highs = n ? pair_max(highs, pair) : pair;
          counts = pair_count_zeros(counts, pair);
        }
        low = min(low, min(Type::decode(lows), Type::decode(lows >> 16)));
        high = max(high, max(Type::decode(highs), Type::decode(highs >> 16)));
        zeros += u32(from_half(counts) + from_half(counts >> 16));
      } else {
#pragma unroll
        for (int n = 0; n < rounds * group_size; n++)
          add_finite(Type::decode(groups[n / group_size].bits[n % group_size]));
      }
    }

    // Returns what the values add to the sketch.
    __device__ __forceinline__ double add_to_sums(const Value (&values)[group_size], u32 code) {
      const FourWeights row[2] = {weights[0][code & 255], weights[1][code & 255]};
      double weighted = 0;
#pragma unroll
      for (int n = 0; n < group_size; n++) {
        const double value = values[n];
        sum += value;
        squares = fma(value, value, squares);
        weighted = fma(value, __hiloint2double(row[n / 4].upper_halves[n % 4], 0), weighted);
      }
      return weighted;
    }
  };

  Usual usual_;
  double shrunk_outliers_ = 0;
  u64 outliers_ = 0, inverted_first_nan_ = 0;
  u32 nan_ = 0, inf_ = 0, negative_inf_ = 0;

  static __device__ __forceinline__ double& bucket_of(u32 code) {
    return sketches[code >> 8 & (buckets - 1)][threadIdx.x];
  }

  // Returns whether the value is an outlier, which the sums leave out.
  __device__ __forceinline__ bool add_any(Value given, u64 index) {
    const double value = given;
    if (value != value) {
      nan_++;
      inverted_first_nan_ = max(inverted_first_nan_, ~index);
    } else if (fabs(value) > Double::highest) {
      inf_++;
      negative_inf_ += value < 0;
    } else {
      usual_.add_finite(given);
      if (fabs(value) < huge) return false;
      shrunk_outliers_ += value * shrink;
    }
    outliers_ += scrambled(3 * u32(index) + (value > 0) + 2 * (value < 0));
    return true;
  }

 public:
  static __device__ __forceinline__ Keys keys_of(u32 round) {
    const u32 place = round * lanes + threadIdx.x % lanes;
    Keys keys;
#pragma unroll
    for (int word = 0; word < stored_bytes; word++) keys.words[word] = checksum_keys[place * stored_bytes + word];
    return keys;
  }

  static __device__ __forceinline__ u64 hash_of(const Group<Bits>& group, const Keys& keys, int present) {
    constexpr int per_word = 8 / stored_bytes;
    u64 hash = 0;
#pragma unroll
    for (int word = 0; word < stored_bytes; word++) {
      u32 halves[2] = {};
#pragma unroll
      for (int n = 0; n < per_word; n++) {
        const u64 stored = Type::stored(group.bits[word * per_word + n]);
        halves[n * stored_bytes / 4] |= u32(stored) << n * stored_bytes % 4 * 8;
        if (stored_bytes == 8) halves[1] = stored >> 32;
      }
      const u64 key = keys.words[word];
      if (word * per_word < present) hash += u64(halves[0] + u32(key)) * (halves[1] + u32(key >> 32));
    }
    return hash;
  }

  __device__ __forceinline__ void add_group(const Group<Bits>& group, u64 index, int present) {
    Value values[group_size];
    bool is_usual = present == group_size;
#pragma unroll
    for (int n = 0; n < group_size; n++) {
      values[n] = Type::decode(group.bits[n]);
      is_usual &= fabsf(float(values[n])) < float(huge);
    }
    if (is_usual) {
#pragma unroll
      for (int n = 0; n < group_size; n++) usual_.add_finite(values[n]);
    } else {
#pragma unroll 1
      for (int n = 0; n < group_size; n++)
        shift_in(values, n >= present || add_any(values[0], index + n) ? Value(0) : values[0]);
    }
    const u32 code = scrambled(index / group_size);
    bucket_of(code) += usual_.add_to_sums(values, code);
  }

  // Gives the same bits as `add_group` for each, with no branch. False, with nothing added, if it may have met an
  // outlier.
  __device__ __forceinline__ bool add_page(const Group<Bits> (&groups)[rounds], u32 first_group) {
    Usual trial = usual_;
    trial.add_finite(groups);
    u32 codes[rounds];
    double weighted[rounds];
#pragma unroll
    for (int round = 0; round < rounds; round++) {
      Value values[group_size];
#pragma unroll
      for (int n = 0; n < group_size; n++) values[n] = Type::decode(groups[round].bits[n]);
      codes[round] = scrambled(first_group + round * lanes);
      weighted[round] = trial.add_to_sums(values, codes[round]);
    }
    if (!(trial.squares < huge * huge)) return false;
    usual_ = trial;
#pragma unroll
    for (int round = 0; round < rounds; round++) bucket_of(codes[round]) += weighted[round];
    return true;
  }

  __device__ __forceinline__ Tally tally(u64 checksum) const {
    Tally made;
    made[sum_at] = __double_as_longlong(usual_.sum);
    made[squares_at] = __double_as_longlong(usual_.squares);
    made[shrunk_outliers_at] = __double_as_longlong(shrunk_outliers_);
    made[checksum_at] = checksum;
    made[zeros_at] = usual_.zeros;
    made[nan_at] = nan_;
    made[inf_at] = inf_;
    made[negative_inf_at] = negative_inf_;
    made[outliers_at] = outliers_;
    made[high_at] = ordered(usual_.high);
    made[inverted_low_at] = ~ordered(usual_.low);
    made[inverted_first_nan_at] = inverted_first_nan_;
    return made;
  }
};

// Adds a page whose groups are all whole, and returns whether it could. `start` is the lane's first index.
template <class Type, int rounds = Share<Type>::rounds>
__device__ __forceinline__ bool add_at_once(Share<Type>& share, u64& hash, const Layout& layout, u64 start,
                                            const typename Share<Type>::Keys (&keys)[rounds]) {
  using Bits = typename Type::Bits;
  Group<Bits> groups[rounds];
  if (layout.rank == 1) {
#pragma unroll
    for (int round = 0; round < rounds; round++)
      groups[round] = Group<Bits>::at(layout.first + (start + round * round_size) * sizeof(Bits));
  } else {
#pragma unroll
    for (int round = 0; round < rounds; round++)
      groups[round] = Group<Bits>::at(locate(layout, start + round * round_size).address);
  }
#pragma unroll
  for (int round = 0; round < rounds; round++) hash += share.hash_of(groups[round], keys[round], group_size);
  return share.add_page(groups, start / group_size);
}

// Adds any page, and returns the lane's part of its hash.
template <class Type>
__device__ __forceinline__ u64 add_group_by_group(Share<Type>& share, const Layout& layout, u64 start) {
  u64 hash = 0;
#pragma unroll 1
  for (u32 round = 0; round < Share<Type>::rounds && start + round * round_size < layout.count; round++) {
    const u64 index = start + round * round_size;
    const int present = min(layout.count - index, u64(group_size));
    const auto group = Group<typename Type::Bits>::from(layout, index);
    hash += share.hash_of(group, share.keys_of(round), present);
    share.add_group(group, index, present);
  }
  return hash;
}

// Only the types that fill a model's memory are `unrolled`, since that is what takes time to compile.
template <class Type, bool unrolled = false>
__device__ __forceinline__ void measure(const Job& job) {
  constexpr u32 rounds = Share<Type>::rounds, page_size = rounds * round_size;
  const Layout& layout = job.layout;
  const u32 lane = threadIdx.x % lanes, step = gridDim.x * warps;
  const u32 pages = (layout.count + page_size - 1) / page_size;
  const u32 whole_pages = layout.has_whole_groups ? layout.count / page_size : 0;
  const u32 dense_pages = layout.rank == 1 ? whole_pages : 0;
  begin_block(job.workspace.claims + job.label.claim, job.workspace.counters);

  Share<Type> share;
  typename Share<Type>::Keys keys[rounds];
#pragma unroll
  for (u32 round = 0; round < rounds; round++) keys[round] = share.keys_of(round);
  u64 checksum = 0;
  for (u32 page = blockIdx.x * warps + threadIdx.x / lanes; page < pages;) {
    // Mixing is slow, so each lane keeps the hash of one page, and all mix at once.
    const u32 kept_page = page + lane * step;
    u64 kept_hash = 0;
#pragma unroll 1
    for (const u32 end = min(pages, page + lanes * step); page < end; page += step) {
      if (page + step < dense_pages)
        prefetch(layout.first + (u64(page + step) * lanes + lane) * (page_size / lanes * sizeof(typename Type::Bits)));
      const u64 start = u64(page) * page_size + lane * group_size;
      u64 hash = 0;
      bool is_added = false;
      if constexpr (unrolled) is_added = page < whole_pages && add_at_once(share, hash, layout, start, keys);
      if (!is_added) hash = add_group_by_group(share, layout, start);
      hash = over_the_warp(checksum_at, hash);
      if (page == kept_page) kept_hash = hash;
    }
    if (kept_page < pages) checksum += mix(kept_hash + mix(kept_page + 1));
  }
  end_block(share.tally(checksum), job.label, job.workspace);
}

// A tensor that is its own sketch goes to the host as it is.
__device__ __forceinline__ void copy_out(const Job& job) {
  const Layout& layout = job.layout;
  u64* words = warp_totals[0];
  if (threadIdx.x < total_count) words[threadIdx.x] = 0;
  __syncthreads();
#pragma unroll 1
  for (u32 byte = threadIdx.x; byte < layout.count * layout.element_bytes; byte += threads) {
    ((char*)words)[byte] = locate(layout, byte / layout.element_bytes).address[byte % layout.element_bytes];
  }
  __syncthreads();
  publish(words[threadIdx.x % total_count], job.label, job.workspace);
}

#ifndef DBGEXT_KERNEL
#define DBGEXT_KERNEL(name, ...) \
  extern "C" __global__ void __launch_bounds__(threads, blocks_per_processor) name(const Job job) { __VA_ARGS__(job); }
#endif

DBGEXT_KERNEL(dbgext_meter_small, copy_out)
DBGEXT_KERNEL(dbgext_meter_f32, measure<Widened<u32, widen_f32>, true>)
DBGEXT_KERNEL(dbgext_meter_f64, measure<Double>)
DBGEXT_KERNEL(dbgext_meter_f16, measure<Half, true>)
DBGEXT_KERNEL(dbgext_meter_bf16, measure<Widened<u16, widen_bf16>, true>)
DBGEXT_KERNEL(dbgext_meter_i8, measure<Signed<u8, int>>)
DBGEXT_KERNEL(dbgext_meter_i16, measure<Signed<u16, int>>)
DBGEXT_KERNEL(dbgext_meter_i32, measure<Signed<u32, int>>)
DBGEXT_KERNEL(dbgext_meter_i64, measure<Signed<u64, i64>>)
DBGEXT_KERNEL(dbgext_meter_u8, measure<Unsigned<u8>>)
DBGEXT_KERNEL(dbgext_meter_u16, measure<Unsigned<u16>>)
DBGEXT_KERNEL(dbgext_meter_u32, measure<Unsigned<u32>>)
DBGEXT_KERNEL(dbgext_meter_u64, measure<Unsigned<u64>>)
DBGEXT_KERNEL(dbgext_meter_e4m3, measure<Widened<u8, widen_e4m3>>)
DBGEXT_KERNEL(dbgext_meter_e5m2, measure<Widened<u8, widen_e5m2>>)

#endif  // __CUDACC__

}  // namespace dbgext::cuda::kernel

#endif
