#include <algorithm>
#include <array>
#include <exception>
#include <mutex>

#include "adapters/weight_sync/download.hpp"
#include "adapters/weight_sync/weights.hpp"
#include "regroup/weight_sync.hpp"
#include "src/base/check.hpp"
#include "src/base/log.hpp"

namespace regroup {
namespace {

using namespace sync;
using namespace std::chrono_literals;

/// The longest that a rank waits for a new version before it compares notes with its replica.
constexpr Duration time_between_votes = 50ms;

/// Ranks that have fetched different versions try so often, even with no patience left.
constexpr int least_votes = 3;

constexpr std::size_t max_complaint_bytes = 4096;

}  // namespace

class WeightReceiver::Impl {
 public:
  Impl(std::vector<Weight> weights, const SyncOptions& options)
      : weights_(checked(std::move(weights))), options_(options), sources_(Settings(options)) {}

  std::optional<std::int64_t> version() const {
    const std::lock_guard lock(version_mutex_);
    return version_;
  }

  std::optional<std::int64_t> fetch(Duration patience) {
    const std::lock_guard turn(turn_);
    bring(deadline_after(fetched_ ? 0s : patience));
    return fetched_ ? std::optional(fetched_->notice().version) : std::nullopt;
  }

  bool update(Duration patience) {
    const std::lock_guard turn(turn_);
    if (!fetched_) bring(deadline_after(patience));
    if (!fetched_) return false;
    switch_over();
    return true;
  }

  /// Each rank votes for the version that it could be on now: one that it has fetched, else its
  /// own. So a replacement can join its replica on the version that the others already have.
  bool update(Duration patience, const Agree& agree) {
    require(agree != nullptr, "update() needs a function by which the ranks agree");
    const std::lock_guard turn(turn_);
    const Clock::time_point deadline = deadline_after(patience);
    for (int votes = 1;; ++votes) {
      std::exception_ptr failure;
      try {
        if (!fetched_ || votes > 1) bring(std::min(deadline, Clock::now() + time_between_votes));
      } catch (...) {
        failure = std::current_exception();
      }
      std::array<std::int64_t, 5> ballot{reachable(), -reachable(), fetched_ ? 1 : 0,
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
    const std::lock_guard turn(turn_);
    sync::rebind(weights_, data);
  }

 private:
  /// A step that has failed, or is under way, and is not repeated for a while.
  struct Attempt {
    std::int64_t stamp = 0;
    Clock::time_point time;
  };

  std::int64_t reachable() const { return fetched_ ? fetched_->notice().identity : identity_; }

  bool is_due(const Attempt& attempt, const Notice& notice) const {
    return attempt.stamp != notice.stamp || Clock::now() - attempt.time > options_.timeout;
  }

  /// Waits for a version other than the reachable one, and fetches it.
  void bring(Clock::time_point deadline) {
    // Getting the catalog is a part of the transfer, and so is finished past the deadline.
    std::optional<Clock::time_point> grace;
    while (true) {
      const std::optional<Sources::Offer> offer = sources_.latest();
      if (offer && offer->notice.identity == identity_) fetched_.reset();
      Clock::time_point end = deadline;
      if (offer && offer->notice.identity != reachable() && is_due(failed_, offer->notice)) {
        if (has_plan_for(*offer)) {
          if (download(offer->notice)) return;
          if (Clock::now() < end) continue;  // It may have slept through news of a later version.
        } else {
          if (!grace) grace = Clock::now() + options_.timeout;
          end = std::max(end, *grace);
        }
      }
      if (Clock::now() >= end) return;
      sources_.wait(std::min(end, Clock::now() + options_.timeout / 4));
    }
  }

  bool has_plan_for(const Sources::Offer& offer) {
    if (planned_for_ != offer.notice.catalog) {
      if (const auto text = sources_.take_catalog(offer.notice.catalog)) {
        asked_.reset();
        adopt(decode_catalog(*text), offer);
      } else {
        const bool was_lost = asked_ && !sources_.news(*asked_).failure.empty();
        if (was_lost || is_due(asking_, offer.notice)) {
          sources_.send(asked_ = offer.source, AskCatalog{});
          asking_ = {offer.notice.stamp, Clock::now()};
        }
        return false;
      }
    }
    if (mismatch_) std::rethrow_exception(mismatch_);
    return true;
  }

  void adopt(Catalog catalog, const Sources::Offer& offer) {
    std::set<std::string> endpoints;
    for (const Catalog::Sender& sender : catalog.senders) endpoints.insert(sender.endpoint);
    sources_.set_endpoints(endpoints);
    fetched_.reset();
    try {
      plan_ = make_plan(std::move(catalog), weights_, options_.prefixes, options_.first_layer);
      mismatch_ = nullptr;
    } catch (const UsageError& error) {
      sources_.send(offer.source,
                    Complaint{std::string(error.what()).substr(0, max_complaint_bytes)});
      mismatch_ = std::current_exception();
    }
    planned_for_ = offer.notice.catalog;
  }

  bool download(const Notice& notice) {
    fetched_.reset();  // The staging is about to be overwritten.
    auto attempt = std::make_unique<Download>(sources_, plan_, notice, staging_);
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
      settle_on(0, std::nullopt);  // The device has failed half way, and holds no version.
      throw;
    }
    fetched_.reset();
    settle_on(notice.identity, notice.version);
  }

  void settle_on(std::int64_t identity, std::optional<std::int64_t> version) {
    sources_.report_switch(identity_ = identity);
    const std::lock_guard lock(version_mutex_);
    version_ = version;
  }

  std::mutex turn_;
  std::vector<Weight> weights_;
  const SyncOptions options_;
  Sources sources_;

  std::optional<std::uint64_t> planned_for_;  // A catalog's checksum.
  Plan plan_;
  std::exception_ptr mismatch_;  // If there can be no plan for that catalog.
  std::shared_ptr<Source> asked_;
  Attempt asking_;
  Attempt failed_;

  Mapping staging_;
  std::unique_ptr<Download> fetched_;
  std::int64_t identity_ = 0;  // Of the version that the weights hold.

  mutable std::mutex version_mutex_;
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
