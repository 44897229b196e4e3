#include <algorithm>
#include <array>
#include <exception>
#include <mutex>
#include <set>

#include "adapters/weight_sync/download.hpp"
#include "adapters/weight_sync/weights.hpp"
#include "regroup/weight_sync.hpp"
#include "src/base/check.hpp"
#include "src/base/log.hpp"

namespace regroup {
namespace {

using namespace sync;
using namespace std::chrono_literals;

/// The longest that a rank waits for a new version before it votes with the rest of its replica.
constexpr Duration time_between_votes = 50ms;

/// Ranks that have fetched different versions vote at least this many times, even past the
/// deadline.
constexpr int least_votes = 3;

constexpr std::size_t max_complaint_bytes = 4096;

}  // namespace

/// Follows the trainer's latest version: gets its catalog, plans which buckets are needed,
/// downloads them, and writes the weights only once all have been verified. Any thread.
class WeightReceiver::Impl {
 public:
  Impl(std::vector<Weight> weights, const SyncOptions& options)
      : weights_(checked(std::move(weights))), options_(options), pool_(Settings(options)) {}

  std::optional<std::int64_t> version() const {
    const std::lock_guard lock(version_mutex_);
    return version_;
  }

  std::optional<std::int64_t> fetch(Duration max_wait) {
    const std::lock_guard lock(call_mutex_);
    fetch_next(deadline_after(fetched_ ? 0s : max_wait));
    return fetched_ ? std::optional(fetched_->notice().version) : std::nullopt;
  }

  bool update(Duration max_wait) {
    const std::lock_guard lock(call_mutex_);
    if (!fetched_) fetch_next(deadline_after(max_wait));
    if (!fetched_) return false;
    switch_over();
    return true;
  }

  /// Each rank votes for its candidate: the version that it has fetched, or else the one that it
  /// holds. The ranks switch once all candidates are equal. So a replacement can join its replica
  /// on the version that the other ranks already hold.
  bool update(Duration max_wait, const Agree& agree) {
    require(agree != nullptr, "update() needs a function by which the ranks agree");
    const std::lock_guard lock(call_mutex_);
    const Clock::time_point deadline = deadline_after(max_wait);
    for (int votes = 1;; ++votes) {
      std::exception_ptr failure;
      try {
        if (!fetched_ || votes > 1)
          fetch_next(std::min(deadline, Clock::now() + time_between_votes));
      } catch (...) {
        failure = std::current_exception();
      }
      std::array<std::int64_t, 5> ballot{candidate(), -candidate(), fetched_ ? 1 : 0,
                                         Clock::now() >= deadline ? 1 : 0, failure ? 1 : 0};
      agree(ballot);
      const auto [greatest, negated_least, any_fetched, any_expired, any_failed] = ballot;
      if (failure) std::rethrow_exception(failure);
      require(any_failed == 0,
              "another rank of this replica cannot take the weights, and says why");
      if (greatest == -negated_least && any_fetched != 0) {
        if (fetched_) switch_over();
        return true;
      }
      if (any_expired != 0 && (any_fetched == 0 || votes >= least_votes)) return false;
    }
  }

  void rebind(std::span<const Buffer> data) {
    const std::lock_guard lock(call_mutex_);
    sync::rebind(weights_, data);
  }

 private:
  /// When something was last tried for a version, so that it is not repeated within the timeout.
  struct LastAttempt {
    std::int64_t stamp = 0;
    Clock::time_point time;
  };

  /// The identity of the version that the weights could hold right now.
  std::int64_t candidate() const { return fetched_ ? fetched_->notice().identity : identity_; }

  bool is_due(const LastAttempt& attempt, const Notice& notice) const {
    return attempt.stamp != notice.stamp || Clock::now() - attempt.time > options_.timeout;
  }

  /// Waits for a version other than the candidate, and fetches it.
  void fetch_next(Clock::time_point deadline) {
    // Getting the catalog counts as part of the transfer, so it may go on past `deadline`.
    std::optional<Clock::time_point> catalog_deadline;
    while (true) {
      const std::optional<SenderPool::Publication> latest = pool_.latest();
      if (latest && latest->notice.identity == identity_) fetched_.reset();
      Clock::time_point end = deadline;
      if (latest && latest->notice.identity != candidate() && is_due(failed_, latest->notice)) {
        if (has_plan_for(*latest)) {
          if (download(latest->notice)) return;
          // The download may have consumed the wake-up for a later version, so look again before
          // sleeping.
          if (Clock::now() < end) continue;
        } else {
          if (!catalog_deadline) catalog_deadline = Clock::now() + options_.timeout;
          end = std::max(end, *catalog_deadline);
        }
      }
      if (Clock::now() >= end) return;
      pool_.wait(std::min(end, Clock::now() + options_.timeout / 4));
    }
  }

