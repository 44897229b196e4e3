// How the Auditor checks a step that has raised no alarm.

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <sstream>
#include <utility>

#include "recovery/job/auditor.hpp"

namespace regroup {

/// Acts on all four runs of an audit whose first two have differed. It returns if the step goes on.
Judgement Auditor::judge_audit(const Testimonies& all) {
  if (!have_one_platform(all)) {
    note_unrepeatable("the ranks differ in their processors, libraries or numbers of threads");
    return {Finding::unrepeatable};
  }
  const std::vector<Runs> replicas = ring().runs_of(all);
  Judgement judgement = judge(replicas);
  const int replica = judgement.replica;
  switch (judgement.finding) {
    case Finding::unlike: are_passes_like_ = false; [[fallthrough]];
    case Finding::sound: note_clean(all); break;
    case Finding::unrepeatable:
      note_unrepeatable("runs of the same share give different gradients");
      break;
    case Finding::disputed:
      if (!is_proven_) {
        note_unrepeatable("the two replicas compute different gradients for the same share");
      } else if (!lacks_state(0) && !lacks_state(1)) {
        const std::string why = std::string("two replicas compute different gradients") + no_third;
        ask_spare(all, all.front().is_newcomer ? 0 : 1, why);
        stop(why);
      }
      break;
    case Finding::lasting:
      if (lacks_state(replica)) return {Finding::unrepeatable};
      if (is_proven_) {
        // Two bad newcomers in a row are less likely than state that no newcomer gets.
        const bool is_new = all[ring().ranks_of(replica).front()].is_newcomer;
        if (!is_new || !std::exchange(has_evicted_newcomer_, true)) condemn(all, judgement);
      }
      note_unrepeatable(fmt::format(
          "{} computed other gradients than the rest from the start. Either the program depends on "
          "the rank or on state that is not protected, or that device is bad",
          ring().name_of(replica)));
      return {Finding::unrepeatable};
    case Finding::passing:
      // If a real pass is the odd one, audit() decides. Its replays may not be like it.
      if (is_replaying()) {
        report_passing(replica, "one run of an audit was outvoted");
      }
  }
  return judgement;
}

/// A member that has joined late has not run the earlier steps, so it lacks what they have written
/// to state that is not protected. If `replica` differs so from all older members, this says so. It
/// is a collective of the world.
bool Auditor::lacks_state(int replica) {
  const auto since = [this](Rank rank) { return session_.view().peer(rank).since; };
  const Rank late = std::ranges::max(ring().ranks_of(replica), {}, since);
  std::vector<Rank> older = session_.mesh().group_of("dp", late);
  std::erase_if(older, [&](Rank rank) { return since(rank) >= since(late); });
  if (older.empty()) return false;

  const auto lines_of = [](const std::string& text) {
    std::set<std::string> lines;
    std::istringstream stream(text);
    for (std::string line; std::getline(stream, line);) lines.insert(line);
    return lines;
  };
  const bool is_older = std::ranges::count(older, runtime_.rank.load()) != 0;
  std::string text;
  if (is_older || runtime_.rank == late) descriptions_.run(text);
  const std::set<std::string> own = lines_of(text);
  const std::set<std::string> lines =
      lines_of(runtime_.state_group.broadcast_bytes(text, older[0]));
  std::vector<std::uint8_t> is_lacked;
  is_lacked.reserve(lines.size());
  for (const std::string& line : lines) {
    is_lacked.push_back(own.contains(line) ? runtime_.rank != late : !is_older);
  }
  runtime_.state_group.all_reduce(is_lacked, ReduceOp::min);
  const auto found = std::ranges::find(is_lacked, 1);
  if (found == is_lacked.end()) return false;
  const std::string& line = *std::next(lines.begin(), found - is_lacked.begin());
  note_unrepeatable(fmt::format(
      "rank {} has joined late, and computes other gradients. Its '{}' differs from that of the "
      "older ranks, so protect that",
      late, line.substr(0, line.find('\t'))));
  return true;
}

/// The checksum is linear, so the balances of all ranks cancel if the sums are right.
void Auditor::check_reduction(std::uint64_t balance) {
  runtime_.state_group.all_reduce(Buffer(&balance, 1, DataType::int64));
  if (balance == 0) return;
  if (trial_.restarts++ > most_restarts) stop("the reduction of the gradients keeps going wrong");
  trial_.had_wrong_sums = true;
  run_again(run_);
}

bool Auditor::is_audit_due() const noexcept {
  return is_audit_due_ && framework_.audits_passes && !is_replaying() && !wants_another_run();
}

void Auditor::audit(std::optional<std::uint64_t> own, const Repeat& repeat) {
  is_audit_due_ = false;
  const auto odd_pass = std::exchange(trial_.odd_pass, std::nullopt);
  bool lacks_digests = !own;
  const auto run = [&](int shift) {
    const std::optional<std::uint64_t> digest = repeat(shift);
    lacks_digests = lacks_digests || !digest;
    return digest.value_or(0);
  };
  Runs runs{own.value_or(0), run(1 % ring().size())};
  Testimonies all = gather(runs, lacks_digests);
  if (any_has(all, &Testimony::lacks_digests)) return;
  if (neighbours_agree(ring().runs_of(all))) {
    if (odd_pass)
      report_passing(odd_pass->first, "an audit has outvoted one pass, which was redone");
    are_passes_like_ = true;
    return note_clean(all);
  }

  runs.again = run(0);
  runs.third = run(third_shift(ring().size()));
  rule_out_damage();
  all = gather(runs, lacks_digests);
  if (any_has(all, &Testimony::lacks_digests)) return;
  const Judgement judgement = judge_audit(all);
  if (judgement.finding != Finding::passing) return;
  const std::pair first(judgement.replica, ring().runs_of(all)[judgement.replica].first);
  if (first.second == judgement.right[judgement.replica]) {
    return report_passing(judgement.replica, "one replay of an audit was outvoted");
  }
  // The real pass differs from three replays. If it gives the same digest when it is redone, it has
  // a part that they lack, such as a penalty on the weights, and was right.
  if (are_passes_like_ && first != odd_pass && trial_.restarts++ <= most_restarts) {
    trial_.odd_pass = first;
    is_audit_due_ = true;
    run_again(run_);
  }
  are_passes_like_ = false;
  note_clean(all);
}

}  // namespace regroup
