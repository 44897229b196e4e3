#include "recovery/job/failpoints.hpp"

#include "recovery/job/declarations.hpp"
#include "src/base/checksum.hpp"
#include "src/base/units.hpp"

namespace regroup {

static_assert(step_phases.size() == protocol::StepTiming::phases.size());

Failpoints::Failpoints(std::string_view injections, MemberRuntime& runtime, MemberSession& session,
                       ProgramDeclarations& declarations)
    : runtime_(runtime),
      session_(session),
      declarations_(declarations),
      injector_(injections, {[this](std::uint32_t index) { return session_.client().claim(index); },
                             [this](Injection::Kind kind) { return can_damage(kind); },
                             [this](const Injection& injection) { apply(injection); }}) {}

void Failpoints::hit(Point point, std::string_view group, std::string_view operation) {
  injector_.hit(
      {point, runtime_.member, runtime_.rank, runtime_.generation, step_, group, operation});
}

void Failpoints::hit_join() {
  injector_.hit({Point::join, runtime_.member, runtime_.options.rank.value_or(-1), 0, 1});
}

void Failpoints::hit_while_writing(Point point, std::int64_t step) {
  injector_.hit({point, runtime_.member, runtime_.rank, runtime_.generation, step});
}

Failpoints::OperationHook Failpoints::operation_hook() {
  if (!injector_.follows_operations()) return nullptr;
  return [this](std::string_view group, std::string_view operation) {
    if (group == runtime_.memory_copies_group.name()) return;
    if (group == runtime_.folder_copies_group.name()) return;
    Point point = Point::collective;
    if (group == runtime_.vote_group.name()) point = Point::voted;
    if (group == runtime_.repair_group.name()) {
      if (operation == "barrier") return;
      point = operation == "send" ? Point::donate : Point::receive;
    }
    hit(point, group, operation);
  };
}

void Failpoints::apply(const Injection& injection) {
  switch (injection.kind) {
    case Injection::Kind::abort: return session_.abort(Cause::application, "an injected fault");
    case Injection::Kind::leave: return session_.request_leave();
    case Injection::Kind::slow: return slow_down(injection);
    case Injection::Kind::glitch:
    case Injection::Kind::miscompute:
      error_ = injection.error;
      (injection.kind == Injection::Kind::glitch ? has_glitch_ : is_miscomputing_) = true;
      return;
    default: return damage(injection);
  }
}

void Failpoints::spoil(Buffer gradient) {
  if (gradient.count() == 0 || !(has_glitch_.exchange(false) || is_miscomputing_)) return;
  const Buffer element = gradient.slice(gradient.count() / 2, 1);
  std::uint64_t bits = 0;
  const Buffer on_host(&bits, 1, element.type());
  copy(element, on_host);
  switch (error_.load()) {
    case Injection::Error::small: bits ^= 1; break;
    // Several bits of the fraction, whose length depends on the type.
    case Injection::Error::bits: bits ^= element.bytes() > 2 ? 0x5a'a55b : 0x5b; break;
    case Injection::Error::nan: bits = ~std::uint64_t{0}; break;
  }
  copy(on_host, element);
}

/// From now on, the chosen phases of every step sleep for a percentage of the time that they took.
void Failpoints::slow_down(const Injection& injection) {
  for (std::size_t i = 0; i < step_phases.size(); ++i) {
    if (injection.only_in.value_or(step_phases[i]) == step_phases[i]) {
      slowdown_percent_[i] = injection.percent;
    }
  }
  runtime_.step_timer.before_phase_end([this](std::size_t phase, Duration elapsed) {
    std::this_thread::sleep_for(elapsed * slowdown_percent_.at(phase) / 100);
  });
}

/// Without checksums, a poisoned page is the only damage that the member would detect.
bool Failpoints::can_damage(Injection::Kind kind) {
  if (spoils_gradients(kind)) return is_audited_;
  const ReplicaRange* target =
      declarations_.has_state() ? declarations_.table().target({}) : nullptr;
  return target != nullptr && !target->range().empty() &&
         (runtime_.options.verify_state || kind == Injection::Kind::poison);
}

/// Damages an element in the middle of a replica range. Each rank takes another element and bit,
/// since the same change in every copy would be a program's.
void Failpoints::damage(const Injection& injection) {
  StateTable& table = declarations_.table();
  const std::array<std::int64_t, 2> seed{step_, runtime_.generation};
  ReplicaRange* target = injection.state == "*" ? table.any_target(checksum(&seed, sizeof seed))
                                                : table.target(injection.state);
  require(target != nullptr && !target->range().empty(),
          "REGROUP_INJECT entry {} finds no state here", quote(injection.text));
  const Buffer values = target->values();
  const Buffer element = values.slice((values.count() / 2 + runtime_.rank) % values.count(), 1);
  const bool poisons = injection.kind == Injection::Kind::poison;
  // A page that state shares with other data cannot be replaced after a SIGBUS. For such a page the
  // injection flips a bit and reports the damage, as a program would.
  if (poisons && PoisonGuard::covers(element.data())) return PoisonGuard::poison(element.data());
  std::uint64_t bits = 0;
  const Buffer on_host(&bits, 1, element.type());
  copy(element, on_host);
  // The same bit twice would undo the damage, perhaps after its use.
  bits ^= 1U << ((2 * runtime_.rank + flips_++ % 2) % 8);
  copy(on_host, element);
  // With its checksums computed again, the copy looks sound until it is compared with the others.
  if (injection.kind == Injection::Kind::diverge) target->compute_checksums();
  if (poisons) declarations_.report_damage(element, "an injected ECC error");
}

}  // namespace regroup
