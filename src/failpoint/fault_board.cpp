#include "src/failpoint/fault_board.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstring>

#include "src/base/check.hpp"
#include "src/base/foreign_launchers.hpp"
#include "src/base/units.hpp"

namespace regroup {
namespace {

/// Change this whenever the page's layout changes, or the numeric value of a kind or a point.
constexpr std::uint64_t board_format = 0x3364'7261'6f62'6772;

/// The contents of one slot. It fits in one word, so that processes can swap it atomically.
struct alignas(8) PostedFault {
  enum class State : std::uint8_t { empty, posted, taken };

  State state = State::empty;
  Injection::Kind kind{};
  Point point{};
  Injection::Error error{};
  /// While posted, the rank that the fault is for, or -1 for any. Once taken, the process group of
  /// the member that took it.
  std::int32_t who = -1;
};
static_assert(std::atomic<PostedFault>::is_always_lock_free);

Mapping map_board(const Fd& file, std::size_t bytes) {
  void* data = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (data == MAP_FAILED) throw_errno("cannot map the board of faults");
  return {data, bytes};
}

}  // namespace

struct FaultBoard::Page {
  std::uint64_t format = board_format;
  bool follows_operations = false;
  std::atomic<bool> transacts = false;
  std::atomic<int> shielded = 0;
  std::atomic<std::int64_t> furthest = 0;
  std::atomic<std::uint64_t> commits = 0;
  std::atomic<std::uint64_t> operations = 0;
  std::atomic<std::uint64_t> redone = 0;
  std::array<std::atomic<PostedFault>, slots> faults{};
};

FaultBoard FaultBoard::create(bool follows_operations, std::int64_t furthest) {
  FaultBoard board;
  board.file_ = Fd(::memfd_create("regroup-faults", MFD_CLOEXEC));
  if (!board.file_ || ::ftruncate(board.file_.get(), sizeof(Page)) != 0) {
    throw_errno("cannot make a board for faults");
  }
  board.mapping_ = map_board(board.file_, sizeof(Page));
  new (board.mapping_.data()) Page{.follows_operations = follows_operations, .furthest = furthest};
  return board;
}

std::optional<FaultBoard> FaultBoard::find() {
  const std::string name(read_variable(variable));
  if (name.empty()) return std::nullopt;
  const Fd file(::open(name.c_str(), O_RDWR | O_CLOEXEC));
  require(static_cast<bool>(file), "{} is {}, which cannot be opened: {}", variable, quote(name),
          std::strerror(errno));
  std::uint64_t format = 0;
  require(::pread(file.get(), &format, sizeof format, 0) == sizeof format &&
              format == board_format && ::lseek(file.get(), 0, SEEK_END) == sizeof(Page),
          "{} was not set by the `regroup chaos` of this release", variable);
  FaultBoard board;
  board.mapping_ = map_board(file, sizeof(Page));
  return board;
}

std::string FaultBoard::name() const {
  return fmt::format("/proc/{}/fd/{}", ::getpid(), file_.get());
}

void FaultBoard::post(std::size_t slot, Injection::Kind kind, Point point, std::optional<Rank> rank,
                      Injection::Error error) {
  page().faults.at(slot) =
      PostedFault{PostedFault::State::posted, kind, point, error, rank.value_or(-1)};
}

std::optional<int> FaultBoard::taker(std::size_t slot) const {
  const PostedFault fault = page().faults.at(slot);
  return fault.state == PostedFault::State::taken ? std::optional(fault.who) : std::nullopt;
}

bool FaultBoard::withdraw(std::size_t slot) {
  std::atomic<PostedFault>& cell = page().faults.at(slot);
  PostedFault fault = cell;
  return fault.state != PostedFault::State::taken && cell.compare_exchange_strong(fault, {});
}

void FaultBoard::shield(int process_group) { page().shielded = process_group; }

FaultBoard::Progress FaultBoard::progress() const {
  return {page().transacts, page().furthest, page().commits, page().operations, page().redone};
}

bool FaultBoard::follows_operations() const { return page().follows_operations; }

void FaultBoard::note(Point point, std::int64_t step) {
  if (point == Point::section || point == Point::start) page().transacts = true;
  if (point == Point::collective) ++page().operations;
  if (point != Point::commit) return;
  std::int64_t known = page().furthest;
  while (known < step && !page().furthest.compare_exchange_weak(known, step)) continue;
  if (step < known) ++page().redone;
  ++page().commits;
}

std::optional<Injection> FaultBoard::take(Point point, Rank rank,
                                          const std::function<bool(const Injection&)>& can_fire) {
  for (std::atomic<PostedFault>& cell : page().faults) {
    PostedFault fault = cell;
    if (fault.state != PostedFault::State::posted || fault.point != point) continue;
    Injection injection{.kind = fault.kind, .point = point, .error = fault.error};
    if (damages_state(fault.kind)) injection.state = "*";
    if ((fault.who >= 0 && fault.who != rank) || !can_fire(injection)) continue;
    const int group = ::getpgrp();
    if (ends_member(fault.kind) && group == page().shielded) continue;
    if (cell.compare_exchange_strong(
            fault, {PostedFault::State::taken, fault.kind, point, fault.error, group})) {
      return injection;
    }
  }
  return std::nullopt;
}

}  // namespace regroup
