#include "protocol/follower.hpp"

#include <algorithm>

#include "mesh/group_rule.hpp"
#include "protocol/abridge.hpp"

namespace regroup::protocol {

Follower::Follower(Hello hello, std::optional<std::string> coordinator, Duration patience, Time now)
    : hello_(std::move(hello)), arbitrated_(!coordinator), join_patience_(patience) {
  if (!coordinator) return;
  first_door_ = std::move(*coordinator);
  doors_ = {Heir{first_door_}};
  dial(now);
}

// What the member says.

void Follower::send(Request request) {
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
  } else if (const auto* obituary = std::get_if<Obituary>(&request)) {
    obituaries_.push_back(obituary->member);
    if (line_ == Line::greeting) return emit(std::move(request));  // A roll call waits for it.
  }
  if (line_ == Line::open) emit(std::move(request));
}

void Follower::emit(Request request) {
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
  if (is_leaving_ || !(arbitrated_ || is_remote_)) return timeout();
  return job_patience_ + (arbitrated_ ? 2 * policy().election_time() : timeout());
}

void Follower::remember(Report& report) {
  if (const std::optional<Fault>& fault = report.fault) {
    // A fault that came in a Stop is hearsay.
    const bool is_own = !stopped_by_ || stopped_by_->member != fault->member ||
                        stopped_by_->evidence != fault->evidence;
    if (fault->cause == Cause::timeout) report.unreachable = awaited_;
    if (fault->cause == Cause::link && is_own) report.unreachable = {fault->member};
  }
  declaration_.place = report.declaration.place ? report.declaration.place : declaration_.place;
  if (report.declaration.complete && !declaration_.complete) declaration_ = report.declaration;
  if (!report.progress) {
    admitted_ = false;
    offered_ = true;
    if (last_) heir_since_ = last_->view.generation + 1;
  }
  report_ = report;
}

void Follower::tick(Heartbeat heartbeat, Time now) {
  if (ended_) return;
  ++unanswered_;
  ++leaderless_;
  is_leaving_ = heartbeat.leaving;
  // The member that asked for it may have stopped together with the coordinator.
  if (away()) reprieved_until_ = std::min(reprieved_until_, now + policy().op_timeout);
  if (!heartbeat.awaited.empty()) awaited_ = heartbeat.awaited;
  heartbeat.sent = now;
  if (line_ == Line::open) effects_.emplace_back(Request(std::move(heartbeat)));
  if (line_ == Line::closed && !doors_.empty()) dial(now);
}

// What it hears.

void Follower::receive(Order order, Time now) {
  if (line_ == Line::closed) return;
  if (const auto* deferral = std::get_if<Deferral>(&order)) {
    // Whoever is at that door has decided nothing so far.
    if (now < assured_until_) assured_until_ = dialled_ + timeout();
    if (deferral->for_good && !arbitrated_) return lose_line(Loss::absent, now);
    line_ = Line::closed;
    was_hung_up_on_ = false;
    effects_.emplace_back(Dial{});
    if (member() == MemberId::none) try_other_door();
    return;
  }
  unanswered_ = 0;
  if (std::holds_alternative<Convening>(order)) return;
  if (!std::holds_alternative<Recall>(order)) leaderless_ = 0;
  if (const auto* alive = std::get_if<Alive>(&order)) {
    job_patience_ = std::max(alive->patience, policy().least_patience());
    assured_until_ = std::max(assured_until_, alive->sent + timeout());
    // It ends gently, as a successor may have yet to hear of the phase.
    reprieved_until_ =
        std::max(alive->sent + alive->reprieve, std::min(reprieved_until_, now + timeout()));
  } else if (auto* memo = std::get_if<Memo>(&order)) {
    keep(std::move(*memo));
  } else if (std::holds_alternative<Recall>(order)) {
    if (last_) effects_.emplace_back(Request(Recollection{*last_, last_->view}));
  } else if (auto* ending = std::get_if<End>(&order)) {
    end(std::move(*ending));
  } else if (const auto* greeting = std::get_if<Welcome>(&order)) {
    welcome(*greeting);
  } else if (auto* decision = std::get_if<Decision>(&order)) {
    if (accept(*decision)) effects_.emplace_back(std::move(order));
  } else {
    if (const auto* offer = std::get_if<Offer>(&order)) accept(*offer);
    if (const auto* stop = std::get_if<Stop>(&order)) stopped_by_ = stop->fault;
    if (const auto* known = std::get_if<Introduction>(&order)) acquaintances_ = known->peers;
    if (const auto* log = std::get_if<StartUpLog>(&order)) {
      start_up_log_.entries.insert(log->entries.begin(), log->entries.end());
    }
    if (std::holds_alternative<Answer>(order)) claim_.reset();
    effects_.emplace_back(std::move(order));
  }
}

void Follower::keep(Memo memo) {
  memo_ = std::move(memo);
  arbitrated_ = arbitrated_ || memo_.is_arbitrated;
}

