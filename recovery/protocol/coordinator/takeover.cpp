#include "recovery/protocol/coordinator/takeover.hpp"

#include <algorithm>

#include "recovery/protocol/planner/host_loss_risk.hpp"
#include "src/mesh/group_rule.hpp"

namespace regroup::protocol {

EpochRecord EpochRecord::of(const View& view) {
  EpochRecord epoch{view.term, view.generation};
  for (const View::Slot& slot : view.ranks) epoch.ranks.push_back(slot.peer.member);
  for (const Peer& donor : view.donors) epoch.donors.push_back(donor.member);
  return epoch;
}

bool EpochRecord::lists(MemberId member) const {
  return ranks.empty() || std::count(ranks.begin(), ranks.end(), member) != 0 ||
         std::count(donors.begin(), donors.end(), member) != 0;
}

Takeover::Takeover(const Policy& policy, Decision last, std::optional<EpochRecord> epoch, Time now,
                   Duration patience)
    : policy_(policy),
      last_(std::move(last)),
      epoch_record_(std::move(epoch)),
      deadline_(now + policy.heartbeat_timeout),
      patient_until_(now + patience) {
  if (epoch_record_) {
    listed_.insert(epoch_record_->ranks.begin(), epoch_record_->ranks.end());
    listed_.insert(epoch_record_->donors.begin(), epoch_record_->donors.end());
  }
  call_roll();
}

void Takeover::call_roll() {
  const View& view = last_.view;
  missing_.clear();
  for (int index = 0; index < view.participants(); ++index) {
    const Peer& peer = view.peer(index);
    if (!peer.endpoint.empty() && !present_.contains(peer.member) && !dead_.contains(peer.member)) {
      missing_[peer.member] = peer.endpoint;
    }
  }
  std::erase_if(ahead_, [&](MemberId id) { return present_.at(id).view <= view.stamp(); });
}

bool Takeover::arrive(Rejoin rejoin, Time now) {
  const MemberId id = rejoin.hello.peer.member;
  for (const MemberId dead : rejoin.dead_peers) {
    if (missing_.contains(dead)) lose(dead);
  }
  if (refusing_.contains(id) || (missing_.contains(id) && now >= deadline_)) {
    // The network is back, and the others are about to call. A probe may still bring a refusal.
    trusts_refusals_ = false;
    refusing_.clear();
    deadline_ = now + policy_.heartbeat_timeout;
  }
  if (rejoin.admitted && !listed_.empty() && !listed_.contains(id)) {
    lose(id);
    return false;
  }
  if (rejoin.view > last_.view.stamp()) ahead_.insert(id);
  missing_.erase(id);
  dead_.erase(id);
  present_[id] = std::move(rejoin);
  return true;
}

void Takeover::lose(MemberId member) {
  present_.erase(member);
  missing_.erase(member);
  ahead_.erase(member);
  dead_.insert(member);
  if (asked_ == member) asked_.reset();
}

void Takeover::note_refusal(MemberId member) {
  if (trusts_refusals_ && missing_.contains(member)) refusing_.insert(member);
}

void Takeover::adopt(Decision decision) {
  asked_.reset();
  if (decision.view.stamp() <= last_.view.stamp()) return;
  last_ = std::move(decision);
  call_roll();
}

std::optional<MemberId> Takeover::next_to_ask() {
  if (asked_ || ahead_.empty()) return std::nullopt;
  return asked_ = *ahead_.begin();
}

Takeover::Verdict Takeover::verdict(Time now) const {
  if (!ahead_.empty()) return Verdict::open;
  if (!epoch_record_) return missing_.empty() && has_valid_lease() ? Verdict::won : Verdict::open;

  // A generation of which one rank has never heard cannot have committed a step.
  const bool is_latest = epoch_record_->generation <= last_.view.generation ||
                         std::any_of(epoch_record_->ranks.begin(), epoch_record_->ranks.end(),
                                     [&](MemberId id) { return present_.contains(id); });
  const bool awaits_nobody = std::ranges::all_of(
      missing_, [&](const auto& entry) { return refusing_.contains(entry.first); });
  if (now < deadline_ && !(awaits_nobody && is_latest)) return Verdict::open;
  if (now < gives_up_at()) return now < deadline_ ? Verdict::open : Verdict::short_handed;
  return is_latest ? Verdict::won : Verdict::outrun;
}

/// When it may go on without the missing. A side that lacks state waits longer than one that is
/// only small, so that the side with a whole copy comes first.
Time Takeover::gives_up_at() const {
  if (missing_.empty()) return {};
  View view = last_.view;
  std::map<ModelCoords, const Declaration*> declarations;
  for (const auto& [id, rejoin] : present_) {
    const Declaration& declaration = rejoin.declaration;
    if (declaration.shape && rejoin.admitted) view.shape = *declaration.shape;
    if (declaration.complete)
      declarations[declaration.model_coords.value_or(ModelCoords{})] = &declaration;
  }
  std::vector<StateDeclaration> states;
  for (const auto& [model_coords, declaration] : declarations) {
    states.insert(states.end(), declaration->states.begin(), declaration->states.end());
  }
  const auto loses = [&](const std::function<bool(MemberId)>& is_gone) {
    return fits(view.shape, view.world()) && loses_state(view, states, policy_.replicas, is_gone);
  };
  const auto is_absent = [&](MemberId id) { return !present_.contains(id); };
  const auto is_dead = [&](MemberId id) { return is_absent(id) && !missing_.contains(id); };
  if (loses(is_absent) && !loses(is_dead)) return patient_until_ + policy_.election_time();
  const auto here =
      std::ranges::count_if(present_, [](const auto& entry) { return entry.second.admitted; });
  return std::ssize(missing_) > here ? patient_until_ : Time{};
}

bool Takeover::has_valid_lease() const {
  const View& view = last_.view;
  bool all_here = true;
  for (int index = 0; index < view.participants(); ++index) {
    const Peer& peer = view.peer(index);
    const auto found = present_.find(peer.member);
    if (found != present_.end() && found->second.has_valid_lease) return true;
    all_here = all_here && (found != present_.end() || peer.endpoint.empty());
  }
  return all_here;
}

}  // namespace regroup::protocol
