#include "src/checkpoint/background_writer.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstring>
#include <ctime>
#include <mutex>
#include <optional>

#include "src/base/check.hpp"
#include "src/base/log.hpp"
#include "src/base/pages.hpp"
#include "src/base/units.hpp"

namespace regroup::checkpoint {
namespace {

/// Staged pieces start on cache lines, because aligned copies are fastest.
std::size_t padded(std::size_t bytes) { return (bytes + 63) / 64 * 64; }

std::size_t staging_bytes(const Part& part) {
  std::size_t bytes = 0;
  for (const Piece& piece : part.pieces) bytes += padded(piece.values.bytes());
  return bytes;
}

}  // namespace

/// The thread shares ownership of this state, so a thread that is stuck in a write can outlive the
/// BackgroundWriter.
struct BackgroundWriter::Impl {
  Impl(Store to, int keeping, std::function<void(const Id&)> hook, Finish last = {})
      : store(std::move(to)), keep(keeping), midway(std::move(hook)), finish(std::move(last)) {}

  bool fit_staging(std::size_t bytes);
  void prepare(std::size_t bytes);
  bool stage(Part& part, const Fill& fill);
  void serve();
  void save(const Part& part);

  const Store store;
  const int keep;
  const std::function<void(const Id&)> midway;
  const Finish finish;
  std::thread thread;
  std::atomic<Duration> work_time{};  // The thread's total.
  Duration reported_work_time{};

  // While a part or a reservation is pending, the staging memory belongs to the thread.
  Mapping staging;
  std::mutex mutex;  // Guards the three fields after `changed`.
  std::condition_variable changed;
  std::optional<Part> pending;
  std::optional<std::size_t> reservation;
  bool closed = false;
};

/// Resizes the staging memory unless it is about the right size. Returns whether it is new.
bool BackgroundWriter::Impl::fit_staging(std::size_t bytes) {
  if (bytes <= staging.size() && bytes >= staging.size() / 2) return false;
  staging = {};  // Free the old memory first, so that both never exist at once.
  staging = allocate_pages(bytes);
  // Otherwise each forked child, such as a data loader's worker, would keep a copy of it.
  if (bytes != 0) ::madvise(staging.data(), staging.size(), MADV_DONTFORK);
  return true;
}

void BackgroundWriter::Impl::prepare(std::size_t bytes) {
  try {
    if (fit_staging(bytes)) std::fill_n(staging.data(), staging.size(), std::byte{0});
  } catch (const std::system_error& error) {
    log::warning("checkpoints may fail: {}", error.what());
  }
}

/// Copies the values into the staging memory, and points the pieces at the copies.
bool BackgroundWriter::Impl::stage(Part& part, const Fill& fill) {
  std::byte* next = staging.data();
  for (Piece& piece : part.pieces) {
    if (piece.values.count() == 0) continue;
    const Buffer copy(next, piece.values.count(), piece.values.type());
    if (!fill) {
      std::memcpy(next, piece.values.data(), piece.values.bytes());
    } else if (!fill(&piece - part.pieces.data(), copy)) {
      return false;
    }
    piece.values = copy;
    next += padded(piece.values.bytes());
  }
  return true;
}

void BackgroundWriter::Impl::serve() {
  std::unique_lock lock(mutex);
  while (true) {
    changed.wait(lock, [&] { return pending || reservation || closed; });
    if (pending) {
      lock.unlock();
      save(*pending);
      lock.lock();
      pending.reset();
    } else if (closed) {
      return;
    } else {
      const std::size_t bytes = *reservation;
      lock.unlock();
      prepare(bytes);
      lock.lock();
      if (reservation == bytes) reservation.reset();
    }
    timespec used{};
    ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    work_time = std::chrono::seconds(used.tv_sec) + std::chrono::nanoseconds(used.tv_nsec);
    changed.notify_all();
  }
}

void BackgroundWriter::Impl::save(const Part& part) {
  const auto call_hook = [&] {
    std::unique_lock lock(mutex);
    // Once the writer is destroyed, the objects that the hook refers to may be gone too.
    if (closed || !midway) return;
    lock.unlock();
    midway(part.id);
  };
  bool is_written = false;
  try {
    if (!finish || !part.arrays.empty()) store.write(part, call_hook);
    is_written = true;
    if (!finish && store.finalize(part.id, keep)) {
      log::debug("checkpoint of {} is whole", to_string(part.id));
    }
  } catch (const std::exception& error) {
    log::warning("could not {} the checkpoint of {}, and training goes on: {}",
                 is_written ? "publish" : "write", to_string(part.id), error.what());
  }
  if (!finish) return;
  staging = {};
  finish(part, is_written);
}

BackgroundWriter::BackgroundWriter(Store store, Finish finish,
                                   std::function<void(const Id&)> midway)
    : impl_(std::make_shared<Impl>(std::move(store), 0, std::move(midway), std::move(finish))) {
  impl_->thread = start_thread("regroup-save", [impl = impl_] { impl->serve(); });
}

BackgroundWriter::BackgroundWriter(Store store, int keep, std::function<void(const Id&)> midway)
    : impl_(std::make_shared<Impl>(std::move(store), keep, std::move(midway))) {
  require(keep >= 1, "at least one checkpoint must be kept, not {}", keep);
  impl_->thread = start_thread("regroup-save", [impl = impl_] { impl->serve(); });
}

BackgroundWriter::~BackgroundWriter() {
  std::unique_lock lock(impl_->mutex);
  impl_->closed = true;
  const bool busy = impl_->pending.has_value();
  lock.unlock();
  impl_->changed.notify_all();
  if (busy) {
    impl_->thread.detach();
  } else {
    impl_->thread.join();
  }
}

void BackgroundWriter::reserve(const Part& part) {
  const std::lock_guard lock(impl_->mutex);
  impl_->reservation = staging_bytes(part);
  impl_->changed.notify_all();
}

bool BackgroundWriter::submit(Part part, Duration timeout, const Fill& fill) {
  if (!drain(timeout)) {
    log::warning("skipping the checkpoint of {}: the one before is still being written after {}",
                 to_string(part.id), format_duration(timeout));
    return false;
  }
  std::unique_lock lock(impl_->mutex);
  // This wait needs no timeout, because a reservation never touches the disk.
  impl_->changed.wait(lock, [&] { return !impl_->reservation; });
  try {
    impl_->fit_staging(staging_bytes(part));
  } catch (const std::system_error& error) {
    log::warning("skipping the checkpoint of {}: {}", to_string(part.id), error.what());
    return false;
  }
  if (!impl_->stage(part, fill)) {
    log::warning("skipping the checkpoint of {}: the state is damaged", to_string(part.id));
    return false;
  }
  impl_->pending = std::move(part);
  impl_->changed.notify_all();
  return true;
}

Duration BackgroundWriter::take_work_time() {
  const Duration total = impl_->work_time;
  return total - std::exchange(impl_->reported_work_time, total);
}

bool BackgroundWriter::drain(Duration timeout) {
  // A deadline of Duration::max() from now would overflow.
  timeout = std::min<Duration>(timeout, std::chrono::years(100));
  std::unique_lock lock(impl_->mutex);
  return impl_->changed.wait_for(lock, timeout, [&] { return !impl_->pending; });
}

}  // namespace regroup::checkpoint
