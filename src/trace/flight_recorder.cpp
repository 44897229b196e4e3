#include "src/trace/flight_recorder.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <stdexcept>

#include "src/trace/clock.hpp"
#include "src/trace/limits.hpp"
#include "src/trace/nvtx.hpp"

namespace regroup::trace {
namespace {

using Outcome = FlightRecorder::Outcome;

constexpr std::array<char, 16> magic{"regroup-flight"};
constexpr std::uint32_t ring_version = 1;

/// Readings of the processor's counter and of the monotonic clock, taken at the same instant.
struct ClockPair {
  std::uint64_t ticks;
  std::int64_t nanoseconds;
};

// The file is a Header and then the entries, in the writer's byte order.

struct Header {
  std::array<char, 16> magic;
  std::uint32_t version;
  Generation generation;
  std::uint64_t issued;  ///< The number of tickets issued. RecordId t uses entry t % capacity.
  std::int64_t step;
  ClockPair origin;
  /// They are written in turn, so that one is whole whenever the process dies.
  std::array<ClockPair, 2> marks;
  std::uint64_t latest_mark;
  std::array<std::byte, 32> unused;
};

struct Entry {
  std::uint64_t ticket;  ///< 0 while the other fields are being written.
  std::uint64_t began;
  std::uint64_t ended;
  std::uint64_t outcome;
  std::uint64_t sequence;
  std::uint64_t bytes;
  std::int64_t step;
  Generation generation;
  std::int32_t peer;
  std::array<char, 24> operation;
  std::array<char, 32> group;
  nvtx::Range range;
};

struct Ring {
  Header header;
  std::array<Entry, FlightRecorder::capacity> entries;
};

static_assert(sizeof(Header) == 128 && sizeof(Entry) == 128);

template <class T>
T load(T& value) noexcept {
  return std::atomic_ref(value).load(std::memory_order_acquire);
}

template <class T>
void store(T& target, std::type_identity_t<T> value) noexcept {
  std::atomic_ref(target).store(value, std::memory_order_release);
}

Ring& ring_in(const Mapping& memory) noexcept { return *reinterpret_cast<Ring*>(memory.data()); }

/// Two readings of the kernel's clock would use up the whole time that recording an operation may
/// take. Reading the processor's counter costs a third as much. On x86 the counter is trusted only
/// if the kernel itself offers it as a clock source.
std::uint64_t ticks() noexcept {
#if defined(__x86_64__)
  static const bool has_counter = [] {
    std::string sources;
    std::getline(
        std::ifstream("/sys/devices/system/clocksource/clocksource0/available_clocksource"),
        sources);
    return (" " + sources + " ").find(" tsc ") != std::string::npos;
  }();
  if (has_counter) return __builtin_ia32_rdtsc();
#elif defined(__aarch64__)
  std::uint64_t counter = 0;
  asm volatile("mrs %0, cntvct_el0" : "=r"(counter));
  return counter;
#endif
  return now().count();
}

/// Takes the closest of three pairs, because the thread can be preempted between two readings.
ClockPair read_clock_pair() noexcept {
  ClockPair best{};
  std::uint64_t least = UINT64_MAX;
  for (int attempt = 0; attempt < 3; ++attempt) {
    const std::uint64_t before = ticks();
    const Duration time = now();
    const std::uint64_t spread = ticks() - before;
    if (spread >= least) continue;
    least = spread;
    best = {before + spread / 2, time.count()};
  }
  return best;
}

template <std::size_t size>
void put(std::array<char, size>& field, std::string_view text) noexcept {
  field = {};
  std::copy_n(text.data(), std::min(text.size(), size), field.data());
}

template <std::size_t size>
std::string text_of(const std::array<char, size>& field) {
  return {field.begin(), std::find(field.begin(), field.end(), '\0')};
}

bool is_step(std::int64_t number) { return number >= 0 && number <= max_count; }

Mapping map(int flags, int fd) {
  void* data = ::mmap(nullptr, sizeof(Ring), PROT_READ | PROT_WRITE, flags, fd, 0);
  if (data == MAP_FAILED) throw_errno("cannot map the flight ring");
  return {data, sizeof(Ring)};
}

[[gnu::noinline]] nvtx::Range start_range(const FlightRecorder::Call& call) noexcept {
  std::array<char, 96> name{};
  fmt::format_to_n(name.data(), name.size() - 1, "{} {}", call.operation, call.group);
  return nvtx::start(name.data());
}

}  // namespace

FlightRecorder::FlightRecorder() : memory_(map(MAP_PRIVATE | MAP_ANONYMOUS, -1)) { format(); }

FlightRecorder::FlightRecorder(const std::filesystem::path& file) {
  const Fd fd(::open(file.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!fd) throw_errno("cannot create " + file.string());
  // Allocate the blocks now: on a full disk, a store to a hole in a mapped file raises SIGBUS.
  errno = ::posix_fallocate(fd.get(), 0, sizeof(Ring));
  if (errno != 0) throw_errno("cannot make room for " + file.string());
  memory_ = map(MAP_SHARED, fd.get());
  format();
}

void FlightRecorder::format() noexcept {
  const ClockPair origin = read_clock_pair();
  // Touch every page now, so that no operation takes a page fault.
  std::memset(memory_.data(), 0, memory_.size());
  ring_in(memory_).header = {.magic = magic, .version = ring_version, .origin = origin};
  mark_time();
}

FlightRecorder::RecordId FlightRecorder::begin(const Call& call) noexcept {
  auto& [header, entries] = ring_in(memory_);
  const std::uint64_t ticket =
      std::atomic_ref(header.issued).fetch_add(1, std::memory_order_relaxed) + 1;
  Entry& entry = entries[ticket % capacity];
  // This acquire orders the writes below after those of the thread that last used the entry.
  static_cast<void>(load(entry.ticket));
  store(entry.ticket, 0);
  // The process may die at any instruction, so the ticket must be cleared before any field changes.
  std::atomic_signal_fence(std::memory_order_seq_cst);
  entry.began = ticks();
  store(entry.outcome, static_cast<std::uint64_t>(Outcome::pending));
  entry.sequence = call.sequence;
  entry.bytes = call.bytes;
  entry.step = load(header.step);
  entry.generation = load(header.generation);
  entry.peer = call.peer;
  put(entry.operation, call.operation);
  put(entry.group, call.group);
  store(entry.range, nvtx::attached() ? start_range(call) : nvtx::Range::none);
  store(entry.ticket, ticket);
  return RecordId{ticket};
}

void FlightRecorder::end(RecordId ticket, Outcome outcome) noexcept {
  const auto number = static_cast<std::uint64_t>(ticket);
  Entry& entry = ring_in(memory_).entries[number % capacity];
  if (ticket == RecordId::none || load(entry.ticket) != number) return;
  store(entry.ended, ticks());
  store(entry.outcome, static_cast<std::uint64_t>(outcome));
  if (const nvtx::Range range = load(entry.range); range != nvtx::Range::none) nvtx::end(range);
}

void FlightRecorder::set_generation(Generation generation) noexcept {
  store(ring_in(memory_).header.generation, generation);
}

void FlightRecorder::set_step(std::int64_t step) noexcept {
  store(ring_in(memory_).header.step, step);
}

void FlightRecorder::mark_time() noexcept {
  const std::lock_guard lock(mark_mutex_);
  Header& header = ring_in(memory_).header;
  const std::uint64_t spare = 1 - header.latest_mark;
  header.marks[spare] = read_clock_pair();
  store(header.latest_mark, spare);
}

std::string_view to_string(Outcome outcome) noexcept {
  switch (outcome) {
    case Outcome::done: return "done";
    case Outcome::failed: return "failed";
    case Outcome::enqueued: return "enqueued";
    case Outcome::pending: break;
  }
  return "pending";
}

Flight parse_flight(std::span<const std::byte> bytes) {
  Header header{};
  if (bytes.size() >= sizeof header) std::memcpy(&header, bytes.data(), sizeof header);
  if (header.magic != magic) throw std::runtime_error("it is not a flight ring");
  if (header.version != ring_version) {
    throw std::runtime_error(
        fmt::format("it has version {}, and this program reads {}", header.version, ring_version));
  }
  if (!is_step(header.step)) throw std::runtime_error("its step is out of range");

  const ClockPair latest = header.marks[header.latest_mark % 2];
  const auto since = [](std::uint64_t later, std::uint64_t earlier) {
    return static_cast<double>(static_cast<std::int64_t>(later - earlier));
  };
  const double rate = since(latest.nanoseconds, header.origin.nanoseconds) /
                      std::max(since(latest.ticks, header.origin.ticks), 1.0);
  const auto time_of = [&](std::uint64_t count) {
    const double time = static_cast<double>(latest.nanoseconds) + rate * since(count, latest.ticks);
    return Duration(static_cast<std::int64_t>(std::clamp(time, 0.0, 4e18)));
  };

  Flight flight{.step = header.step, .last_alive = time_of(latest.ticks)};
  const std::uint64_t held = std::min<std::uint64_t>(header.issued, FlightRecorder::capacity);
  for (std::uint64_t age = held; age-- > 0;) {
    const std::uint64_t ticket = header.issued - age;
    const std::size_t offset = sizeof header + ticket % FlightRecorder::capacity * sizeof(Entry);
    Entry entry{};
    if (offset + sizeof entry > bytes.size()) continue;
    std::memcpy(&entry, bytes.data() + offset, sizeof entry);
    if (entry.ticket != ticket || entry.outcome > static_cast<int>(Outcome::enqueued)) continue;
    if (!is_step(entry.step)) continue;
    const auto outcome = static_cast<Outcome>(entry.outcome);
    flight.operations.push_back(
        {text_of(entry.operation), text_of(entry.group), entry.sequence, entry.bytes, entry.peer,
         entry.generation, entry.step, time_of(entry.began),
         outcome == Outcome::pending ? std::nullopt : std::optional(time_of(entry.ended)),
         outcome});
  }
  return flight;
}

}  // namespace regroup::trace