void Follower::welcome(const Welcome& welcome) {
  if (welcome.term < term_) return end({Terminated::Reason::failed, "its coordinator is deposed"});
  term_ = welcome.term;
  keep(welcome.memo);
  line_ = Line::open;
  doors_ = {Heir{doors_.front().door}};
  dead_door_.clear();
  assured_until_ = dialled_ + timeout();
  const std::string& own = hello_.peer.door;
  is_remote_ = !is_on_loopback(own) && host_of(door()) != host_of(own);
  if (std::exchange(hello_.peer.member, welcome.member) == MemberId::none) {
    effects_.emplace_back(Order(welcome));
  }
  if (!start_up_log_.entries.empty()) effects_.emplace_back(Request(start_up_log_));
  effects_.insert(effects_.end(), reasons_.begin(), reasons_.end());
  if (report_) emit(*report_);
  if (claim_) effects_.emplace_back(Request(*claim_));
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
  heir_since_ = index ? decision.view.peer(*index).since : decision.view.generation;
  acquaintances_.clear();
  std::erase_if(obituaries_, [&](MemberId id) { return !decision.view.index_of(id); });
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
  declaration_.place = place_of(Mesh(offer.world, offer.shape.value_or(MeshShape{})), offer.rank);
  declaration_.home = offer.rank;
}

void Follower::end(End end) {
  effects_.emplace_back(Order(std::move(end)));
  hang_up();
}

void Follower::hang_up() {
  if (std::exchange(ended_, true)) return;
  admitted_ = false;
  line_ = Line::closed;
  doors_.clear();
  effects_.emplace_back(Dial{});
}

// How it finds a coordinator.

void Follower::lose_line(Loss loss, Time now) {
  const Line line = std::exchange(line_, Line::closed);
  if (line == Line::closed) return;
  // An arbiter makes a wrong guess harmless, so it may take the refusal of one that has hung up.
  const bool is_gone =
      loss == Loss::absent || (loss == Loss::refused && was_hung_up_on_ && arbitrated_);
  was_hung_up_on_ = line == Line::open || (was_hung_up_on_ && loss == Loss::closed);
  if (is_gone && dead_door_.empty()) dead_door_ = doors_.front().door;
  if (is_gone && arbitrated_) {
    doors_.clear();
  } else if (member() == MemberId::none) {
    try_other_door();
  } else if (is_gone) {
    pass_on(now);
  } else if (line == Line::open) {
    if (!arbitrated_ && !is_remote_) line_up_heirs();
    dial(now);  // A closed line does not show who has died. A refusal may.
  }
}

/// A newcomer tries in turn the address that it was given, and the one that the arbiter has named.
void Follower::try_other_door() { std::rotate(doors_.begin(), doors_.begin() + 1, doors_.end()); }

/// With no arbiter, only the coordinator's own machine can know that it has died, so the successor
/// is from there. It listens at the same address, which members elsewhere go on calling.
void Follower::line_up_heirs() {
  const bool knows_better = !acquaintances_.empty() || !last_;
  for (const Peer& heir : knows_better ? acquaintances_ : succession(last_->view)) {
    const bool is_local = host_of(heir.door) == host_of(hello_.peer.door);
    if (is_local) doors_.push_back({heir.door, heir.since});
  }
}

/// Goes to the next in line. All members have the same line, but for the dead and for newcomers at
/// its end, so they all stop at the same door.
void Follower::pass_on(Time now) {
  const std::string& own = hello_.peer.door;
  do {
    doors_.pop_front();
  } while (!doors_.empty() && doors_.front().door == own && !admitted_ && !hosting_);
  if (doors_.empty()) return hang_up();
  if (doors_.front().door == own && !std::exchange(hosting_, true))
    effects_.emplace_back(TakeOver{});
  if (now < assured_until_) assured_until_ = now + timeout();
  dial(now);
}

void Follower::refer(const std::string& door, Term term, Time now) {
  if (ended_) return;
  if (member() == MemberId::none && !arbitrated_) {
    // The arbiter may still name the coordinator of a launch that was killed.
    if (std::ranges::count(doors_, door, &Heir::door) != 0) return;
    if (doors_.size() == 2 && doors_.front().door == first_door_) doors_.pop_back();
    if (doors_.size() < 2) doors_.push_back({door});
    return;
  }
  const bool is_news = member() == MemberId::none
                           ? term != term_ || doors_.empty() || doors_.front().door != door
                           : term > term_ || (term == term_ && doors_.empty());
  if (!is_news) return;
  if (line_ != Line::closed && member() != MemberId::none) emit(Superseded{});
  was_hung_up_on_ = false;
  term_ = term;
  doors_ = {Heir{door}};
  dead_door_.clear();
  dial(now);
}

void Follower::dial(Time now) {
  line_ = Line::greeting;
  dialled_ = now;
  known_states_ = member() == MemberId::none ? decltype(known_states_)() : declaration_.states;
  effects_.emplace_back(Dial{doors_.front().door});
  effects_.emplace_back(member() == MemberId::none ? Request(hello_) : Request(rejoin(now)));
}

Rejoin Follower::rejoin(Time now) const {
  return {.hello = hello_,
          .term = term_,
          .view = last_ ? std::optional(last_->view.stamp()) : std::nullopt,
          .admitted = admitted_,
          .offered = offered_,
          .finished = report_ && report_->activity == Activity::finished,
          .vouches = admitted_ && now < assured_until_,
          .heir_since = doors_.front().since,
          .declaration = declaration_,
          .memo = memo_,
          .obituaries = obituaries_};
}

}  // namespace regroup::protocol