  /// If the plan is for another catalog, requests the right catalog or adopts it once it has come.
  /// Throws UsageError if the weights do not match that catalog.
  bool has_plan_for(const SenderPool::Publication& latest) {
    if (planned_for_ != latest.notice.catalog) {
      if (const auto text = pool_.take_catalog(latest.notice.catalog)) {
        asked_.reset();
        adopt(decode_catalog(*text), latest);
      } else {
        const bool was_lost = asked_ && !pool_.state(*asked_).failure.empty();
        if (was_lost || is_due(asking_, latest.notice)) {
          pool_.send(asked_ = latest.sender, AskCatalog{});
          asking_ = {latest.notice.stamp, Clock::now()};
        }
        return false;
      }
    }
    if (mismatch_) std::rethrow_exception(mismatch_);
    return true;
  }

  void adopt(TensorCatalog catalog, const SenderPool::Publication& latest) {
    std::set<std::string> endpoints;
    for (const TensorCatalog::Sender& sender : catalog.senders) endpoints.insert(sender.endpoint);
    pool_.set_endpoints(endpoints);
    fetched_.reset();
    try {
      plan_ = make_plan(std::move(catalog), weights_, options_.prefixes, options_.first_layer);
      mismatch_ = nullptr;
    } catch (const UsageError& error) {
      pool_.send(latest.sender,
                 Complaint{std::string(error.what()).substr(0, max_complaint_bytes)});
      mismatch_ = std::current_exception();
    }
    planned_for_ = latest.notice.catalog;
  }

  bool download(const Notice& notice) {
    // The fetched buckets lie in the staging memory, which is about to be overwritten.
    fetched_.reset();
    auto attempt = std::make_unique<Download>(pool_, plan_, notice, staging_);
    try {
      attempt->run(options_.progress);
    } catch (const Unavailable& error) {
      log::warning("cannot get version {}, so the weights stay as they are: {}", notice.version,
                   error.what());
      failed_ = {notice.stamp, Clock::now()};
      return false;
    }
    fetched_ = std::move(attempt);
    return true;
  }

  void switch_over() {
    const Notice notice = fetched_->notice();
    try {
      deliver(plan_, fetched_->buckets(), weights_);
    } catch (...) {
      // A device has failed half way, so the weights hold no version.
      set_version(0, std::nullopt);
      throw;
    }
    fetched_.reset();
    set_version(notice.identity, notice.version);
  }

  void set_version(std::int64_t identity, std::optional<std::int64_t> version) {
    pool_.report_switch(identity_ = identity);
    const std::lock_guard lock(version_mutex_);
    version_ = version;
  }

  // Guards all fields but `version_`, and is held for a whole call. Take it before `version_mutex_`
  // and before the pool's mutex.
  std::mutex call_mutex_;
  std::vector<Weight> weights_;
  const SyncOptions options_;
  SenderPool pool_;

  std::optional<std::uint64_t> planned_for_;  // A catalog's checksum.
  ReceivePlan plan_;
  std::exception_ptr mismatch_;              // Set if the weights do not match that catalog.
  std::shared_ptr<SenderConnection> asked_;  // The sender that was asked for a catalog.
  LastAttempt asking_;
  LastAttempt failed_;

  Mapping staging_;
  std::unique_ptr<Download> fetched_;
  std::int64_t identity_ = 0;  // Of the version that the weights hold.

  mutable std::mutex version_mutex_;  // Guards version_, so that reading it never waits for a call.
  std::optional<std::int64_t> version_;
};

WeightReceiver::WeightReceiver(std::vector<Weight> weights, const SyncOptions& options)
    : impl_(std::make_unique<Impl>(std::move(weights), options)) {}

WeightReceiver::WeightReceiver(WeightReceiver&& other) noexcept = default;
WeightReceiver& WeightReceiver::operator=(WeightReceiver&& other) noexcept = default;
WeightReceiver::~WeightReceiver() = default;

std::optional<std::int64_t> WeightReceiver::version() const { return impl_->version(); }
bool WeightReceiver::update(Duration patience) { return impl_->update(patience); }

bool WeightReceiver::update(Duration patience, const Agree& agree) {
  return impl_->update(patience, agree);
}

bool WeightReceiver::update(Duration patience, const Group& replica) {
  return update(patience,
                [&](std::span<std::int64_t> values) { replica.all_reduce(values, ReduceOp::max); });
}

std::optional<std::int64_t> WeightReceiver::fetch(Duration patience) {
  return impl_->fetch(patience);
}

void WeightReceiver::rebind(std::span<const Buffer> data) { impl_->rebind(data); }

}  // namespace regroup
