#include "src/checkpoint/claim.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <sstream>
#include <thread>

#include "src/base/log.hpp"
#include "src/base/posix.hpp"
#include "src/base/units.hpp"
#include "src/checkpoint/files.hpp"
#include "src/checkpoint/record_log.hpp"

namespace regroup::checkpoint {
namespace {

using Clock = std::chrono::steady_clock;

constexpr Duration poll_interval = Claim::lease / 10;

/// A parsed record. A record that cannot be parsed has job 0, and lapses like any other.
struct Record {
  std::uint64_t number = 0;
  std::int64_t job = 0;
  Generation generation = 0;
  bool is_released = false;
  std::string holder = {};
};

/// Before the first record, the folder counts as released.
Record latest_in(const RecordLog& records) {
  const RecordLog::Record found = records.latest();
  Record record{.number = found.number, .is_released = found.number == 0};
  std::istringstream words(found.text);
  if (words >> record.job >> record.generation >> record.is_released) {
    std::getline(words >> std::ws, record.holder);
  }
  return record;
}

std::string this_process() {
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  return fmt::format("process {} on {}", ::getpid(), quote(host.data()));
}

}  // namespace

/// The thread shares ownership of this state, so a thread that is stuck in the file system can
/// outlive the Claim.
struct Claim::Impl {
  Record latest() const { return latest_in(records); }

  /// False if another record has followed `last` first.
  bool append(const Record& last, bool is_released) const {
    const Generation latest = std::max(generation.load(), last.job == job ? last.generation : 0);
    return records.append(last.number,
                          fmt::format("{} {} {:d} {}\n", job, latest, is_released, this_process()));
  }

  void renew() {
    const Record record = latest();
    const Clock::time_point now = Clock::now();
    if (record.number != std::exchange(seen, record.number)) seen_at = now;
    if (record.job == job) has_held = true;
    if (has_held && record.job != job && record.job != 0) {
      const std::lock_guard lock(mutex);
      if (!is_closed && !std::exchange(has_reported_loss, true)) on_loss();
    }
    if (record.job != job || record.is_released ||
        now < seen_at + lease / 2 + turn.load() * lease / 8) {
      return;
    }
    append(record, false);
  }

  void serve() {
    std::unique_lock lock(mutex);
    while (!changed.wait_for(lock, lease / 4, [&] { return is_closed; })) {
      if (turn < 0) continue;
      lock.unlock();
      try {
        renew();
      } catch (const std::system_error& error) {
        log::debug("cannot renew the claim on the checkpoint folder: {}", error.what());
      }
      lock.lock();
    }
    has_ended = true;
    changed.notify_all();
  }

  const std::filesystem::path folder;
  const RecordLog records;
  const std::int64_t job;
  const std::function<void()> on_loss;
  std::atomic<int> turn = -1;
  std::atomic<Generation> generation = 0;
  std::thread thread = {};

  std::mutex mutex = {};  // Guards the two flags. `on_loss` runs under it.
  std::condition_variable changed = {};
  bool is_closed = false;
  bool has_ended = false;

  // Only the claim's thread uses these.
  std::uint64_t seen = 0;
  Clock::time_point seen_at = {};
  bool has_held = false;
  bool has_reported_loss = false;
};

Claim::Claim(const std::filesystem::path& root, std::int64_t job, std::function<void()> on_loss)
    : impl_(new Impl{RecordLog::folder_in(root), {root, "claim"}, job, std::move(on_loss)}) {
  impl_->thread = start_thread("regroup-claim", [impl = impl_] { impl->serve(); });
}

Claim::~Claim() {
  std::unique_lock lock(impl_->mutex);
  impl_->is_closed = true;
  impl_->changed.notify_all();
  const bool has_ended = impl_->changed.wait_for(lock, lease, [&] { return impl_->has_ended; });
  lock.unlock();
  has_ended ? impl_->thread.join() : impl_->thread.detach();
}

std::int64_t Claim::last_job(const std::filesystem::path& root) {
  return latest_in({root, "claim"}).job;
}

std::optional<std::string> Claim::acquire() {
  make_folder(Storage::posix(), impl_->folder);
  const Record first = impl_->latest();
  const Clock::time_point lapsed = Clock::now() + lapse;
  for (Record record = first;; record = impl_->latest()) {
    if (record.job == impl_->job && !record.is_released) return std::nullopt;
    // A job that is about to end gets the same three leases in which to release the folder.
    const bool is_over = Clock::now() >= lapsed;
    const bool is_free = record.is_released || (is_over && record.number == first.number);
    if (is_free && impl_->append(record, false)) return std::nullopt;
    if (is_over && !record.is_released) return record.holder;
    std::this_thread::sleep_for(poll_interval);
  }
}

void Claim::keep(std::optional<int> turn, Generation generation) {
  impl_->generation = generation;
  impl_->turn = turn.value_or(-1);
}

void Claim::release() {
  impl_->turn = -1;
  try {
    // Another member's renewal may take the next number first. Renewals stop as the job ends, so a
    // few tries are enough.
    for (int tries = 0; tries < 8; ++tries) {
      const Record record = impl_->latest();
      if (record.job != impl_->job || record.is_released || impl_->append(record, true)) return;
    }
  } catch (const std::system_error& error) {
    log::debug("the claim on the checkpoint folder will lapse: {}", error.what());
  }
}

bool Claim::is_lost() const {
  const Record record = impl_->latest();
  return record.job != 0 && record.job != impl_->job && !record.is_released;
}

bool Claim::is_kept() const {
  const Record first = impl_->latest();
  for (const Clock::time_point lapsed = Clock::now() + lapse; Clock::now() < lapsed;) {
    const Record record = impl_->latest();
    if (record.job != impl_->job || record.is_released) return false;
    if (record.number != first.number) return true;
    std::this_thread::sleep_for(poll_interval);
  }
  return false;
}

bool Claim::is_kept_after(Generation generation, Duration timeout) const {
  const Clock::time_point deadline = Clock::now() + timeout;
  std::uint64_t seen = 0;
  for (auto seen_at = Clock::now(); Clock::now() < std::min(deadline, seen_at + lapse);) {
    const Record record = impl_->latest();
    if (record.job != impl_->job || record.is_released) return false;
    if (record.generation > generation) return true;
    if (record.number != std::exchange(seen, record.number)) seen_at = Clock::now();
    std::this_thread::sleep_for(poll_interval);
  }
  return false;
}

std::filesystem::path Claim::probe(MemberId member) const {
  return impl_->folder / fmt::format("probe-{}-{}", impl_->job, static_cast<std::uint32_t>(member));
}

}  // namespace regroup::checkpoint
