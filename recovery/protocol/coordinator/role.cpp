#include "recovery/protocol/coordinator/role.hpp"

namespace regroup::protocol {

Admission CoordinatorRole::greet(MemberMessage message, Time now) {
  if (const auto* request = std::get_if<Command>(&message)) return command(*request, now);
  if (auto* hello = std::get_if<Hello>(&message)) {
    return failover_ ? NotLeader{} : coordinator_->join(std::move(*hello), now);
  }
  Rejoin& rejoin = std::get<Rejoin>(message);
  if (coordinator_) return coordinator_->rejoin(rejoin, now);
  const MemberId id = rejoin.hello.peer.member;
  if (!failover_->rejoin(std::move(rejoin), now)) return End::left_behind();
  advance_failover(now);
  return id;
}

Answer CoordinatorRole::command(const Command& command, Time now) {
  if (command.verb == Command::Verb::status) return {true, trace::to_json(status(now))};
  if (failover_) return {false, "the job is changing its coordinator; try again", true};
  return coordinator_->command(command, now);
}

void CoordinatorRole::receive(MemberId from, MemberMessage message, Time now) {
  if (coordinator_ && coordinator_->outcome()) return;
  if (std::holds_alternative<Superseded>(message)) {
    is_superseded_ = true;
  } else if (coordinator_) {
    coordinator_->receive(from, std::move(message), now);
  } else if (failover_->receive(from, std::move(message))) {
    advance_failover(now);
  }
}

void CoordinatorRole::lose(MemberId member, std::string evidence, Time now) {
  if (coordinator_) return coordinator_->lose(member, std::move(evidence), now);
  failover_->lose(member);
  advance_failover(now);
}

void CoordinatorRole::note_refusal(MemberId member, Time now) {
  if (coordinator_) return;
  failover_->note_refusal(member);
  advance_failover(now);
}

void CoordinatorRole::tick(Time now) {
  if (coordinator_) return coordinator_->tick(now);
  failover_->tick(now);
  advance_failover(now);
}

trace::Status CoordinatorRole::status(Time now) const {
  if (coordinator_) return coordinator_->status(now);
  return {.state = "recovering", .wanted_world = policy()->world_size};
}

void CoordinatorRole::advance_failover(Time now) {
  if (const std::optional<Handover> handover = failover_->advance(now)) {
    failover_.reset();
    coordinator_.emplace(effects_, *handover, now);
  }
}

}  // namespace regroup::protocol
