// Sends a Report: it follows the storages, measures the tensors, and adds the values that the writer will need.
// Nothing here touches a tensor itself, so a CUDA graph's reports can be sent again at each replay.
#pragma once

#include "state.h"
#include "streams.h"

namespace dbgext {
namespace {

constexpr size_t most_copied = 32 << 20, most_shown = 256, most_sent = 256 << 10;

cuda::Stream stream_on(int device) { return state->gpus.stream(device, current_stream(device)); }

cuda::Stream stream_for(const Seen& seen, const Report& report) {
  return seen.is_pinned || seen.device == report.stream.device ? report.stream : stream_on(seen.device);
}

bool is_behind_a_stream(const Seen& seen) { return (seen.is_on_a_gpu() || seen.is_pinned) && seen.span; }

bool has_a_meter(const Seen& seen, const cuda::Stream& stream) {
  return seen.is_plain() && !state->outbox.has_given_up() && state->gpus.can_measure(stream.device, seen.strided());
}

// The program waits for this.
Measurement measured_in_a_copy(const Seen& seen, const cuda::Stream& stream) {
  std::unique_ptr<char[]> copy(new char[seen.span]);
  state->gpus.copy(copy.get(), seen.first, seen.span, true, stream);
  Strided tensor = seen.strided();
  tensor.first = copy.get();
  return measure(tensor);
}

// Returns whether the values can go with the event. Otherwise the writer reads them while the program waits.
bool can_go_along(const Seen& seen, const Report& report) {
  if (is_behind_a_stream(seen)) return has_a_meter(seen, stream_for(seen, report));
  return seen.span <= 4 * seen.bytes + (64 << 10) || state->gpus.are_in_use();
}

// Returns whether the writer must read some tensor, or some values, while the program waits.
bool needs_a_wait(const Report& report, bool with_values) {
  size_t room = report.description.text.size() + 1024;
  for (const Seen& each : report.description.tensors) {
    if (!each.is_plain() || (with_values && !can_go_along(each, report))) return true;
    room += sizeof(Reported) + (with_values ? each.span + 40 : 0);
  }
  return room > state->channel.capacity();
}

void add_values(cuda::Parcel& parcel, const Report& report) {
  auto is_copied = [](const Seen& each) { return each.is_on_a_gpu() && each.span && !each.is_out_of_reach; };
  size_t total = 0;
  for (const Seen& each : report.description.tensors) total += is_copied(each) ? each.span : 0;
  char* staged = total ? state->outbox.stage(parcel, total) : nullptr;
  for (const Seen& each : report.description.tensors) {
    if (is_copied(each) && staged) {
      state->gpus.start_copy(staged, each.first, each.span, stream_for(each, report));
      parcel.values.push_back({each.first, each.span, staged});
      staged += each.span;
    } else if (!is_behind_a_stream(each) && !each.is_out_of_reach) {
      parcel.values.push_back({each.first, each.span});
    }
  }
}

// The fixed parts of an event; see wire.py.
struct Head {
  uint64_t number;
  int64_t node;
  uint32_t count, threw;
};
struct Tail {
  uint64_t site;
  uint32_t thread;
  uint16_t depth, is_replayed;
  int16_t device, architecture;
  int32_t stream;
  uint64_t precision;
};

void add_measurements(Thread& thread, const Report& report) {
  cuda::Parcel& parcel = thread.parcel;
  for (size_t n = 0; n < thread.reported.size(); n++) {
    const Seen& seen = report.description.tensors[n];
    size_t at = sizeof(Head) + n * sizeof(Reported) + offsetof(Reported, measurement);
    bool is_coming = seen.tag || seen.is_measured_earlier;
    if (is_coming) parcel.awaited.push_back({seen.tag, at, seen.shared});
    // A measurement also shows that the copy before it has arrived.
    bool is_wanted = (seen.is_measured && !is_coming) || parcel.has_staged;
    if (is_wanted && is_behind_a_stream(seen) && !seen.is_out_of_reach) {
      cuda::Stream stream = stream_for(seen, report);
      if (has_a_meter(seen, stream)) {
        parcel.awaited.push_back({state->gpus.measure(seen.strided(), stream), at, seen.shared});
      } else if (!state->outbox.has_given_up()) {
        thread.reported[n].measurement = measured_in_a_copy(seen, stream);
      }
    }
  }
}

void add_bytes(Thread& thread, const Report& report, uint64_t number) {
  Head head{number, report.node, uint32_t(thread.reported.size()), report.threw};
  Tail tail{report.site, thread.id, uint16_t(report.depth), report.is_replayed, -1, 0, 0, report.precision};
  if (report.stream.device >= 0) {
    tail.device = report.stream.device;
    tail.architecture = state->gpus.architecture(tail.device);
    tail.stream = state->gpus.number_of(report.stream);
  }
  std::string& bytes = thread.parcel.bytes;
  bytes.assign((char*)&head, sizeof head).append(bytes_of(thread.reported));
  bytes.append((char*)&tail, sizeof tail).append(report.description.text);
  bytes.append(-bytes.size() & 7, ' ');
}

// Returns whether the writer could read its tensors.
bool post(Thread& thread, const Report& report, uint64_t number, bool with_values, bool must_wait) {
  must_wait |= report.must_wait || state->settings().modes & AlwaysWaits || needs_a_wait(report, with_values);
  if (report.is_replayed) {  // the graph has run on, or may not have begun
    with_values &= !needs_a_wait(report, true);
    must_wait = false;
  }
  cuda::Parcel& parcel = thread.parcel;
  parcel.type = report.event | (must_wait ? waits : 0);
  parcel.thread = thread.id;
  parcel.awaited.clear();
  parcel.values.clear();
  parcel.has_staged = false;
  if (report.stream.device >= 0) state->outbox.expect(thread.reported.size());
  try {
    if (with_values && !must_wait) add_values(parcel, report);
    add_measurements(thread, report);
  } catch (const std::exception& error) {  // a copy may be under way, with nothing to tell when it ends
    parcel.values.clear();
    state->outbox.give_up(error.what());
  }
  add_bytes(thread, report, number);
  state->outbox.post(parcel);
  return with_values || must_wait;
}

// Begins what the event says of its tensors. Those on the CPU are measured at once.
void begin_reported(Thread& thread, const Report& report) {
  thread.reported.clear();
  for (const Seen& seen : report.description.tensors) {
    Reported& added = thread.reported.emplace_back(Reported{uint64_t(seen.data), uint64_t(seen.handle)});
    if (seen.is_measured && seen.is_plain() && !is_behind_a_stream(seen) && !seen.is_out_of_reach) {
      added.measurement = measure(seen.strided());
    } else {
      added.measurement.nan = seen.is_in_doubt ? -2 : -1;  // see wire.py
    }
  }
}

// Returns a storage without checking whether it has changed.
Storage& storage_at(const char* data, size_t length) {
  Storage& storage = state->storages.at(data);
  return storage.epoch ? storage : state->storages.renewed(data, length, 0);
}

Storage& storage_of(const Seen& seen) { return storage_at(seen.data, seen.storage_bytes); }

bool is_followed(const Seen& input) { return input.data && !input.is_number && !(input.is_unread && input.is_whole()); }

// Returns whether the writer has yet to read the present values of an input that it may have to describe.
bool is_new_to_the_writer(const Seen& seen, Storage& storage) {
  const Settings& settings = state->settings();
  if (!seen.span || seen.is_out_of_reach || storage.known_until >= settings.step) return false;
  // What a recorded operator made needs a description only if it has become a weight, and a GPU's copy is dear.
  bool is_no_new_weight = storage.known_until >= 0 && storage.names_version == settings.names_version;
  if (seen.is_on_a_gpu() && is_no_new_weight && !(settings.modes & DropsSteps)) return false;
  if (storage.shown.size() >= most_shown) storage.shown.clear();
  // The writer describes what an earlier step wrote, if that step may be dropped, so it is shown once more.
  bool is_recent = settings.modes & DropsSteps && storage.written_in == settings.step;
  uint64_t view = mix(seen.layout + settings.sites_version) + mix(settings.names_version) + is_recent;
  return storage.shown.insert(view).second;
}

// The backward pass reads what forward operators saved: large tensors, and the seeds of attention's dropout.
// Showing those on a GPU would make the program wait in each layer.
bool is_worth_showing(const Seen& seen, const Report& report) {
  return !seen.is_on_a_gpu() || report.node < 0 || (seen.span <= most_sent && c10::isFloatingType(seen.type));
}

void send_entry(Thread& thread, Report& report, Call& call) {
  uint64_t treatment = report.treatment, modes = state->settings().modes;
  auto& tensors = report.description.tensors;
  bool is_on_the_cpu = report.stream.device < 0;
  bool must_wait = treatment & WaitsAtStart || (treatment & Collective && is_on_the_cpu);
  bool describes = treatment & Recorded && !(treatment & HidesInputs);
  bool shows = treatment & ShowsInputs;
  size_t copied = 0, total = 0;
  begin_reported(thread, report);
  for (size_t n = 0; n < tensors.size(); n++) {
    const Seen& seen = tensors[n];
    total += seen.span;
    if (!is_followed(seen)) continue;
    call.storages.push_back(seen.data);
    Storage& storage = storage_of(seen);
    thread.reported[n].epoch = storage.epoch;
    shows |= describes && !must_wait && is_worth_showing(seen, report) && is_new_to_the_writer(seen, storage);
    bool is_hunted = treatment & Recorded && modes & Hunts && seen.may_be_written && !seen.is_out_of_reach;
    if (!is_hunted || seen.is_on_a_gpu() || !seen.is_plain()) continue;
    if (copied + seen.span > most_copied) {
      thread.reported[n].measurement = measure(seen.strided());
      continue;
    }
    if (!call.copies) call.copies = std::move(thread.spare_copies);
    if (!call.copies) call.copies.reset(new char[most_copied]);
    thread.reported[n].copy = uint64_t(std::memcpy(&call.copies[copied], seen.first, seen.span));
    copied += seen.span;
  }
  call.number = state->channel.shared->calls++;
  bool with_values = shows || (treatment & Recorded && treatment & Values && modes & Inputs && !report.is_replayed);
  must_wait |= shows && total > most_sent && !state->gpus.are_in_use();
  if (!post(thread, report, call.number, with_values, must_wait) || !describes) return;
  // Whatever input the writer can read, it may hash.
  state->hashes_inputs = true;
  for (const Seen& seen : tensors) {
    bool is_guarded = is_followed(seen) && !seen.is_on_a_gpu() && !seen.is_out_of_reach;
    if (is_guarded) state->storages.guard(state->storages.at(seen.data), seen.range());
  }
}

uint64_t contents_of(const Seen& seen, const Measurement& measured) {
  if (seen.is_on_a_gpu() || seen.is_out_of_reach) return 0;
  bool is_widened = seen.element == Element::BF16 || seen.element == Element::E4M3 || seen.element == Element::E5M2;
  bool is_checksummed = measured.nan >= 0 && !is_widened && seen.is_whole() && seen.is_contiguous &&
                        seen.storage_bytes <= checked_whole_up_to;
  return is_checksummed ? measured.checksum : fingerprint(seen.data, seen.storage_bytes);
}

// Until which step the writer needs only the edge to what an operator has made.
int64_t known_until(const Seen& made, uint64_t treatment, int64_t before) {
  // To describe a GPU's weights after each update, or its caches after each step, all would have to be copied.
  bool has_trained = state->update.backward_operators();
  bool is_routine =
      treatment & (KnownForGood | InOptimiser | Collective) || (treatment & MayUpdateByHand && has_trained);
  if (made.is_on_a_gpu() && is_routine && treatment & (Known | Collective)) return INT64_MAX;
  return std::min(before, treatment & KnownForGood ? INT64_MAX : treatment & Known ? state->settings().step : -1);
}

Storage& note_write(const Seen& seen, const Measurement& measured, bool is_new, uint64_t treatment) {
  uint64_t contents = contents_of(seen, measured);
  Storage& storage = is_new ? state->storages.renewed(seen.data, seen.storage_bytes, contents) : storage_of(seen);
  if (storage.length != seen.storage_bytes) storage.guards.clear();
  storage.length = seen.storage_bytes;
  storage.fingerprint = contents;
  if (!seen.is_out_of_reach) state->storages.written(storage, seen.range());
  // Only the writer learns whether an opaque kernel wrote it. Most of its tensors are weights, which stay as shown.
  if (treatment & Opaque && !is_new && seen.is_on_a_gpu()) return storage;
  storage.shown.clear();
  storage.written_in = state->settings().step;
  storage.names_version = state->settings().names_version;
  storage.known_until = known_until(seen, treatment, is_new ? INT64_MAX : storage.known_until);
  return storage;
}

void send_exit(Thread& thread, Report& report, Call& call) {
  uint64_t treatment = report.treatment;
  auto& tensors = report.description.tensors;
  bool must_wait =
      treatment & WaitsAtEnd || (treatment & (Collective | Scatters | WritesAPart) && report.stream.device < 0);
  begin_reported(thread, report);
  for (size_t n = 0; n < tensors.size(); n++) {
    const Seen& seen = tensors[n];
    Reported& reported = thread.reported[n];
    must_wait |= state->settings().modes & Hunts && (reported.measurement.nan > 0 || reported.measurement.inf);
    if (!seen.data) continue;
    auto shares_its_storage = [&](const Seen& other) { return other.data == seen.data; };
    bool is_given = std::find(call.storages.begin(), call.storages.end(), seen.data) != call.storages.end();
    bool is_new = !is_given && std::none_of(tensors.begin(), tensors.begin() + n, shares_its_storage);
    bool is_written = is_new || seen.may_be_written;
    reported.epoch = (is_written ? note_write(seen, reported.measurement, is_new, treatment) : storage_of(seen)).epoch;
  }
  bool with_values = treatment & Measured && treatment & Values && !report.is_replayed;
  post(thread, report, call.number, with_values, must_wait);
  if (call.copies) thread.spare_copies = std::move(call.copies);
}

// For an event that is no operator's, and only shows its tensors.
void send_other(Thread& thread, Report& report) {
  begin_reported(thread, report);
  for (size_t n = 0; n < thread.reported.size(); n++) {
    const Seen& seen = report.description.tensors[n];
    if (seen.data) thread.reported[n].epoch = storage_of(seen).epoch;
  }
  post(thread, report, 0, report.treatment & Values, false);
}

}  // namespace
}  // namespace dbgext
