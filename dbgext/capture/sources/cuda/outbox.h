// Holds events back until the GPU has measured their tensors, and then hands them to the writer in their order.
// The writer so reads them just as it reads those of the CPU, and the program need not wait for the GPU.
#pragma once

#include <chrono>
#include <deque>
#include <string>
#include <vector>

#include "channel.h"
#include "gpus.h"

namespace dbgext::cuda {

constexpr Measurement not_measured{.nan = -1, .sketched = {}};

// An event, with the values that go before it.
struct Parcel {
  struct Awaited {
    uint64_t tag;  // or 0, if an earlier parcel fills `shared`
    size_t at;     // where in `bytes` its Measurement belongs
    std::shared_ptr<Measurement> shared = {};
  };
  struct Values {
    const char* address;
    size_t length;
    const char* staged = nullptr;  // for a tensor on a GPU
    std::string kept = {};         // for one on the CPU, once the parcel is held back
  };
  uint32_t type = 0;
  uint64_t thread = 0;
  std::string bytes;
  std::vector<Awaited> awaited;
  std::vector<Values> values;
  bool has_staged = false;

  size_t room() const {
    size_t total = bytes.size() + 64;
    for (const Values& each : values) total += each.length + 40;
    return total;
  }
};

class Outbox {
  using Clock = std::chrono::steady_clock;
  static constexpr size_t most_held_bytes = 2 * Staging::capacity;
  Channel& channel_;
  Gpus& gpus_;
  std::deque<Parcel> held_;
  uint64_t ever_held_ = 0;
  size_t held_bytes_ = 0, awaited_ = 0;
  bool has_given_up_ = false;

  bool has_arrived(const Parcel& parcel) const {
    auto is_here = [&](const Parcel::Awaited& each) { return !each.tag || gpus_.has_arrived(each.tag); };
    return std::all_of(parcel.awaited.rbegin(), parcel.awaited.rend(), is_here);
  }

  // A tensor whose measurement has not come stays unmeasured, and then none of the copies is trusted.
  uint64_t deliver(Parcel& parcel) {
    bool is_whole = has_arrived(parcel);
    for (const auto& [tag, at, shared] : parcel.awaited) {
      Measurement result = !tag ? *shared : gpus_.has_arrived(tag) ? gpus_.take(tag) : not_measured;
      if (shared) *shared = result;
      std::memcpy(&parcel.bytes[at], &result, sizeof result);
    }
    channel_.make_room(parcel.room());
    for (const auto& each : parcel.values) {
      const char* source = each.staged ? each.staged : each.kept.empty() ? each.address : each.kept.data();
      if (is_whole || !each.staged) channel_.emit_bytes(parcel.thread, each.address, each.length, source);
    }
    if (parcel.has_staged) gpus_.staging.free_oldest();
    return channel_.emit(parcel.type, {parcel.bytes});
  }

  // A stream may be waiting for the program itself, so this does not wait for ever.
  template <class IsDone>
  void wait_until(IsDone is_done, std::chrono::seconds patience = std::chrono::seconds(120)) {
    auto latest_arrival = Clock::now();
    for (size_t round = 1, arrivals = 0; flush(), !is_done() && !has_given_up_ && channel_.is_open(); round++) {
      if (std::exchange(arrivals, gpus_.arrivals()) != gpus_.arrivals()) latest_arrival = Clock::now();
      try {
        if (round % 1024 == 0) gpus_.check_health();
      } catch (const std::exception& error) {
        return give_up(error.what());
      }
      if (Clock::now() - latest_arrival > patience) {
        return give_up("the GPU finished nothing for " + std::to_string(patience.count()) + " seconds");
      }
      usleep(20);
    }
  }

 public:
  Outbox(Channel& channel, Gpus& gpus) : channel_(channel), gpus_(gpus) {}

  bool is_empty() const { return held_.empty(); }

  // Returns a mark for the next parcel.
  uint64_t next_mark() const { return ever_held_; }

  // Returns whether the GPU may not yet have come as far as a mark.
  bool is_before(uint64_t mark) {
    flush();
    return ever_held_ - held_.size() <= mark && mark < ever_held_;
  }

  bool has_given_up() const { return has_given_up_; }

  // From now on, nothing on a GPU is measured or copied.
  void give_up(const std::string& reason) {
    if (std::exchange(has_given_up_, true)) return;
    flush();
    channel_.emit_text(Missed, reason + ", so the tensors from then on have no values");
  }

  // Waits until the meter has room for so many more results.
  void expect(size_t count) {
    auto fits = [&] { return held_.empty() || (awaited_ + count < Meter::ring_size && held_bytes_ < most_held_bytes); };
    if (!fits()) wait_until(fits);
  }

  // Waits for a block of pinned memory, which belongs to the parcel that is posted next. Null if none will come.
  char* stage(Parcel& parcel, size_t length) {
    char* block = nullptr;
    if (!(block = gpus_.staging.take(length))) wait_until([&] { return (block = gpus_.staging.take(length)); });
    parcel.has_staged = block;
    return block;
  }

  // Returns the writer's reply if the event waits for one, and then it waits for the GPU too.
  uint64_t post(Parcel& parcel) {
    if (parcel.type & waits) wait_until([&] { return held_.empty() && has_arrived(parcel); });
    if (parcel.type & waits || (held_.empty() && (parcel.awaited.empty() || has_given_up_))) return deliver(parcel);
    for (auto& each : parcel.values) {
      if (!each.staged) each.kept.assign(each.address, each.length);
    }
    ever_held_++;
    held_bytes_ += parcel.room();
    awaited_ += parcel.awaited.size();
    held_.push_back(std::exchange(parcel, {}));
    return 0;
  }

  // Delivers what is ready.
  void flush() {
    gpus_.collect();
    for (; !held_.empty() && (has_given_up_ || has_arrived(held_.front())); held_.pop_front()) {
      held_bytes_ -= held_.front().room();
      awaited_ -= held_.front().awaited.size();
      deliver(held_.front());
    }
  }

  // Delivers everything, as the process exits.
  void finish() {
    wait_until([&] { return held_.empty(); }, std::chrono::seconds(20));
  }
};

}  // namespace dbgext::cuda
