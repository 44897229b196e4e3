#include "recovery/job/copy_checker.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <utility>

#include "src/base/checksum.hpp"
#include "src/base/units.hpp"

namespace regroup {
namespace {

/// The repeats of one early change after which the program is blamed. This must be below the number
/// of attempts that the coordinator allows a step, or the job would end without naming the mistake.
constexpr int most_repeats = 2;

/// More changed blocks than this are no longer taken for bits that have flipped at one moment.
constexpr std::uint64_t most_flipped_blocks = 3;

std::string name_of(const Difference& difference) {
  return quote(difference.entry->declaration.name);
}

}  // namespace

CopyChecker::CopyChecker(StateTable& table, const Options& options, Group world, GroupOf group_of)
    : table_(table),
      every_(options.verify_state ? options.compare_every : 0),
      world_(std::move(world)),
      group_of_(std::move(group_of)) {}

void CopyChecker::note_step(bool compare_next) noexcept {
  source_ = Source::update;
  is_due_ = compare_next;
}

void CopyChecker::note_recovery(bool has_new_state) noexcept {
  is_due_ = false;
  if (!has_new_state) return;
  is_unproven_ = true;
  source_ = Source::recovery;
}

std::string CopyChecker::check_before_step(std::int64_t committed_steps) {
  const bool was_asked = std::exchange(is_due_, false);
  if (every_ == 0 || committed_steps == 0 || !(was_asked || committed_steps % every_ == 0)) {
    return {};
  }
  // A copy that fails its own checksums is to blame, whatever the other copies hold.
  table_.verify_all();
  table_.raise_damage();
  return compare(committed_steps, !was_asked);
}

void CopyChecker::check_closing(std::int64_t committed_steps) {
  is_due_ = false;
  if (every_ != 0 && committed_steps != 0) compare(committed_steps, false);
}

std::string CopyChecker::compare(std::int64_t committed_steps, bool may_be_fault) {
  using Verdict = Difference::Verdict;
  const std::vector<Difference> differences = compare_copies(table_, group_of_);
  const bool was_outvoted = outvoted_after_ && *outvoted_after_ < committed_steps;
  std::string mistake;
  std::string disputed;
  for (const Difference& each : differences) {
    if (each.entry->is(protocol::StateKind::rewound)) {
      mistake = fmt::format(
          "after step {}, {} differs between ranks. Change it alike on every rank, or protect it "
          "per rank",
          committed_steps, name_of(each));
    } else if (each.verdict == Verdict::disputed && may_be_fault) {
      disputed = fmt::format("{} [{}, {})", name_of(each), each.replica->range().begin,
                             each.replica->range().end);
    } else if (each.verdict == Verdict::disputed ||
               (each.verdict == Verdict::outvoted && was_outvoted)) {
      mistake = fmt::format(
          "after step {}, the copies of {} differ. Either the update is not the same on every "
          "rank, as when gradients are not reduced or it uses state that is not protected, or a "
          "processor has computed wrongly",
          committed_steps, name_of(each));
    }
    if (!mistake.empty()) break;
  }
  refuse_copies(mistake, differences);

  if (was_outvoted) outvoted_after_.reset();
  for (const Difference& each : differences) {
    if (each.verdict != Verdict::outvoted) continue;
    each.replica->mark_corrupt(each.replica->range());
    outvoted_after_ = committed_steps;
  }
  is_unproven_ = source_ != Source::update || outvoted_after_;
  table_.raise_damage();
  return disputed;
}

void CopyChecker::check_opening() {
  const std::vector<Difference> differences = compare_copies(table_, group_of_);
  // A write on a few ranks looks just like damage, so a majority must not overrule any copy here.
  refuse_copies(differences.empty()
                    ? ""
                    : fmt::format("the copies of {} have changed differently outside a step. "
                                  "Either the program has written it on some ranks only, as in "
                                  "`if rank == 0: load()`, and must write it alike on all; or "
                                  "memory is damaged",
                                  name_of(differences.front())),
                differences);
}

bool CopyChecker::check_early_write(const StateTable::Change& change, protocol::Position target) {
  const std::string& changed = change.name;
  const bool is_repeat = changed == last_changed_ && target == last_target_;
  repeats_ = is_repeat ? repeats_ + 1 : 0;
  last_changed_ = changed;
  last_target_ = target;

  const Group holders = group_of_("dp-cp");
  const auto name = static_cast<std::int64_t>(checksum(changed.data(), changed.size()));
  std::array extremes{name, ~name};
  holders.all_reduce(extremes, ReduceOp::max);
  const bool is_everywhere = !changed.empty() && extremes[0] == ~extremes[1];
  const bool is_written =
      is_everywhere && holders.size() > 1 && !are_separate_faults(*change.replica, holders);
  // A mistake usually shows at its first chance, and a fault hardly ever picks that moment. But a
  // trainer may run a section after every step, so a small change in one proves nothing.
  const bool is_step = target.section == 0;
  const bool is_rewritten = !is_step && change.blocks > most_flipped_blocks;
  const bool is_first_chance = is_everywhere && (source_ == Source::program || is_rewritten);

  std::string mistake;
  if (is_written || is_first_chance || (!changed.empty() && repeats_ >= most_repeats)) {
    mistake = fmt::format(
        "the program has written {} {}, where a fault could not undo it. Write it after a step's "
        "commit point, or between two calls of run() or once()",
        quote(changed),
        is_step ? fmt::format("before the commit point of step {}", target.step) : "in a section");
  }
  refuse_together(mistake);
  return is_everywhere;
}

void CopyChecker::refuse_copies(const std::string& mistake,
                                const std::vector<Difference>& differences) const {
  try {
    refuse_together(mistake);
  } catch (const UsageError&) {
    for (const Difference& each : differences) each.replica->mark_stale(each.replica->range());
    throw;
  }
}

void CopyChecker::refuse_together(const std::string& mistake) const {
  Rank reporter = mistake.empty() ? world_.size() : world_.rank();
  world_.all_reduce({&reporter, 1}, ReduceOp::min);
  if (reporter == world_.size()) return;
  const std::string message = world_.broadcast_bytes(mistake, reporter);
  static_cast<void>(table_.take_damage());  // The next report must not call a mistake damage.
  // The first rank to throw ends the generation. The barrier keeps that from failing the broadcast
  // on a slower rank, which would then never see the message.
  try {
    world_.barrier();
  } catch (const StepAborted&) {
    throw UsageError(message);
  }
  throw UsageError(message);
}

}  // namespace regroup
