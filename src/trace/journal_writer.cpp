#include "src/trace/journal_writer.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <fstream>

#include "src/base/log.hpp"
#include "src/trace/clock.hpp"

namespace regroup::trace {
namespace {

using namespace std::chrono_literals;

constexpr Duration write_interval = 200ms;
constexpr Duration ring_copy_interval = 1s;
/// Room for a coordinator to name every member of the largest job.
constexpr std::size_t most_queued = 2 * max_ranks;

Preamble describe_process(bool is_member) {
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  std::string boot = host.data();
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code none_before_linux_5_6;
  const auto time_namespace =
      std::filesystem::read_symlink("/proc/self/ns/time", none_before_linux_5_6);
  return {.role = is_member ? "member" : "coordinator",
          .host = host.data(),
          .pid = ::getpid(),
          .clock = boot + " " + time_namespace.string(),
          .time = now(),
          .wall = std::chrono::system_clock::now().time_since_epoch()};
}

/// The name has a random part, because process ids repeat across hosts and containers.
std::string make_stem(const std::filesystem::path& run_dir, const Preamble& preamble) {
  return run_dir / folder_name /
         fmt::format("{}-{}-{}", preamble.role, preamble.pid, random_key().substr(0, 12));
}

/// Whether `file` is on a network file system. Mapping such a file is unsafe: a store can wait for
/// the server, or raise SIGBUS once another host has removed the file.
bool is_on_network(const Fd& file) {
  constexpr std::array<std::uint32_t, 11> kinds{
      0x6969,      // NFS
      0xff534d42,  // CIFS
      0xfe534d42,  // SMB 2
      0x65735546,  // FUSE
      0x00c36400,  // Ceph
      0x5346414f,  // AFS
      0x0bd00bd0,  // Lustre
      0x47504653,  // GPFS
      0x19830326,  // BeeGFS
      0xaad7aaea,  // PanFS
      0x18031977,  // WekaFS
  };
  struct statfs system {};
  return ::fstatfs(file.get(), &system) != 0 ||
         std::ranges::count(kinds, static_cast<std::uint32_t>(system.f_type)) > 0;
}

Fd create(const std::string& path) {
  Fd file(::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!file) throw_errno("cannot create " + path);
  return file;
}

}  // namespace

JournalWriter::JournalWriter(const std::filesystem::path& run_dir, bool is_member)
    : preamble_(describe_process(is_member)),
      is_member_(is_member),
      run_dir_(std::filesystem::absolute(run_dir)),
      stem_(make_stem(run_dir_, preamble_)) {}

void JournalWriter::start() {
  thread_ = start_thread("regroup-journal", [self = shared_from_this()] { self->run(); });
}

std::shared_ptr<FlightRecorder> JournalWriter::await_flight(Duration timeout) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, timeout, [&] { return flight_ || done_; });
  if (!flight_) flight_ = std::make_shared<FlightRecorder>();
  return flight_;
}

void JournalWriter::close(Duration timeout) {
  std::unique_lock lock(mutex_);
  closing_ = true;
  ++requested_;
  changed_.notify_all();
  const bool is_done = changed_.wait_for(lock, timeout, [&] { return done_; });
  lock.unlock();
  if (is_done) return thread_.join();
  thread_.detach();
  log::warning("the run folder does not answer, so the last events are lost");
}

void JournalWriter::append(Stamped stamped, bool urgent) {
  std::unique_lock lock(mutex_);
  if (done_) return;
  if (queue_.size() >= most_queued) {
    const bool is_first_overflow = !std::exchange(has_overflowed_, true);
    lock.unlock();
    if (is_first_overflow) log::warning("the run folder is too slow, so events are lost");
    return;
  }
  queue_.push_back(std::move(stamped));
  if (!urgent) return;
  ++requested_;
  lock.unlock();
  changed_.notify_all();
}

void JournalWriter::flush(Duration timeout) {
  std::unique_lock lock(mutex_);
  const std::uint64_t request = ++requested_;
  changed_.notify_all();
  changed_.wait_for(lock, timeout, [&] { return served_ >= request || done_; });
}

