#include "tests/sim/trainer.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "src/mesh/group_rule.hpp"
#include "tests/sim/process.hpp"

namespace regroup::sim {

using namespace protocol;

namespace {

/// The last step of each call of run(). 0 stands for a call of once().
constexpr std::array<std::int64_t, 4> calls{6, 0, 11, last_step};

}  // namespace

std::uint64_t changed(std::uint64_t value, Position target, Generation computed_in) {
  const std::uint64_t change = target.step << 30 | target.stage() << 20 | computed_in;
  return ((value ^ (value >> 29)) * 0x9e3779b97f4a7c15 + 2 * change) | 1;
}

Trainer::Trainer(Process& process) : process_(process), world_(process.world) {}

// Plumbing.

void Trainer::later(Duration most, std::function<void()> action) {
  process_.after(world_.up_to(most), [this, number = task_number_, action = std::move(action)] {
    if (number == task_number_) action();
  });
}

void Trainer::send_data(int index, const std::function<void(Inbox&)>& arrival) {
  if (view_.peer(index).endpoint.empty()) return;
  Process& peer = world_.at(view_.peer(index).endpoint);
  process_.send_to(
      peer,
      [&to = peer.trainer.value(), stamp = view_.stamp(), arrival] {
        arrival(to.inboxes_[stamp]);
        to.check_inbox();
      },
      World::Traffic::data);
}

void Trainer::broadcast(int count, const std::function<void(Inbox&)>& arrival) {
  for (int index = 0; index < count; ++index) send_data(index, arrival);
}

std::vector<MemberId> Trainer::awaited() {
  std::vector<MemberId> members;
  if (wait_ == Wait::ranges) {
    for (const int donor : donors_) members.push_back(view_.peer(donor).member);
  }
  if (wait_ != Wait::votes && wait_ != Wait::barrier) return members;
  Inbox& inbox = inboxes_[view_.stamp()];
  const bool votes = wait_ == Wait::votes;
  for (int index = 0; index < (votes ? view_.world() : view_.participants()); ++index) {
    const MemberId id = view_.peer(index).member;
    const bool has_come = votes ? inbox.votes[machine_.transaction().value().target].contains(id)
                                : inbox.repaired.contains(id);
    if (!has_come) members.push_back(id);
  }
  return members;
}

std::vector<Range> Trainer::wanted() const {
  std::vector<Range> ranges;
  if (self_ >= view_.world()) return ranges;
  const std::vector<Rank> group = GroupRule::parse("dp").members(view_.mesh(), self_);
  const Placement placement(view_, group, world_.policy.replicas);
  const auto own = static_cast<Rank>(std::find(group.begin(), group.end(), self_) - group.begin());
  for (const Rank owner : placement.held_by(own)) {
    ranges.push_back(shard_range(state_.size(), 1, placement.size(), owner));
  }
  return ranges;
}

Declaration Trainer::declaration() const {
  const StateDeclaration weights{"w", StateKind::sharded, "dp", DataType::int64, state_.size()};
  return {.shape = world_.shape,
          .model_coords = model_coords_,
          .states = {weights},
          .complete = true,
          .initial_rank = initial_rank_};
}

void Trainer::change_state(Position target, Generation computed_in) {
  for (std::uint64_t& value : state_) {
    if (value != 0) value = changed(value, target, computed_in);
  }
}

/// Also enforces the deadlines of operations, and of waits for the coordinator.
Heartbeat Trainer::heartbeat() {
  Heartbeat beat{machine_.is_admitted() ? position().step : 0, leaving_, view_.generation,
                 awaited()};
  const Duration waited = world_.now() - since_;
  for (const MemberId id : beat.awaited) {
    const Process* peer = world_.find(id);
    const bool is_lost = peer == nullptr || !peer->alive() || !world_.connected(process_, *peer);
    const bool is_reset = peer != nullptr && world_.rejects(process_, *peer);
    if (is_reset || (waited > 2 * world_.policy.heartbeat_timeout && is_lost)) {
      raise({Cause::link, view_.generation, id, -1, "it does not answer"});
    } else if (waited > world_.policy.op_timeout) {
      raise({Cause::timeout, view_.generation, id, -1, "it is late"});
    }
  }
  if (wait_ == Wait::coordinator && process_.has_given_up()) lose_coordinator();
  return beat;
}

// The machine's tasks.

void Trainer::next_task() {
  ++task_number_;
  wait_ = Wait::nothing;
  since_ = world_.now();
  const Task task = machine_.task();
  // Step::commit() returns, or throws, as soon as the doubt is over.
  const bool stays_in_body = task == Task::update || machine_.is_in_doubt();
  is_in_body_ = task == Task::compute || (is_in_body_ && stays_in_body);
  const bool communicates =
      task == Task::load || task == Task::compute || task == Task::publish || task == Task::repair;
  if (communicates && fault_) {
    machine_.interrupt();
    return next_task();
  }
  perform(task);
}

void Trainer::perform(Task task) {
  switch (task) {
    case Task::none: return later(10ms, [this] { go_on_with_program(); });
    case Task::catch_up: return catch_up();
    case Task::compute: wait_ = Wait::compute; return later(40ms, [this] { vote(); });
    case Task::update: return later(3ms, [this] { update(); });
    case Task::report: return report(false);
    case Task::rebuild: return rebuild();
    case Task::load: return move_state({});
    case Task::repair: return move_state(machine_.decision().value().transfers);
    case Task::resume: return resume();
    case Task::save: return later(30ms, [this] { save(); });
    case Task::watch: return watch(8);
    case Task::end:
      if (machine_.ending().reason == Terminated::Reason::stopped) process_.send(machine_.ending());
      return end(machine_.ending());
    case Task::discard:
      if (machine_.is_stale()) state_ = {};
      break;
    case Task::adopt:
    case Task::publish: break;
    case Task::vote: require_that(false, "a vote has no body");
  }
  machine_.done();
  next_task();
}

void Trainer::go_on_with_program() {
  if (calls_begun_ == calls.size()) return report(true);
  if (calls_begun_ > 0 && world_.program_writes) {
    change_state(machine_.program().opening(), 0);
    is_overwritten_ = is_overwritten_ || position() > machine_.program();
    if (is_overwritten_) world_.checker.check_copies();
  }
  const std::int64_t last = calls[calls_begun_++];
  last == 0 ? machine_.begin_section() : machine_.begin_run(last);
  next_task();
}

void Trainer::catch_up() {
  const bool has_written = std::exchange(is_overwritten_, false);
  if (has_written) {
    state_ = loaded_ && loaded_->first == position() ? loaded_->second : State{};
    if (!fault_) fault_ = {Cause::membership, generation_, MemberId::none, -1, "it has caught up"};
  }
  machine_.caught_up(has_written);
  next_task();
}

void Trainer::vote() {
  if (fault_) return;
  const MemberMachine::Transaction transaction = machine_.transaction().value();
  machine_.enter_vote();
  wait_ = Wait::votes;
  since_ = world_.now();
  world_.checker.note_vote(view_, transaction, *this, wanted());
  broadcast(view_.world(),
            [target = transaction.target, id = process_.member(),
             yields = yield_ || leaving_](Inbox& inbox) { inbox.votes[target][id] = yields; });
}

void Trainer::update() {
  require_that(std::exchange(is_in_body_, false),
               "an update is due, but its body has been unwound");
  const MemberMachine::Transaction transaction = machine_.transaction().value();
  if (is_write(transaction)) change_state(transaction.target, view_.generation);
  machine_.done();
  if (position() == Position{1, 0}) process_.send(Heartbeat{1, leaving_, view_.generation});
  next_task();
  world_.at_critical_moment(process_);
}

void Trainer::report(bool has_finished) {
  wait_ = Wait::coordinator;
  has_finished_ = has_finished;
  Report report = machine_.report(view_.generation);
  if (has_finished) report.activity = Activity::finished;
  report.declaration = declaration();
  report.leaving = leaving_;
  if (machine_.is_admitted()) report.fault = fault_;
  for (std::uint64_t i = 0; i < state_.size(); ++i) {
    if (state_[i] != 0) report.holdings.push_back({0, no_stable_id, {i, i + 1}});
  }
  process_.send(std::move(report));
}

void Trainer::install(const View& view) {
  view_ = view;
  self_ = view.index_of(process_.member()).value();
  if (self_ >= view.world()) return;
  const ModelCoords model_coords = model_coords_of(Mesh(view.world(), world_.shape), self_);
  require_that(model_coords_.value_or(model_coords) == model_coords,
               "a member is given other model coordinates");
  model_coords_ = model_coords;
  initial_rank_ = initial_rank_.value_or(self_);
  world_.checker.note_rank(view, process_.member(), *initial_rank_);
}

void Trainer::rebuild() {
  const Decision& decision = machine_.decision().value();
  install(decision.view);
  if (decision.reload) state_ = {};
  machine_.done();
  next_task();
}

/// A load ends with a barrier of the ranks, and a repair with one of the donors too.
void Trainer::move_state(const std::vector<Transfer>& transfers) {
  wait_ = Wait::ranges;
  donors_.clear();
  for (const Transfer& transfer : transfers) {
    if (transfer.to == self_) donors_.push_back(transfer.from);
    if (transfer.from != self_) continue;
    State part{};
    for (std::uint64_t i = transfer.range.begin; i < transfer.range.end; ++i) {
      require_that(state_.at(i) != 0, "a donor is asked for what it lacks");
      part[i] = state_[i];
    }
    send_data(transfer.to, [part](Inbox& inbox) { inbox.ranges.push_back(part); });
  }
  if (machine_.task() == Task::load) {
    for (int donor = view_.world(); donor < view_.participants(); ++donor) {
      inboxes_[view_.stamp()].repaired.insert(view_.peer(donor).member);
    }
  }
  check_inbox();
}

/// Completes a load or a repair, and keeps only the ranges that the new placement assigns to this
/// member.
void Trainer::settle() {
  const bool loads = machine_.task() == Task::load;
  const auto [stored_at, stored] = loads ? world_.checker.load(view_) : Checker::Checkpoint{};
  State kept{};
  for (const Range range : wanted()) {
    for (std::uint64_t i = range.begin; i < range.end; ++i) {
      kept[i] = loads ? stored : state_[i];
    }
  }
  state_ = kept;
  if (loads) {
    loaded_ = {stored_at, state_};
    machine_.loaded(stored_at);
  } else {
    machine_.done();
    world_.checker.check_copies();  // A member may have died since it entered the barrier.
  }
  next_task();
}

void Trainer::resume() {
  if (self_ == 0) process_.send(Resumed{view_.generation, position().step});
  if (!machine_.has_rank()) state_ = {};
  machine_.done();
  next_task();
}

void Trainer::save() {
  const View& view = machine_.is_alone() ? view_ : machine_.decision().value().view;
  world_.checker.note_save(view, position(), state_);
  if (machine_.is_alone()) {
    machine_.done();
    return next_task();
  }
  wait_ = Wait::coordinator;
  process_.send(Saved{});
}

void Trainer::watch(int polls_left) {
  const Position target = machine_.transaction().value().target;
  std::optional<Position> found;
  for (const Position position : {target, target.opening()}) {
    if (world_.checker.has_save(view_, position)) found = position;
  }
  if (!found && polls_left > 0) return later(50ms, [this, polls_left] { watch(polls_left - 1); });
  machine_.found_peer(found);
  next_task();
}

// Events.

/// Continues the current task, if the data that it waits for has arrived.
void Trainer::check_inbox() {
  if (wait_ != Wait::votes && wait_ != Wait::ranges && wait_ != Wait::barrier) return;
  Inbox& inbox = inboxes_[view_.stamp()];
  if (wait_ == Wait::votes) {
    const auto& votes = inbox.votes[machine_.transaction().value().target];
    if (std::ssize(votes) < view_.world()) return;
    machine_.pass_vote(std::ranges::any_of(votes, [](auto vote) { return vote.second; }));
    return next_task();
  }
  for (const State& part : inbox.ranges) {
    for (std::size_t i = 0; i < part.size(); ++i) state_[i] = part[i] != 0 ? part[i] : state_[i];
  }
  if (wait_ == Wait::ranges && inbox.ranges.size() == donors_.size()) {
    wait_ = Wait::barrier;
    broadcast(view_.participants(),
              [id = process_.member()](Inbox& to) { to.repaired.insert(id); });
  }
  if (std::ssize(inbox.repaired) == view_.participants()) settle();
}

/// The training thread notices a little later, and may pass a vote meanwhile.
void Trainer::raise(Fault fault) {
  if (fault_ || fault.generation < generation_) return;
  fault_ = std::move(fault);
  if (wait_ == Wait::nothing || wait_ == Wait::coordinator) return;
  later(3ms, [this] {
    machine_.interrupt();
    next_task();
  });
}

void Trainer::receive(CoordinatorMessage message) {
  if (has_ended()) return;
  if (auto* stop = std::get_if<Stop>(&message)) {
    raise(std::move(stop->fault));
  } else if (std::holds_alternative<Yield>(message)) {
    yield_ = true;
  } else if (std::holds_alternative<DumpStack>(message)) {
    process_.send(Backtrace{});
  } else if (auto* ending = std::get_if<End>(&message)) {
    end(std::move(*ending));
  } else if (const auto* offer = std::get_if<Offer>(&message)) {
    accept(*offer);
  } else if (auto* decision = std::get_if<Decision>(&message)) {
    follow(std::move(*decision));
  }
}

void Trainer::accept(const Offer& offer) {
  require_that(wait_ == Wait::coordinator, "an offer comes unasked");
  require_that(machine_.is_admitted() ? offer.rank == Offer::same_rank : !model_coords_,
               "a member that has a model is offered a rank");
  if (!machine_.is_admitted()) {
    // Every initial member has died before declaring the mesh. Job::set_mesh() is not modelled.
    if (!offer.shape && !fits(world_.shape, offer.world)) return end({});
    model_coords_ = model_coords_of(Mesh(offer.world, world_.shape), offer.rank);
    initial_rank_ = offer.rank;
  }
  machine_.accept(offer);
  wait_ = Wait::nothing;
  machine_.is_admitted() ? next_task() : later(50ms, [this] { next_task(); });
}

void Trainer::follow(Decision decision) {
  const View& view = decision.view;
  if (world_.verbose()) {
    world_.trace(
        process_,
        fmt::format("follows action {} into generation {} of term {}: {} ranks at step {}, "
                    "stage {}{}{}",
                    static_cast<int>(decision.action), view.generation, view.term, view.world(),
                    decision.position.step, decision.position.stage(),
                    decision.reload ? ", reloading" : "", decision.cut_short ? ", cut short" : ""));
  }
  const bool starts = decision.action == Decision::Action::start;
  require_that(
      wait_ == Wait::coordinator && machine_.task() == (starts ? Task::none : Task::report),
      "a decision comes unasked");
  require_that(!machine_.is_admitted() || position() <= decision.position,
               "a survivor's committed step is lost");
  generation_ = view.generation;
  yield_ = false;
  if (fault_ && fault_->generation < generation_) fault_.reset();
  if (decision.cut_short) fault_ = lost_in_recovery(generation_);
  if (starts) {
    install(view);
    view_.shape = world_.shape;
    process_.send(declaration());
    machine_.start();
  } else {
    machine_.decide(std::move(decision), process_.member());
  }
  next_task();
}

void Trainer::lose_coordinator() {
  world_.checker.note_emergency_checkpoint();
  if (machine_.task() == Task::none) {
    return end({has_finished_ ? Terminated::Reason::finished : Terminated::Reason::failed,
                "no coordinator answers"});
  }
  process_.disconnect();
  machine_.task() == Task::save
      ? machine_.done()
      : machine_.lose_coordinator(world_.policy.can_save(), "no coordinator answers");
  if (leaving_)
    world_.checker.check_copies();  // A leaver cannot wait for an election to hand its state over.
  next_task();
}

void Trainer::end(End end) {
  if (ending_) return;
  world_.trace(process_, "ends: " + end.message);
  ending_ = std::move(end);
  ++task_number_;
  wait_ = Wait::nothing;
  process_.exit();
}

}  // namespace regroup::sim
