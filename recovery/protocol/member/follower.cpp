#include "recovery/protocol/member/follower.hpp"

#include <algorithm>

#include "recovery/protocol/abridge.hpp"

namespace regroup::protocol {

Follower::Follower(Hello hello, std::optional<std::string> coordinator, Duration join_timeout,
                   Time now)
    : hello_(std::move(hello)), uses_lease_store_(!coordinator), join_timeout_(join_timeout) {
  if (!coordinator) return;
  first_endpoint_ = std::move(*coordinator);
  endpoints_ = {Successor{first_endpoint_}};
  dial(now);
}

// Messages to the coordinator.

void Follower::send(MemberMessage message) {
  if (auto* report = std::get_if<Report>(&message)) {
    remember(*report);
  } else if (const auto* declaration = std::get_if<Declaration>(&message)) {
    declaration_ = *declaration;
  } else if (const auto* claim = std::get_if<Claim>(&message)) {
    claim_ = *claim;
  } else if (const auto* request = std::get_if<StoreRequest>(&message)) {
    store_request_ = *request;
  } else if (const auto* log = std::get_if<StartUpLog>(&message)) {
    start_up_log_.entries.insert(log->entries.begin(), log->entries.end());
  } else if (std::holds_alternative<Saved>(message) || std::holds_alternative<End>(message)) {
    final_messages_.push_back(message);
  } else if (std::holds_alternative<StopRequest>(message) ||
             std::holds_alternative<ProgramFailure>(message)) {
    report_reasons_.push_back(message);
  } else if (const auto* death = std::get_if<PeerDied>(&message)) {
    dead_peers_.push_back(death->member);
    // A failover may be waiting for this death, so it does not wait for the Welcome.
    if (connection_ == ConnectionState::greeting) return emit(std::move(message));
  }
  if (connection_ == ConnectionState::open) emit(std::move(message));
}

void Follower::emit(MemberMessage message) {
  if (auto* report = std::get_if<Report>(&message)) {
    abridge(*report, known_states_);
    if (!report->has_same_states) known_states_ = report->declaration.states;
  } else if (const auto* declaration = std::get_if<Declaration>(&message)) {
    known_states_ = declaration->states;
  }
  effects_.emplace_back(std::move(message));
}

/// How long the member stays leaderless before it gives up. Silence across a network may be an
/// outage, which the job waits out. With a lease store, the member must also outlast the time for
/// which successors wait.
Duration Follower::give_up_timeout() const noexcept {
  if (!has_joined()) return join_timeout_;
  if (is_leaving_ || !(uses_lease_store_ || is_remote_)) return timeout();
  return outage_timeout_ + (uses_lease_store_ ? 2 * policy().election_time() : timeout());
}

/// Adds the unreachable peers to the report, and keeps what a successor would need from it.
void Follower::remember(Report& report) {
  if (const std::optional<Fault>& fault = report.fault) {
    // A fault that came in a Stop was observed by another member, and says nothing about this
    // member's links.
    const bool is_own = !stopped_by_ || stopped_by_->member != fault->member ||
                        stopped_by_->evidence != fault->evidence;
    if (fault->cause == Cause::timeout) report.unreachable = awaited_;
    if (fault->cause == Cause::link && is_own) report.unreachable = {fault->member};
  }
  if (report.declaration.model_coords) declaration_.model_coords = report.declaration.model_coords;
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
  // The member that asked for the extension may have been lost together with the coordinator.
  if (has_given_up()) extended_deadline_ = std::min(extended_deadline_, now + policy().op_timeout);
  if (!heartbeat.awaited.empty()) awaited_ = heartbeat.awaited;
  heartbeat.sent = now;
  if (connection_ == ConnectionState::open) emit(std::move(heartbeat));
  if (connection_ == ConnectionState::closed && !endpoints_.empty()) dial(now);
}

// Messages from the coordinator.

void Follower::receive(CoordinatorMessage message, Time now) {
  if (connection_ == ConnectionState::closed) return;
  if (const auto* not_leader = std::get_if<NotLeader>(&message)) {
    // The process at that endpoint has decided nothing so far, so a valid lease is extended.
    if (now < lease_expiry_) lease_expiry_ = dialled_ + timeout();
    if (not_leader->for_good && !uses_lease_store_) return lose_connection(Loss::absent, now);
    connection_ = ConnectionState::closed;
    was_closed_by_peer_ = false;
    effects_.emplace_back(Dial{});
    if (!has_joined()) try_other_endpoint();
    return;
  }
  unanswered_ = 0;
  if (std::holds_alternative<FailoverPending>(message)) return;
  if (!std::holds_alternative<GetLastDecision>(message)) leaderless_ = 0;
  if (const auto* alive = std::get_if<Alive>(&message)) {
    outage_timeout_ = std::max(alive->outage_timeout, policy().min_outage_timeout());
    lease_expiry_ = std::max(lease_expiry_, alive->sent + timeout());
    // An extension is withdrawn only after a heartbeat timeout, because a successor may not have
    // learnt of the long phase yet.
    extended_deadline_ =
        std::max(alive->sent + alive->extension, std::min(extended_deadline_, now + timeout()));
  } else if (auto* coordinator_state = std::get_if<CoordinatorState>(&message)) {
    adopt_state(std::move(*coordinator_state));
  } else if (auto* replica = std::get_if<Store>(&message)) {
    store_ = std::move(*replica);
  } else if (const auto* write = std::get_if<StoreWrite>(&message)) {
    store_.apply(write->member, write->request);
  } else if (std::holds_alternative<GetLastDecision>(message)) {
    if (last_) emit(LastDecision{*last_, last_->view});
  } else if (auto* ending = std::get_if<End>(&message)) {
    end(std::move(*ending));
  } else if (const auto* greeting = std::get_if<Welcome>(&message)) {
    welcome(*greeting);
  } else if (auto* decision = std::get_if<Decision>(&message)) {
    if (accept(*decision)) effects_.emplace_back(std::move(message));
  } else {
    if (const auto* offer = std::get_if<Offer>(&message)) accept(*offer);
    if (const auto* stop = std::get_if<Stop>(&message)) stopped_by_ = stop->fault;
    if (const auto* known = std::get_if<PeerList>(&message)) known_peers_ = known->peers;
    if (const auto* log = std::get_if<StartUpLog>(&message)) {
      start_up_log_.entries.insert(log->entries.begin(), log->entries.end());
    }
    if (std::holds_alternative<Answer>(message)) claim_.reset();
    if (std::holds_alternative<StoreReply>(message)) store_request_.reset();
    effects_.emplace_back(std::move(message));
  }
}

void Follower::adopt_state(CoordinatorState coordinator_state) {
  replicated_ = std::move(coordinator_state);
  uses_lease_store_ = uses_lease_store_ || replicated_.uses_lease_store;
}

void Follower::welcome(const Welcome& welcome) {
  if (welcome.term < term_) return end({End::Reason::failed, "its coordinator is deposed"});
  term_ = welcome.term;
  adopt_state(welcome.coordinator_state);
  connection_ = ConnectionState::open;
  endpoints_ = {Successor{endpoints_.front().endpoint}};
  dead_endpoint_.clear();
  lease_expiry_ = dialled_ + timeout();
  const std::string& own = hello_.peer.endpoint;
  is_remote_ = !is_on_loopback(own) && host_of(endpoint()) != host_of(own);
  if (std::exchange(hello_.peer.member, welcome.member) == MemberId::none) {
    effects_.emplace_back(CoordinatorMessage(welcome));
  }
  if (!start_up_log_.entries.empty()) emit(start_up_log_);
  effects_.insert(effects_.end(), report_reasons_.begin(), report_reasons_.end());
  if (report_) emit(*report_);
  if (claim_) emit(*claim_);
  if (store_request_) emit(*store_request_);
  effects_.insert(effects_.end(), final_messages_.begin(), final_messages_.end());
}

/// Returns whether the decision must be delivered to the rest of the member.
bool Follower::accept(Decision& decision) {
  std::optional<View> view = apply_delta(last_ ? &last_->view : nullptr, decision.delta);
  if (!view || (last_ && view->stamp() <= last_->view.stamp())) {
    end({End::Reason::failed, "the coordinator's view does not follow from the last one"});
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
  // A member that has finished reports only once. Later decisions only update its view.
  if (has_finished()) return false;
  report_.reset();
  return true;
}

void Follower::accept(const Offer& offer) {
  report_.reset();
  offered_ = true;
  if (offer.rank == Offer::same_rank) return;
  declaration_.model_coords = offer.model_coords();
  declaration_.initial_rank = offer.rank;
}

void Follower::end(End end) {
  effects_.emplace_back(CoordinatorMessage(std::move(end)));
  disconnect();
}

void Follower::disconnect() {
  if (std::exchange(ended_, true)) return;
  admitted_ = false;
  connection_ = ConnectionState::closed;
  endpoints_.clear();
  effects_.emplace_back(Dial{});
}

// Finding a coordinator.

void Follower::lose_connection(Loss loss, Time now) {
  const ConnectionState previous = std::exchange(connection_, ConnectionState::closed);
  if (previous == ConnectionState::closed) return;
  // A coordinator that has closed the connection and then refuses a new one is probably dead. With
  // a lease store a wrong guess is harmless, so that is enough.
  const bool is_gone =
      loss == Loss::absent || (loss == Loss::refused && was_closed_by_peer_ && uses_lease_store_);
  was_closed_by_peer_ =
      previous == ConnectionState::open || (was_closed_by_peer_ && loss == Loss::closed);
  if (is_gone && dead_endpoint_.empty()) dead_endpoint_ = endpoints_.front().endpoint;
  if (is_gone && uses_lease_store_) {
    endpoints_.clear();
  } else if (!has_joined()) {
    try_other_endpoint();
  } else if (is_gone) {
    try_next_successor(now);
  } else if (previous == ConnectionState::open) {
    if (!uses_lease_store_ && !is_remote_) list_successors();
    dial(now);  // A closed connection does not prove a death, but a refusal of the next may.
  }
}

/// A newcomer alternates between the address that it was given and the one that the lease store has
/// named.
void Follower::try_other_endpoint() {
  std::rotate(endpoints_.begin(), endpoints_.begin() + 1, endpoints_.end());
}

/// Without a lease store, only processes on the coordinator's own machine can know that it has
/// died, so the successor comes from that machine. The successor also listens at the old address,
/// which the members on other machines keep trying.
void Follower::list_successors() {
  const bool is_spare = !known_peers_.empty() || !last_;
  for (const Peer& successor : is_spare ? known_peers_ : succession(last_->view)) {
    const bool is_local = host_of(successor.endpoint) == host_of(hello_.peer.endpoint);
    if (is_local) endpoints_.push_back({successor.endpoint, successor.since});
  }
}

/// All members have the same order of succession, apart from dead members and from newcomers at its
/// end. So they all arrive at the same successor.
void Follower::try_next_successor(Time now) {
  const std::string& own = hello_.peer.endpoint;
  do {
    endpoints_.pop_front();
  } while (!endpoints_.empty() && endpoints_.front().endpoint == own && !admitted_ && !is_hosting_);
  if (endpoints_.empty()) return disconnect();
  if (endpoints_.front().endpoint == own && !std::exchange(is_hosting_, true))
    effects_.emplace_back(StartFailover{});
  if (now < lease_expiry_) lease_expiry_ = now + timeout();
  dial(now);
}

void Follower::note_leader(const std::string& endpoint, Term term, Time now) {
  // A member that has joined since it asked may hear of the leader of an earlier launch.
  if (ended_ || (has_joined() && !uses_lease_store_)) return;
  if (!uses_lease_store_) {
    // The lease store may still name the coordinator of an earlier launch that was killed, so the
    // address that the newcomer was given stays on the list.
    if (std::ranges::count(endpoints_, endpoint, &Successor::endpoint) != 0) return;
    if (endpoints_.size() == 2 && endpoints_.front().endpoint == first_endpoint_)
      endpoints_.pop_back();
    if (endpoints_.size() < 2) endpoints_.push_back({endpoint});
    return;
  }
  const bool is_new =
      !has_joined() ? term != term_ || endpoints_.empty() || endpoints_.front().endpoint != endpoint
                    : term > term_ || (term == term_ && endpoints_.empty());
  if (!is_new) return;
  if (connection_ != ConnectionState::closed && has_joined()) emit(Superseded{});
  was_closed_by_peer_ = false;
  term_ = term;
  endpoints_ = {Successor{endpoint}};
  dead_endpoint_.clear();
  dial(now);
}

void Follower::dial(Time now) {
  connection_ = ConnectionState::greeting;
  dialled_ = now;
  known_states_ = has_joined() ? declaration_.states : decltype(known_states_)();
  effects_.emplace_back(Dial{endpoints_.front().endpoint});
  has_joined() ? emit(rejoin(now)) : emit(hello_);
}

Rejoin Follower::rejoin(Time now) const {
  return {.hello = hello_,
          .term = term_,
          .view = last_ ? std::optional(last_->view.stamp()) : std::nullopt,
          .admitted = admitted_,
          .offered = offered_,
          .finished = has_finished(),
          .has_valid_lease = admitted_ && now < lease_expiry_,
          .successor_since = endpoints_.front().since,
          .declaration = declaration_,
          .coordinator_state = replicated_,
          .dead_peers = dead_peers_,
          .store = store_};
}

}  // namespace regroup::protocol