void JournalWriter::run() {
  try {
    open_files();
    serve();
  } catch (const std::system_error& error) {
    // This is not fatal, since a replacement worker that finds the disk full must still be able to
    // join.
    log::warning("this process keeps no record in the run folder: {}", error.what());
  }
  file_ = {};  // Close the files on this thread, because closing can wait for the disk too.
  ring_copy_ = {};
  folder_lock_ = {};
  const std::lock_guard lock(mutex_);
  done_ = true;
  changed_.notify_all();
}

void JournalWriter::open_files() {
  std::filesystem::create_directories(run_dir_ / folder_name);
  // A launcher does not prune a scratch run folder that is locked. Other run folders are never
  // pruned, so a failure to lock is ignored.
  folder_lock_ = Fd(::open(run_dir_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder_lock_) ::flock(folder_lock_.get(), LOCK_SH | LOCK_NB);
  begin_file();
  if (!is_member_) return;

  const std::string path = stem_ + std::string(flight_suffix);
  const bool is_mapped = !is_on_network(file_);
  const auto ring =
      is_mapped ? std::make_shared<FlightRecorder>(path) : std::make_shared<FlightRecorder>();
  std::unique_lock lock(mutex_);
  const bool is_in_time = !flight_;
  if (is_in_time) flight_ = ring;
  lock.unlock();
  changed_.notify_all();
  if (is_mapped && is_in_time) return;
  if (is_mapped) ::unlink(path.c_str());
  ring_copy_ = create(path);
}

void JournalWriter::serve() {
  Duration ring_copied{};
  std::unique_lock lock(mutex_);
  for (bool is_last = false; !is_last;) {
    const bool is_requested =
        changed_.wait_for(lock, write_interval, [&] { return served_ < requested_; });
    const std::vector<Stamped> batch = std::exchange(queue_, {});
    const std::uint64_t request = requested_;
    is_last = closing_;
    lock.unlock();
    try {
      if (flight_) flight_->mark_time();
      write(batch);
      if (ring_copy_ && (is_requested || now() >= ring_copied + ring_copy_interval)) {
        ring_copied = now();
        copy_ring();
      }
    } catch (const std::system_error& error) {
      if (!std::exchange(has_warned_, true)) log::warning("events are lost: {}", error.what());
    }
    lock.lock();
    served_ = request;
    changed_.notify_all();
  }
}

void JournalWriter::write(const std::vector<Stamped>& batch) {
  if (!batch.empty() && !file_) begin_file();
  std::string lines;
  for (const Stamped& stamped : batch) {
    if (std::holds_alternative<Joined>(stamped.event)) joined_event_ = stamped;
    lines += to_line(stamped) + '\n';
    if (file_bytes_ + lines.size() < max_journal_bytes) continue;
    put(std::exchange(lines, {}));
    begin_file();
  }
  if (!lines.empty()) put(lines);
}

void JournalWriter::begin_file() {
  const std::string path = stem_ + std::string(journal_suffix);
  if (std::exchange(file_, {})) {
    std::rename(path.c_str(), (stem_ + std::string(older_journal_suffix)).c_str());
  }
  file_ = create(path);
  file_bytes_ = 0;
  is_mid_line_ = false;
  put(to_line(preamble_) + '\n' + (joined_event_ ? to_line(*joined_event_) + '\n' : ""));
}

void JournalWriter::put(const std::string& lines) {
  const std::string text = is_mid_line_ ? '\n' + lines : lines;
  for (std::size_t done = 0; done < text.size();) {
    const ssize_t written = ::write(file_.get(), text.data() + done, text.size() - done);
    if (written < 0 && errno == EINTR) continue;
    if (written <= 0) throw_errno("cannot write " + stem_ + std::string(journal_suffix));
    done += written;
    file_bytes_ += written;
    is_mid_line_ = text[done - 1] != '\n';
  }
}

/// Other threads write the ring during the copy. An entry that is half written has no ticket, so a
/// reader skips it.
void JournalWriter::copy_ring() {
  const std::span<const std::byte> ring = flight_->bytes();
  if (::pwrite(ring_copy_.get(), ring.data(), ring.size(), 0) < 0) {
    throw_errno("cannot write " + stem_ + std::string(flight_suffix));
  }
}

}  // namespace regroup::trace
