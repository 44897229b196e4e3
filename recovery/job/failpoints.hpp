#pragma once

#include "regroup/buffer.hpp"
#include "src/failpoint/injector.hpp"

namespace regroup {

struct MemberRuntime;
class MemberSession;
class ProgramDeclarations;

/// All of a member's fault injection. The rest of the job only calls hit() at the named points.
/// This class tells the Injector where the member is, and carries out the faults that act on the
/// member's internals: aborts, requests to leave, slow-downs and damage to state. Any thread.
class Failpoints {
 public:
  using OperationHook = std::function<void(std::string_view group, std::string_view operation)>;

  /// `injections` is the value of REGROUP_INJECT. The three objects need not be constructed yet.
  Failpoints(std::string_view injections, MemberRuntime& runtime, MemberSession& session,
             ProgramDeclarations& declarations);

  /// Fires the fault that is planned for `point`, if any. It may then throw, or never return.
  void hit(Point point, std::string_view group = {}, std::string_view operation = {});
  /// Point::join, at which the member has no rank or generation yet.
  void hit_join();
  /// Point::checkpoint, in the background write of the checkpoint of `step`.
  void hit_while_writing(Point point, std::int64_t step);

  /// Sets the step that hit() reports: the one being computed or committed.
  void set_step(std::int64_t step) noexcept { step_ = step; }

  /// Whether spoil() would change a gradient.
  bool miscomputes() const noexcept { return has_glitch_ || is_miscomputing_; }
  /// Makes one element of `gradient` wrong, as an injected glitch or miscompute says.
  void spoil(Buffer gradient);
  /// Says whether the job audits every step, and has shown that it repeats its bits.
  void set_audited(bool is_audited) noexcept { is_audited_ = is_audited; }

  /// For CommContext::Settings::failpoint. Null if nothing needs the points inside operations.
  OperationHook operation_hook();

 private:
  void apply(const Injection& injection);
  void slow_down(const Injection& injection);
  bool can_damage(Injection::Kind kind);
  void damage(const Injection& injection);

  MemberRuntime& runtime_;
  MemberSession& session_;
  ProgramDeclarations& declarations_;
  Injector injector_;
  std::atomic<std::int64_t> step_ = 1;
  std::atomic<unsigned> flips_ = 0;
  std::atomic<bool> has_glitch_ = false;
  std::atomic<bool> is_miscomputing_ = false;
  std::atomic<bool> is_audited_ = false;
  std::atomic<Injection::Error> error_ = Injection::Error::small;
  std::array<int, step_phases.size()> slowdown_percent_{};  ///< For each phase of a step.
};

}  // namespace regroup
