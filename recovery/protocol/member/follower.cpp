#include "recovery/protocol/member/follower.hpp"

#include <algorithm>

#include "recovery/protocol/abridge.hpp"
#include "src/mesh/group_rule.hpp"

namespace regroup::protocol {

Follower::Follower(Hello hello, std::optional<std::string> coordinator, Duration patience, Time now)
    : hello_(std::move(hello)), uses_lease_store_(!coordinator), join_patience_(patience) {
  if (!coordinator) return;
  first_endpoint_ = std::move(*coordinator);
  endpoints_ = {Successor{first_endpoint_}};
  dial(now);
}

// What the member says.

void Follower::send(MemberMessage request) {
  if (auto* report = std::get_if<Report>(&request)) {
    remember(*report);
  } else if (const auto* declaration = std::get_if<Declaration>(&request)) {
    declaration_ = *declaration;
  } else if (const auto* claim = std::get_if<Claim>(&request)) {
    claim_ = *claim;
  } else if (const auto* log = std::get_if<StartUpLog>(&request)) {
    start_up_log_.entries.insert(log->entries.begin(), log->entries.end());
  } else if (std::holds_alternative<Saved>(request) || std::holds_alternative<End>(request)) {
    last_words_.push_back(request);
  } else if (std::holds_alternative<StopRequest>(request) ||
             std::holds_alternative<ProgramFailure>(request)) {
    reasons_.push_back(request);
  } else if (const auto* death = std::get_if<PeerDied>(&request)) {
    dead_peers_.push_back(death->member);
    if (line_ == Line::greeting) return emit(std::move(request));  // A roll call waits for it.
  }
  if (line_ == Line::open) emit(std::move(request));
}

void Follower::emit(MemberMessage request) {
  if (auto* report = std::get_if<Report>(&request)) {
    abridge(*report, known_states_);
    if (!report->has_same_states) known_states_ = report->declaration.states;
  } else if (const auto* declaration = std::get_if<Declaration>(&request)) {
    known_states_ = declaration->states;
  }
  effects_.emplace_back(std::move(request));
}

/// Silence across a network may be an outage, which the job waits out. With an arbiter, a member
/// must outlast the successors' own patience too.
Duration Follower::patience() const noexcept {
  if (member() == MemberId::none) return join_patience_;
  if (is_leaving_ || !(uses_lease_store_ || is_remote_)) return timeout();
  return job_patience_ + (uses_lease_store_ ? 2 * policy().election_time() : timeout());
}

void Follower::remember(Report& report) {
  if (const std::optional<Fault>& fault = report.fault) {
    // A fault that came in a Stop is hearsay.
    const bool is_own = !stopped_by_ || stopped_by_->member != fault->member ||
                        stopped_by_->evidence != fault->evidence;
    if (fault->cause == Cause::timeout) report.unreachable = awaited_;
    if (fault->cause == Cause::link && is_own) report.unreachable = {fault->member};
  }
  declaration_.model_coords =
      report.declaration.model_coords ? report.declaration.model_coords : declaration_.model_coords;
  if (report.declaration.complete && !declaration_.complete) declaration_ = report.declaration;
  if (!report.progress) {
    admitted_ = false;
    offered_ = true;
    if (last_) successor_since_ = last_->view.generation + 1;
  }
  report_ = report;
}

void Follower::tick(Heartbeat heartbeat, Time now) {
  if (ended_) return;
  ++unanswered_;
  ++leaderless_;
  is_leaving_ = heartbeat.leaving;
  // The member that asked for it may have stopped together with the coordinator.
  if (has_given_up()) extended_deadline_ = std::min(extended_deadline_, now + policy().op_timeout);
  if (!heartbeat.awaited.empty()) awaited_ = heartbeat.awaited;
  heartbeat.sent = now;
  if (line_ == Line::open) effects_.emplace_back(MemberMessage(std::move(heartbeat)));
  if (line_ == Line::closed && !endpoints_.empty()) dial(now);
}

// What it hears.

void Follower::receive(CoordinatorMessage order, Time now) {
  if (line_ == Line::closed) return;
  if (const auto* not_leader = std::get_if<NotLeader>(&order)) {
    // Whoever is at that door has decided nothing so far.
    if (now < lease_expiry_) lease_expiry_ = dialled_ + timeout();
    if (not_leader->for_good && !uses_lease_store_) return lose_line(Loss::absent, now);
    line_ = Line::closed;
    was_hung_up_on_ = false;
    effects_.emplace_back(Dial{});
    if (member() == MemberId::none) try_other_endpoint();
    return;
  }
  unanswered_ = 0;
  if (std::holds_alternative<FailoverPending>(order)) return;
  if (!std::holds_alternative<GetLastDecision>(order)) leaderless_ = 0;
  if (const auto* alive = std::get_if<Alive>(&order)) {
    job_patience_ = std::max(alive->patience, policy().least_patience());
    lease_expiry_ = std::max(lease_expiry_, alive->sent + timeout());
    // It ends gently, as a successor may have yet to hear of the phase.
    extended_deadline_ =
        std::max(alive->sent + alive->extension, std::min(extended_deadline_, now + timeout()));
  } else if (auto* coordinator_state = std::get_if<CoordinatorState>(&order)) {
    keep(std::move(*coordinator_state));
  } else if (std::holds_alternative<GetLastDecision>(order)) {
    if (last_) effects_.emplace_back(MemberMessage(LastDecision{*last_, last_->view}));
  } else if (auto* ending = std::get_if<End>(&order)) {
    end(std::move(*ending));
  } else if (const auto* greeting = std::get_if<Welcome>(&order)) {
    welcome(*greeting);
  } else if (auto* decision = std::get_if<Decision>(&order)) {
    if (accept(*decision)) effects_.emplace_back(std::move(order));
  } else {
    if (const auto* offer = std::get_if<Offer>(&order)) accept(*offer);
    if (const auto* stop = std::get_if<Stop>(&order)) stopped_by_ = stop->fault;
    if (const auto* known = std::get_if<PeerList>(&order)) known_peers_ = known->peers;
    if (const auto* log = std::get_if<StartUpLog>(&order)) {
      start_up_log_.entries.insert(log->entries.begin(), log->entries.end());
    }
    if (std::holds_alternative<Answer>(order)) claim_.reset();
    effects_.emplace_back(std::move(order));
  }
}

void Follower::keep(CoordinatorState coordinator_state) {
  replicated_ = std::move(coordinator_state);
  uses_lease_store_ = uses_lease_store_ || replicated_.uses_lease_store;
}

void Follower::welcome(const Welcome& welcome) {
  if (welcome.term < term_) return end({Terminated::Reason::failed, "its coordinator is deposed"});
  term_ = welcome.term;
  keep(welcome.coordinator_state);
  line_ = Line::open;
  endpoints_ = {Successor{endpoints_.front().endpoint}};
  dead_endpoint_.clear();
  lease_expiry_ = dialled_ + timeout();
  const std::string& own = hello_.peer.endpoint;
  is_remote_ = !is_on_loopback(own) && host_of(endpoint()) != host_of(own);
  if (std::exchange(hello_.peer.member, welcome.member) == MemberId::none) {
    effects_.emplace_back(CoordinatorMessage(welcome));
  }
  if (!start_up_log_.entries.empty()) effects_.emplace_back(MemberMessage(start_up_log_));
  effects_.insert(effects_.end(), reasons_.begin(), reasons_.end());
  if (report_) emit(*report_);
  if (claim_) effects_.emplace_back(MemberMessage(*claim_));
  effects_.insert(effects_.end(), last_words_.begin(), last_words_.end());
}

bool Follower::accept(Decision& decision) {
  std::optional<View> view = apply_delta(last_ ? &last_->view : nullptr, decision.delta);
  if (!view || (last_ && view->stamp() <= last_->view.stamp())) {
    end({Terminated::Reason::failed, "the coordinator's view does not follow from the last one"});
    return false;
  }
  decision.view = std::move(*view);
  last_ = decision;
  last_->transfers.clear();
  const std::optional<int> index = decision.view.index_of(member());
  admitted_ = index.has_value();
  successor_since_ = index ? decision.view.peer(*index).since : decision.view.generation;
  known_peers_.clear();
  std::erase_if(dead_peers_, [&](MemberId id) { return !decision.view.index_of(id); });
  stopped_by_.reset();
  awaited_.clear();
  // One that has finished reports only once, and decisions just keep it informed.
  if (report_ && report_->activity == Activity::finished) return false;
  report_.reset();
  return true;
}

void Follower::accept(const Offer& offer) {
  report_.reset();
  offered_ = true;
  if (offer.rank == Offer::same_rank) return;
  declaration_.model_coords =
      model_coords_of(Mesh(offer.world, offer.shape.value_or(MeshShape{})), offer.rank);
  declaration_.initial_rank = offer.rank;
}

void Follower::end(End end) {
  effects_.emplace_back(CoordinatorMessage(std::move(end)));
  hang_up();
}

void Follower::hang_up() {
  if (std::exchange(ended_, true)) return;
  admitted_ = false;
  line_ = Line::closed;
  endpoints_.clear();
  effects_.emplace_back(Dial{});
}

// How it finds a coordinator.

void Follower::lose_line(Loss loss, Time now) {
  const Line line = std::exchange(line_, Line::closed);
  if (line == Line::closed) return;
  // An arbiter makes a wrong guess harmless, so it may take the refusal of one that has hung up.
  const bool is_gone =
      loss == Loss::absent || (loss == Loss::refused && was_hung_up_on_ && uses_lease_store_);
  was_hung_up_on_ = line == Line::open || (was_hung_up_on_ && loss == Loss::closed);
  if (is_gone && dead_endpoint_.empty()) dead_endpoint_ = endpoints_.front().endpoint;
  if (is_gone && uses_lease_store_) {
    endpoints_.clear();
  } else if (member() == MemberId::none) {
    try_other_endpoint();
  } else if (is_gone) {
    pass_on(now);
  } else if (line == Line::open) {
    if (!uses_lease_store_ && !is_remote_) list_successors();
    dial(now);  // A closed line does not show who has died. A refusal may.
  }
}

/// A newcomer tries in turn the address that it was given, and the one that the arbiter has named.
void Follower::try_other_endpoint() {
  std::rotate(endpoints_.begin(), endpoints_.begin() + 1, endpoints_.end());
}

/// With no arbiter, only the coordinator's own machine can know that it has died, so the successor
/// is from there. It listens at the same address, which members elsewhere go on calling.
void Follower::list_successors() {
  const bool knows_better = !known_peers_.empty() || !last_;
  for (const Peer& heir : knows_better ? known_peers_ : succession(last_->view)) {
    const bool is_local = host_of(heir.endpoint) == host_of(hello_.peer.endpoint);
    if (is_local) endpoints_.push_back({heir.endpoint, heir.since});
  }
}

/// Goes to the next in line. All members have the same line, but for the dead and for newcomers at
/// its end, so they all stop at the same door.
void Follower::pass_on(Time now) {
  const std::string& own = hello_.peer.endpoint;
  do {
    endpoints_.pop_front();
  } while (!endpoints_.empty() && endpoints_.front().endpoint == own && !admitted_ && !hosting_);
  if (endpoints_.empty()) return hang_up();
  if (endpoints_.front().endpoint == own && !std::exchange(hosting_, true))
    effects_.emplace_back(TakeOver{});
  if (now < lease_expiry_) lease_expiry_ = now + timeout();
  dial(now);
}

void Follower::refer(const std::string& endpoint, Term term, Time now) {
  if (ended_) return;
  if (member() == MemberId::none && !uses_lease_store_) {
    // The arbiter may still name the coordinator of a launch that was killed.
    if (std::ranges::count(endpoints_, endpoint, &Successor::endpoint) != 0) return;
    if (endpoints_.size() == 2 && endpoints_.front().endpoint == first_endpoint_)
      endpoints_.pop_back();
    if (endpoints_.size() < 2) endpoints_.push_back({endpoint});
    return;
  }
  const bool is_news =
      member() == MemberId::none
          ? term != term_ || endpoints_.empty() || endpoints_.front().endpoint != endpoint
          : term > term_ || (term == term_ && endpoints_.empty());
  if (!is_news) return;
  if (line_ != Line::closed && member() != MemberId::none) emit(Superseded{});
  was_hung_up_on_ = false;
  term_ = term;
  endpoints_ = {Successor{endpoint}};
  dead_endpoint_.clear();
  dial(now);
}

void Follower::dial(Time now) {
  line_ = Line::greeting;
  dialled_ = now;
  known_states_ = member() == MemberId::none ? decltype(known_states_)() : declaration_.states;
  effects_.emplace_back(Dial{endpoints_.front().endpoint});
  effects_.emplace_back(member() == MemberId::none ? MemberMessage(hello_)
                                                   : MemberMessage(rejoin(now)));
}

Rejoin Follower::rejoin(Time now) const {
  return {.hello = hello_,
          .term = term_,
          .view = last_ ? std::optional(last_->view.stamp()) : std::nullopt,
          .admitted = admitted_,
          .offered = offered_,
          .finished = report_ && report_->activity == Activity::finished,
          .has_valid_lease = admitted_ && now < lease_expiry_,
          .successor_since = endpoints_.front().since,
          .declaration = declaration_,
          .coordinator_state = replicated_,
          .dead_peers = dead_peers_};
}

}  // namespace regroup::protocol
