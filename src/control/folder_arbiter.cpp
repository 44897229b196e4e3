#include "control/folder_arbiter.hpp"

#include <fmt/core.h>

#include <sstream>

#include "base/posix.hpp"
#include "base/units.hpp"
#include "checkpoint/claim.hpp"
#include "control/wire.hpp"

namespace regroup {

FolderArbiter::FolderArbiter(std::filesystem::path root, std::string master)
    : root_(std::move(root)), master_(std::move(master)), log_(root_, "charter") {}

/// A call into a file system whose server is away never returns, so it gets a thread that can be
/// left behind. `work` must own what it uses.
template <class Result>
Result FolderArbiter::within(Duration patience, std::function<Result()> work) {
  const Clock::time_point deadline = Clock::now() + patience;
  const auto await_call = [&] {
    if (call_.valid() && call_.wait_until(deadline) != std::future_status::ready) {
      throw std::runtime_error(quote(root_.string()) + " does not answer");
    }
  };
  await_call();
  const auto task = std::make_shared<std::packaged_task<Result()>>(std::move(work));
  const auto done = std::make_shared<std::promise<void>>();
  std::future<Result> result = task->get_future();
  call_ = done->get_future();
  start_thread("regroup-folder", [task, done] {
    (*task)();
    done->set_value();
  }).detach();
  await_call();
  return result.get();
}

/// A record that cannot be understood, as one of another release, is of no job.
FolderArbiter::Entry FolderArbiter::read() {
  const auto latest = within<checkpoint::RecordLog::Record>(checkpoint::Claim::lapse,
                                                            [log = log_] { return log.latest(); });
  const auto revision = static_cast<std::int64_t>(latest.number);
  Entry entry{Record{.revision = revision}};
  std::istringstream lines(latest.text);
  std::string charter;
  try {
    (lines >> entry.record.lineage >> entry.record.is_over).ignore();
    std::getline(std::getline(std::getline(lines, entry.door), entry.master), charter);
    entry.record.charter = wire::decode_charter(charter);
    if (!entry.door.empty()) wire::check_door(entry.door);
    return entry;
  } catch (const wire::Malformed&) {
    return {Record{.revision = revision, .is_over = true}};
  }
}

/// As the record after `entry`'s revision.
bool FolderArbiter::write(const Entry& entry) {
  const Record& record = entry.record;
  std::string text = fmt::format("{} {:d}\n{}\n{}\n{}\n", record.lineage, record.is_over,
                                 entry.door, entry.master, wire::encode(record.charter));
  return within<bool>(checkpoint::Claim::lapse,
                      [log = log_, last = record.revision, text = std::move(text)] {
                        return log.append(last, text);
                      });
}

/// Changes the latest record while it is of the own term. `change` says whether it had to.
bool FolderArbiter::rewrite(const std::function<bool(Entry&)>& change) {
  while (true) {
    Entry entry = read();
    if (entry.record.lineage != own_.record.lineage ||
        entry.record.charter.term != own_.record.charter.term) {
      return false;
    }
    if (!change(entry) || write(entry)) return true;
  }
}

bool FolderArbiter::has_living_job() {
  const Entry entry = read();
  if (entry.record.is_over || entry.master != master_) return false;
  // Its coordinator may be the very one that was lost, but its members renew the claim.
  return within<bool>(2 * checkpoint::Claim::lapse, [root = root_, job = entry.record.lineage] {
    return checkpoint::Claim(root, job, [] {}).is_kept();
  });
}

bool FolderArbiter::found(Lineage launch, const std::string& door) {
  // The members have made the folder. A coordinator that does not see it is not on their storage.
  const bool is_claimed = within<bool>(3 * checkpoint::Claim::lapse, [root = root_, launch] {
    return is_directory(root) && !checkpoint::Claim(root, launch, [] {}).acquire();
  });
  if (!is_claimed) return false;
  own_ = {Record{.lineage = launch, .revision = read().record.revision}, door, master_};
  return write(own_);
}

std::optional<Arbiter::Office> FolderArbiter::office() {
  const auto [record, door, master] = read();
  if (std::exchange(seen_, record.revision) != record.revision) seen_at_ = Clock::now();
  if (record.is_over || door.empty() || Clock::now() > seen_at_ + checkpoint::Claim::lapse) {
    vacant_ = record.revision;
    return std::nullopt;
  }
  return Office{door, record.charter.term, record.lineage, record.revision, master == master_};
}

std::optional<Arbiter::Record> FolderArbiter::record() { return read().record; }

std::optional<protocol::Charter> FolderArbiter::campaign(const std::optional<Record>& last,
                                                         const std::string& door) {
  Entry entry = read();
  if (!last || last->revision != vacant_ || entry.record.revision != vacant_) return std::nullopt;
  ++entry.record.charter.term;
  entry.door = door;
  if (!write(entry)) return std::nullopt;
  own_ = entry;
  return entry.record.charter;
}

bool FolderArbiter::renew() {
  return rewrite([&](Entry& entry) {
    entry.door = own_.door;
    return true;
  });
}

bool FolderArbiter::amend(const protocol::Charter& charter) {
  return rewrite(
      [&](Entry& entry) { return std::exchange(entry.record.charter, charter) != charter; });
}

bool FolderArbiter::stand_aside() {
  return rewrite([](Entry& entry) { return !std::exchange(entry.door, {}).empty(); });
}

void FolderArbiter::resign(bool job_is_over) {
  rewrite([&](Entry& entry) {
    entry.door.clear();
    entry.record.is_over = job_is_over;
    return true;
  });
}

}  // namespace regroup
