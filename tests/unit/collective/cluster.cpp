#include "tests/unit/collective/cluster.hpp"

#include <gtest/gtest.h>

#include <thread>

namespace regroup::test {

Cluster::Cluster(Wiring wiring, int size, Adjust adjust)
    : wiring_(wiring), adjust_(std::move(adjust)) {
  for (int i = 0; i < size; ++i) add();
  recover();
}

void Cluster::run(const std::function<void(Member&, Rank)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(members_.size());
  for (Rank rank = 0; rank < size(); ++rank) {
    threads.emplace_back([&, rank] {
      try {
        body(*members_[rank], rank);
      } catch (const std::exception& error) {
        ADD_FAILURE() << "rank " << rank << " threw: " << error.what();
        raise(Cause::application, "another rank has failed the test");
      }
    });
  }
}

void Cluster::add() {
  CommContext::Settings settings = settings_for(wiring_, created_);
  if (adjust_) adjust_(settings, created_);
  members_.push_back(std::make_unique<Member>(MemberId(++created_), std::move(settings)));
}

std::unique_ptr<Member> Cluster::remove(int rank) {
  auto member = std::move(members_.at(rank));
  members_.erase(members_.begin() + rank);
  return member;
}

void Cluster::raise(Cause cause, const std::string& evidence) {
  for (const auto& member : members_) {
    member->latch.raise({.cause = cause, .generation = next_generation_ - 1, .evidence = evidence});
  }
}

Roster Cluster::next_roster() {
  Roster roster{.generation = next_generation_++, .mesh = Mesh(size())};
  for (const auto& member : members_)
    roster.entries.push_back({member->id, member->comm.address()});
  return roster;
}

void Cluster::install(int rank, Roster roster) {
  Member& member = (*this)[rank];
  if (member.latch.tripped()) member.comm.quiesce();
  member.latch.open(roster.generation);
  roster.self = rank;
  member.comm.install(std::move(roster));
}

void Cluster::install(const Roster& roster) {
  for (int rank = 0; rank < size(); ++rank) install(rank, roster);
}

Fault fault_of(const std::function<void()>& body) {
  try {
    body();
  } catch (const StepAborted& aborted) {
    return aborted.fault();
  }
  ADD_FAILURE() << "StepAborted was not thrown";
  return {};
}

std::string ending_of(Terminated::Reason reason, const std::function<void()>& body) {
  try {
    body();
  } catch (const Terminated& end) {
    EXPECT_EQ(end.reason(), reason) << end.what();
    return end.what();
  }
  ADD_FAILURE() << "Terminated was not thrown";
  return {};
}

std::string misuse_of(const std::function<void()>& body) {
  try {
    body();
  } catch (const UsageError& error) {
    return error.what();
  }
  ADD_FAILURE() << "UsageError was not thrown";
  return {};
}

bool eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  return true;
}

}  // namespace regroup::test
