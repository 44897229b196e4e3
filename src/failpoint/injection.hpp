#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "regroup/types.hpp"

namespace regroup {

/// The named instants at which a fault can be injected. docs/testing.md describes them.
enum class Point : std::uint8_t {
  join,
  start,
  compute,
  collective,
  vote,
  voted,
  update,
  commit,
  publish,
  section,
  report,
  decided,
  donate,
  receive,
  repaired,
  load,
  checkpoint,
  gasp,
  finish,
};

/// The points at which the phases of a step begin, in the order of protocol::StepTiming's.
inline constexpr std::array step_phases{Point::compute, Point::vote, Point::update, Point::publish};

/// One entry of REGROUP_INJECT, as in "kill@rank=2,step=80,point=vote".
struct Injection {
  enum class Kind : std::uint8_t {
    kill,
    crash,
    freeze,
    hang,
    slow,
    abort,
    leave,
    bitflip,
    poison,
    diverge,
    exception,
    // These strike the whole job, and only `regroup chaos` deals them.
    pause,
    preempt,
    orphan,
    // These need `regroup chaos --hosts`.
    drop,
    reject,
    flap,
    lose,
  };

  std::string text;
  Kind kind = Kind::kill;
  Point point = Point::compute;
  std::optional<Rank> rank;
  std::optional<MemberId> member;
  std::optional<std::int64_t> step;
  std::optional<Generation> generation;
  std::string operation;
  std::string group;
  std::string state;
  Duration duration = std::chrono::seconds(1);
  int percent = 0;  ///< By which `slow` stretches every later step, in place of a sleep.
  std::optional<Point> only_in;  ///< The one phase that it stretches.

  /// Reads a list separated by semicolons. Throws UsageError.
  static std::vector<Injection> parse(std::string_view list);
};

std::string_view to_string(Point point);
std::string_view to_string(Injection::Kind kind);

/// These throw UsageError, with the words that there are.
Point parse_point(std::string_view word);
Injection::Kind parse_kind(std::string_view word);

constexpr bool damages_state(Injection::Kind kind) {
  using enum Injection::Kind;
  return kind == bitflip || kind == poison || kind == diverge;
}

constexpr bool strikes_the_job(Injection::Kind kind) { return kind >= Injection::Kind::pause; }

constexpr bool strikes_hosts(Injection::Kind kind) { return kind >= Injection::Kind::drop; }

constexpr bool costs_the_member(Injection::Kind kind) {
  return !strikes_the_job(kind) && !damages_state(kind) && kind != Injection::Kind::abort &&
         kind != Injection::Kind::slow;
}

class FaultBoard;

/// Fires each injection once in the whole job, on the first member that reaches it. Under
/// `regroup chaos` it also fires those that it takes from the FaultBoard.
class Injector {
 public:
  /// Where a member is.
  struct Site {
    Point point;
    MemberId member;
    Rank rank;
    Generation generation;
    std::int64_t step;  ///< The one that is being computed, committed or saved.
    std::string_view group = {};
    std::string_view operation = {};
  };

  struct Hooks {
    std::function<bool(std::uint32_t index)> claim;  ///< Whether no other member has fired it.
    std::function<void()> abort;
    std::function<void()> leave;
    std::function<void(const Injection&)> damage;
    std::function<void(const Injection&)> slow_down;
    std::function<bool(Injection::Kind)> can_damage;  ///< Here and now, in a way that is noticed.
  };

  /// Whether anything may fire inside an operation, or wants to know of them.
  static bool follows_operations(const std::vector<Injection>& injections);

  Injector(std::vector<Injection> injections, Hooks hooks);
  ~Injector();

  /// May never return. Any thread.
  void reach(const Site& site);

 private:
  void fire(const Injection& injection) const;

  const std::vector<Injection> injections_;
  const Hooks hooks_;
  std::unique_ptr<FaultBoard> board_;
  std::mutex mutex_;
  std::vector<bool> spent_;
};

}  // namespace regroup
