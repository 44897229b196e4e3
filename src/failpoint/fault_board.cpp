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

/// Changes with the page's layout, and with the numbers of kinds and points.
constexpr std::uint64_t board_format = 0x3264'7261'6f62'6772;

struct alignas(8) Notice {
  enum class State : std::uint16_t { empty, posted, taken };

  State state = State::empty;
  Injection::Kind kind{};
  Point point{};
  std::int32_t who = -1;  ///< The rank that it is for, and then the taker's process group.
};
static_assert(std::atomic<Notice>::is_always_lock_free);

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
  std::array<std::atomic<Notice>, slots> notices{};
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

void FaultBoard::post(std::size_t slot, Injection::Kind kind, Point point,
                      std::optional<Rank> rank) {
  page().notices.at(slot) = Notice{Notice::State::posted, kind, point, rank.value_or(-1)};
}

std::optional<int> FaultBoard::taker(std::size_t slot) const {
  const Notice notice = page().notices.at(slot);
  return notice.state == Notice::State::taken ? std::optional(notice.who) : std::nullopt;
}

bool FaultBoard::withdraw(std::size_t slot) {
  std::atomic<Notice>& place = page().notices.at(slot);
  Notice notice = place;
  return notice.state != Notice::State::taken && place.compare_exchange_strong(notice, {});
}

void FaultBoard::shield(int process_group) { page().shielded = process_group; }

FaultBoard::Progress FaultBoard::progress() const {
  return {page().transacts, page().furthest, page().commits, page().operations};
}

bool FaultBoard::follows_operations() const { return page().follows_operations; }

void FaultBoard::note(Point point, std::int64_t step) {
  if (point == Point::section || point == Point::start) page().transacts = true;
  if (point == Point::collective) ++page().operations;
  if (point != Point::commit) return;
  std::int64_t known = page().furthest;
  while (known < step && !page().furthest.compare_exchange_weak(known, step)) continue;
  ++page().commits;
}

std::optional<Injection::Kind> FaultBoard::take(
    Point point, Rank rank, const std::function<bool(Injection::Kind)>& can_fire) {
  for (std::atomic<Notice>& place : page().notices) {
    Notice notice = place;
    if (notice.state != Notice::State::posted || notice.point != point) continue;
    if ((notice.who >= 0 && notice.who != rank) || !can_fire(notice.kind)) continue;
    const int group = ::getpgrp();
    if (costs_the_member(notice.kind) && group == page().shielded) continue;
    if (place.compare_exchange_strong(notice, {Notice::State::taken, notice.kind, point, group})) {
      return notice.kind;
    }
  }
  return std::nullopt;
}

}  // namespace regroup
