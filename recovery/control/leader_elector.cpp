#include "recovery/control/leader_elector.hpp"

#include "recovery/control/etcd_lease_store.hpp"
#include "recovery/control/folder_lease_store.hpp"
#include "src/base/log.hpp"
#include "src/base/user_key.hpp"
#include "src/checkpoint/claim.hpp"

namespace regroup {

using namespace protocol;

LeaderElector::LeaderElector(const Options& options, std::string endpoint, Hooks hooks)
    : lease_time_(options.rendezvous.empty() ? 2 * checkpoint::Claim::lease
                                             : Policy::of(options).lease_time()),
      is_initial_member_(options.rank),
      endpoint_(std::move(endpoint)),
      hooks_(std::move(hooks)),
      etcd_(options.rendezvous.empty() ? nullptr : std::make_unique<EtcdLeaseStore>(options)),
      folder_(etcd_ ? nullptr
                    : std::make_unique<FolderLeaseStore>(options.checkpoint_dir, options.master)),
      lease_store_(etcd_ ? static_cast<LeaseStore&>(*etcd_) : *folder_) {
  // All members may be leaderless at once. Together they poll at most about 2,000 times a second.
  const Duration interval = std::chrono::microseconds(500) * std::max(options.world_size, 200);
  loop_.repeat([this, interval] {
    poll();
    return is_leader_ ? std::min<Duration>(interval, std::chrono::milliseconds(100)) : interval;
  });
  loop_.start("regroup-lease");
}

LeaderElector::~LeaderElector() {
  update(std::nullopt);
  resign(false);
  loop_.stop([] {});
}

void LeaderElector::update(std::optional<CandidateState> candidate) {
  const std::lock_guard lock(mutex_);
  candidate_ = std::move(candidate);
}

void LeaderElector::claim_folder(std::int64_t launch) {
  loop_.post([this, launch] {
    try {
      if (folder_->begin_job(launch, endpoint_)) become_leader();
    } catch (const std::runtime_error& error) {
      log::warning("the job cannot outlive its coordinator's host: {}", error.what());
    }
    hooks_.epoch_committed(is_leader_ ? std::optional(EpochRecord{}) : std::nullopt);
  });
}

void LeaderElector::propose(EpochRecord epoch) {
  loop_.post([this, epoch = std::move(epoch)] {
    proposal_ = epoch;
    if (is_leader_ && !unavailable_) poll();
  });
}

void LeaderElector::resign(bool job_is_over) {
  loop_.post([this, job_is_over] {
    if (!std::exchange(is_leader_, false)) return;
    campaigns_after_ = Clock::now() + lease_time_;  // Give another member its turn.
    try {
      if (!unavailable_) lease_store_.resign(job_is_over);
    } catch (const std::runtime_error& error) {
      log::debug("the lease is left to expire: {}", error.what());
    }
  });
}

void LeaderElector::poll() {
  std::unique_lock lock(mutex_);
  const std::optional<CandidateState> candidate = candidate_;
  lock.unlock();
  if (!is_leader_ && !candidate) return;
  try {
    if (is_leader_) {
      hold_leadership();
    } else {
      candidate->member == MemberId::none ? find_job() : find_coordinator(*candidate);
    }
    if (std::exchange(unavailable_, false)) log::info("{} answers again", lease_store_.name());
  } catch (const std::runtime_error& error) {
    vacant_since_.reset();
    if (!std::exchange(unavailable_, true)) {
      log::warning("cannot use {}: {}", lease_store_.name(), error.what());
    }
  }
}

/// For a process that has not joined yet.
void LeaderElector::find_job() {
  if (const auto leadership = lease_store_.leadership()) {
    vacant_since_.reset();
    lineage_ = leadership->lineage;
    if (leadership->is_open_to_us) hooks_.leader_found(leadership->endpoint, leadership->term);
    return;
  }
  if (!etcd_ || !is_initial_member_) return;
  const std::optional<LeaseStore::Record> record = etcd_->record();
  if (!record) return campaign(record);
  // An epoch record with no leader means either that an election is under way, or that the record
  // is left over from a job that was killed. An election would be over within two leases.
  if (!vacant_since_) vacant_since_ = Clock::now();
  if (Clock::now() > *vacant_since_ + 2 * lease_time_) etcd_->erase(*record);
}

void LeaderElector::find_coordinator(const CandidateState& candidate) {
  const auto evict = [&](const char* why) {
    hooks_.end({Terminated::Reason::evicted, std::string("this member was evicted: ") + why});
  };
  const std::optional<LeaseStore::Leadership> leadership = lease_store_.leadership();
  const std::optional<LeaseStore::Record> record = lease_store_.record();
  if (!record || record->lineage != (etcd_ ? lineage_ : candidate.launch)) {
    // The folder may belong to another job by now, or may never have been shared. Neither is a
    // reason to give up state, so only etcd evicts here.
    if (etcd_) evict("its job is gone from etcd");
    return;
  }
  if (record->is_over) return evict("the job has ended without it");
  if (candidate.admitted && !record->epoch.lists(candidate.member)) {
    return evict("the job went on without it");
  }
  if (leadership && leadership->endpoint != candidate.dead_endpoint)
    return hooks_.leader_found(leadership->endpoint, leadership->term);
  if (leadership) lease_store_.vacate(*leadership);
  if (candidate.admitted && candidate.may_campaign && Clock::now() >= campaigns_after_)
    campaign(record);
}

void LeaderElector::campaign(const std::optional<LeaseStore::Record>& record) {
  const std::optional<EpochRecord> epoch = lease_store_.campaign(record, endpoint_);
  if (!epoch) return;
  become_leader();
  hooks_.elected(*epoch);
}

void LeaderElector::become_leader() {
  is_leader_ = true;
  stands_aside_ = false;
  lineage_ = lease_store_.own_lineage();
  renewed_ = Clock::now();
  proposal_.reset();
}

void LeaderElector::hold_leadership() {
  if (proposal_) {
    is_leader_ = lease_store_.amend(*proposal_);
    if (is_leader_) hooks_.epoch_committed(proposal_);
    proposal_.reset();
  }
  if (is_leader_ && stands_aside_) {
    is_leader_ = lease_store_.stand_aside();
  } else if (is_leader_ && (unavailable_ || Clock::now() > renewed_ + lease_time_ / 4)) {
    is_leader_ = lease_store_.renew();
    renewed_ = Clock::now();
  }
  if (!is_leader_) hooks_.leadership_lost();
}

bool may_use_folder_store(const Options& options) {
  return options.rendezvous.empty() && needs_folder_key(options);
}

bool is_running_in_folder(const Options& options) try {
  return may_use_folder_store(options) &&
         FolderLeaseStore(options.checkpoint_dir, options.master).has_living_job();
} catch (const std::runtime_error& error) {
  log::warning("cannot tell whether the job is running already: {}", error.what());
  return false;
}

}  // namespace regroup
