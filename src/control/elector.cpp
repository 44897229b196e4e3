#include "control/elector.hpp"

#include "base/log.hpp"
#include "base/user_key.hpp"
#include "checkpoint/claim.hpp"
#include "control/etcd_arbiter.hpp"
#include "control/folder_arbiter.hpp"

namespace regroup {

using namespace protocol;

Elector::Elector(const Options& options, std::string door, Hooks hooks)
    : lease_time_(options.rendezvous.empty() ? 2 * checkpoint::Claim::lease
                                             : Policy::of(options).lease_time()),
      is_founder_(options.rank),
      door_(std::move(door)),
      hooks_(std::move(hooks)),
      etcd_(options.rendezvous.empty() ? nullptr : std::make_unique<EtcdArbiter>(options)),
      folder_(etcd_ ? nullptr
                    : std::make_unique<FolderArbiter>(options.checkpoint_dir, options.master)),
      arbiter_(etcd_ ? static_cast<Arbiter&>(*etcd_) : *folder_) {
  // All members may be adrift at once, and together they ask some 2,000 times a second at most.
  const Duration interval = std::chrono::microseconds(500) * std::max(options.world_size, 200);
  loop_.repeat([this, interval] {
    work();
    return in_office_ ? std::min<Duration>(interval, std::chrono::milliseconds(100)) : interval;
  });
  loop_.start("regroup-arbiter");
}

Elector::~Elector() {
  update(std::nullopt);
  resign(false);
  loop_.stop([] {});
}

void Elector::update(std::optional<Plight> plight) {
  const std::lock_guard lock(mutex_);
  plight_ = std::move(plight);
}

void Elector::found(std::int64_t launch) {
  loop_.post([this, launch] {
    try {
      if (folder_->found(launch, door_)) take_office();
    } catch (const std::runtime_error& error) {
      log::warning("the job cannot outlive its coordinator's host: {}", error.what());
    }
    hooks_.ratified(in_office_ ? std::optional(Charter{}) : std::nullopt);
  });
}

void Elector::propose(Charter charter) {
  loop_.post([this, charter = std::move(charter)] {
    proposal_ = charter;
    if (in_office_ && !unavailable_) work();
  });
}

void Elector::resign(bool job_is_over) {
  loop_.post([this, job_is_over] {
    if (!std::exchange(in_office_, false)) return;
    rest_until_ = Clock::now() + lease_time_;  // Another may do better.
    try {
      if (!unavailable_) arbiter_.resign(job_is_over);
    } catch (const std::runtime_error& error) {
      log::debug("the office is left to lapse: {}", error.what());
    }
  });
}

void Elector::work() {
  std::unique_lock lock(mutex_);
  const std::optional<Plight> plight = plight_;
  lock.unlock();
  if (!in_office_ && !plight) return;
  try {
    if (in_office_) {
      serve();
    } else if (plight) {
      plight->member == MemberId::none ? seek_job() : seek_coordinator(*plight);
    }
    if (std::exchange(unavailable_, false)) log::info("{} answers again", arbiter_.name());
  } catch (const std::runtime_error& error) {
    vacant_since_.reset();
    if (!std::exchange(unavailable_, true)) {
      log::warning("cannot use {}: {}", arbiter_.name(), error.what());
    }
  }
}

void Elector::seek_job() {
  if (const auto office = arbiter_.office()) {
    vacant_since_.reset();
    lineage_ = office->lineage;
    if (office->is_open_to_us) hooks_.refer(office->door, office->term);
    return;
  }
  if (!etcd_ || !is_founder_) return;
  const std::optional<Arbiter::Record> record = etcd_->record();
  if (!record) return stand(record);
  // A charter with nobody in office is either in the midst of an election, or left from a job that
  // was killed. Time tells.
  if (!vacant_since_) vacant_since_ = Clock::now();
  if (Clock::now() > *vacant_since_ + 2 * lease_time_) etcd_->erase(*record);
}

void Elector::seek_coordinator(const Plight& plight) {
  const auto evict = [&](const char* why) {
    hooks_.end({Terminated::Reason::evicted, std::string("this member was evicted: ") + why});
  };
  const std::optional<Arbiter::Office> office = arbiter_.office();
  const std::optional<Arbiter::Record> record = arbiter_.record();
  if (!record || record->lineage != (etcd_ ? lineage_ : plight.launch)) {
    // A folder that is another job's now, or was never shared, is no reason to give up state.
    if (etcd_) evict("its job is gone from etcd");
    return;
  }
  if (record->is_over) return evict("the job has ended without it");
  if (plight.admitted && !record->charter.lists(plight.member)) {
    return evict("the job went on without it");
  }
  if (office && office->door != plight.dead_door) return hooks_.refer(office->door, office->term);
  if (office) arbiter_.vacate(*office);
  if (plight.admitted && plight.may_stand && Clock::now() >= rest_until_) stand(record);
}

void Elector::stand(const std::optional<Arbiter::Record>& record) {
  const std::optional<Charter> charter = arbiter_.campaign(record, door_);
  if (!charter) return;
  take_office();
  hooks_.elected(*charter);
}

void Elector::take_office() {
  in_office_ = true;
  stands_aside_ = false;
  lineage_ = arbiter_.own_lineage();
  renewed_ = Clock::now();
  proposal_.reset();
}

void Elector::serve() {
  if (proposal_) {
    in_office_ = arbiter_.amend(*proposal_);
    if (in_office_) hooks_.ratified(*proposal_);
    proposal_.reset();
  }
  if (in_office_ && stands_aside_) {
    in_office_ = arbiter_.stand_aside();
  } else if (in_office_ && (unavailable_ || Clock::now() > renewed_ + lease_time_ / 4)) {
    in_office_ = arbiter_.renew();
    renewed_ = Clock::now();
  }
  if (!in_office_) hooks_.deposed();
}

bool may_meet_in_folder(const Options& options) {
  return options.rendezvous.empty() && needs_folder_key(options);
}

bool is_running_in_folder(const Options& options) try {
  return may_meet_in_folder(options) &&
         FolderArbiter(options.checkpoint_dir, options.master).has_living_job();
} catch (const std::runtime_error& error) {
  log::warning("cannot tell whether the job is running already: {}", error.what());
  return false;
}

}  // namespace regroup
