#include "checkpoint/claim.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <fstream>
#include <mutex>
#include <thread>

#include "base/log.hpp"
#include "base/posix.hpp"
#include "base/units.hpp"
#include "checkpoint/files.hpp"
#include "checkpoint/names.hpp"

namespace regroup::checkpoint {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::string_view record_prefix = "record-";
constexpr std::uint64_t records_kept = 8;
constexpr Duration lapse = 3 * Claim::lease;
constexpr Duration look_interval = Claim::lease / 10;

/// One that cannot be read has no job, and lapses like any other.
struct Record {
  std::uint64_t number = 0;
  std::int64_t job = 0;
  Generation generation = 0;
  bool is_released = false;
  std::string holder = {};
};

std::string this_process() {
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  return fmt::format("process {} on {}", ::getpid(), quote(host.data()));
}

}  // namespace

/// The thread shares it, and so can outlive the claim.
struct Claim::Impl {
  std::filesystem::path path_of(std::uint64_t number) const {
    return folder / fmt::format("{}{:019}", record_prefix, number);
  }

  /// Before the first record, the folder counts as released.
  Record latest() const {
    Record record{.is_released = true};
    for (const std::string& name : list_folder(folder)) {
      if (!name.starts_with(record_prefix)) continue;
      record = {std::strtoull(name.c_str() + record_prefix.size(), nullptr, 10)};
    }
    std::ifstream file(path_of(record.number));
    if (record.number != 0 && file >> record.job >> record.generation >> record.is_released) {
      std::getline(file >> std::ws, record.holder);
    }
    return record;
  }

  /// False if another record has followed `last` first.
  bool append(const Record& last, bool is_released) const {
    const std::filesystem::path draft = folder / temporary_name();
    const std::filesystem::path path = path_of(last.number + 1);
    std::ofstream file(draft);
    file << fmt::format("{} {} {:d} {}\n", job,
                        std::max(generation.load(), last.job == job ? last.generation : 0),
                        is_released, this_process());
    file.close();
    if (!file) {
      const int cause = errno;
      remove_file(draft);
      throw std::system_error(cause, std::generic_category(), "cannot write " + draft.string());
    }
    std::error_code error;
    std::error_code unknown;
    std::filesystem::create_hard_link(draft, path, error);
    // NFS may report a failure for a link that it has made, so the file itself is asked.
    const bool is_linked = std::filesystem::equivalent(draft, path, unknown);
    remove_file(draft);
    if (!is_linked && error && error != std::errc::file_exists) {
      throw std::system_error(error, "cannot link " + path.string());
    }
    if (!is_linked) return false;
    // Records go in their order. So if the one before is gone, this number was in use once.
    if (last.number != 0 && !exists(path_of(last.number), unknown)) {
      remove_file(path);
      return false;
    }
    if (last.number >= records_kept) remove_file(path_of(last.number + 1 - records_kept));
    return true;
  }

  void renew() {
    const Record record = latest();
    const Clock::time_point now = Clock::now();
    if (record.number != std::exchange(seen, record.number)) seen_at = now;
    if (record.job == job) has_held = true;
    if (has_held && record.job != job && record.job != 0) {
      const std::lock_guard lock(mutex);
      if (!is_closed && !std::exchange(has_told, true)) on_loss();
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
  const std::int64_t job;
  const std::function<void()> on_loss;
  std::atomic<int> turn = -1;
  std::atomic<Generation> generation = 0;
  std::thread thread = {};

  std::mutex mutex = {};
  std::condition_variable changed = {};
  bool is_closed = false;
  bool has_ended = false;

  // The thread's alone.
  std::uint64_t seen = 0;
  Clock::time_point seen_at = {};
  bool has_held = false;
  bool has_told = false;
};

Claim::Claim(const std::filesystem::path& root, std::int64_t job, std::function<void()> on_loss)
    : impl_(new Impl{root / ".regroup", job, std::move(on_loss)}) {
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

std::optional<std::string> Claim::acquire() {
  make_folder(impl_->folder);
  const Record first = impl_->latest();
  const Clock::time_point lapsed = Clock::now() + lapse;
  for (Record record = first;; record = impl_->latest()) {
    if (record.job == impl_->job && !record.is_released) return std::nullopt;
    // A job that is just ending gets the same time to release the folder.
    const bool is_over = Clock::now() >= lapsed;
    const bool is_free = record.is_released || (is_over && record.number == first.number);
    if (is_free && impl_->append(record, false)) return std::nullopt;
    if (is_over && !record.is_released) return record.holder;
    std::this_thread::sleep_for(look_interval);
  }
}

void Claim::keep(std::optional<int> turn, Generation generation) {
  impl_->generation = generation;
  impl_->turn = turn.value_or(-1);
}

void Claim::release() {
  impl_->turn = -1;
  try {
    // Another member's renewal may come between, but they all end.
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

bool Claim::is_kept_after(Generation generation, Duration patience) const {
  const Clock::time_point deadline = Clock::now() + patience;
  std::uint64_t seen = 0;
  for (auto seen_at = Clock::now(); Clock::now() < std::min(deadline, seen_at + lapse);) {
    const Record record = impl_->latest();
    if (record.job != impl_->job || record.is_released) return false;
    if (record.generation > generation) return true;
    if (record.number != std::exchange(seen, record.number)) seen_at = Clock::now();
    std::this_thread::sleep_for(look_interval);
  }
  return false;
}

std::filesystem::path Claim::probe(MemberId member) const {
  return impl_->folder / fmt::format("probe-{}-{}", impl_->job, static_cast<std::uint32_t>(member));
}

}  // namespace regroup::checkpoint
