// How a member ends when the job cannot go on.

#include <thread>

#include "job/job_impl.hpp"

namespace regroup {

using namespace protocol;
using Reason = Terminated::Reason;

namespace {

/// A shared file system gives no other way to hear of a peer's file.
bool poll(Duration patience, const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (!condition()) {
    if (std::chrono::steady_clock::now() >= deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  return true;
}

}  // namespace

void Job::Impl::lose_coordinator() {
  const std::string why =
      to_string(latch_.fault().value_or(Fault{})) + "; the coordinator is gone or silent";
  machine_.lose_coordinator(archive_ && !retired(), why);
  if (!machine_.is_alone()) return;
  if (std::optional<Fault> fault = latch_.fault(); fault && fault->cause != Cause::membership) {
    if (fault->cause == Cause::timeout) {  // Whom it has waited for may have been waiting too.
      fault->member = MemberId::none;
      fault->rank = -1;
    }
    journal_.record(trace::Faulted::of(*fault));
  }
  enter(trace::Phase::save);
  latch_.end(Terminated(Reason::failed, why));  // Hangs up, in case it is only silent.
}

void Job::Impl::save_emergency_checkpoint() {
  if (!machine_.is_alone()) {
    reach(Point::decided);
    enter(trace::Phase::save);
  }
  saved_in_ = machine_.is_alone() ? view_ : machine_.decision().value().view;
  if (archive_ && step() > 0) archive_->gasp(holder(*saved_in_), machine_.position());
  if (!machine_.is_alone()) {
    // The coordinator ends the job once every member has saved or died.
    client_->send(Saved{});
    while (client_->await()) continue;
  }
  machine_.done();
}

void Job::Impl::watch_for_peer() {
  const Position target = machine_.transaction().value().target;
  std::optional<Position> found;
  poll(std::min(options_.heartbeat_timeout, options_.grace_period / 2), [&] {
    for (const Position position : {target, target.opening()}) {
      if (archive_->begun(view_, position)) found = position;
    }
    return found.has_value();
  });
  machine_.found_peer(found);
}

/// No coordinator says when the others have saved, so it waits until the parts add up.
void Job::Impl::give_up() {
  if (saved_in_ && archive_ && step() > 0) {
    poll(options_.grace_period, [&] { return archive_->publish(*saved_in_, machine_.position()); });
  }
  throw Terminated(machine_.ending().reason, machine_.ending().message);
}

void Job::Impl::end(const Terminated& ending) {
  note_end(ending);
  throw Terminated(*ending_);
}

/// Only a whole checkpoint makes a stop one that can be resumed from.
void Job::Impl::note_end(const Terminated& ending) {
  latch_.end(ending);
  if (ending_) return;
  timing_.reset();
  ending_ = ending;
  if (ending.reason() == Reason::drained && gate_.device_is_stuck()) {
    ending_ = Terminated(Reason::failed, "NCCL's abort has hung, so this member has left the job");
  } else if (ending.reason() == Reason::stopped) {
    const std::optional<std::string> saved = archive_ ? archive_->describe_best() : std::nullopt;
    const char* problem = archive_ ? "no whole checkpoint was written"
                                   : "nothing was saved, as there is no checkpoint folder";
    ending_ = saved ? Terminated(Reason::stopped,
                                 fmt::format("{}; {}; run again to resume", ending.what(), *saved))
                    : Terminated(Reason::failed, fmt::format("{}; {}", ending.what(), problem));
  }
  record_end(*ending_);
}

void Job::Impl::record_end(const Terminated& end) {
  journal_.record(trace::Ended::of(end.reason(), end.what()));
  journal_.flush(std::chrono::seconds(1));
}

}  // namespace regroup
