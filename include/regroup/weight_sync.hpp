#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "regroup/job.hpp"

// Publishes a trainer's parameters to inference ranks of another layout. See docs/weight-sync.md.
namespace regroup {

/// Indices along one axis, from `begin` up to but not including `end`.
struct IndexRange {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  bool operator==(const IndexRange&) const = default;
};

/// The ranges that `rank` of `ranks` holds of an axis that is made of `sections`. Each section is
/// split separately: a plain tensor has one, and a fused one has several, such as {q, k, v}. If a
/// section does not divide evenly, the first ranks get one index more. Throws UsageError for a
/// negative size or a rank that does not exist.
REGROUP_API std::vector<IndexRange> split_evenly(const std::vector<std::int64_t>& sections,
                                                 Rank rank, int ranks);

/// This rank's part of a named tensor.
struct Weight {
  std::string name;
  Buffer data;                      ///< The part, in row-major order.
  std::vector<std::int64_t> shape;  ///< Of the whole tensor.
  int axis = 0;
  /// The ranges of `axis` that `data` holds, one after another. With none, it holds the whole
  /// tensor, and publish() refuses it if senders differ in it. If any sender's copy will do, as
  /// with batch statistics, give one range over the whole axis.
  std::vector<IndexRange> ranges = {};
  int chunk = 0;  ///< A sender's virtual pipeline stage.
};

struct SyncOptions {
  /// Where receivers find the trainer: HOST:PORT, or a comma list of them on several of its hosts.
  std::string address = "127.0.0.1:29600";
  /// Must be the same on both sides, and is required for any address but loopback. By default, the
  /// key from REGROUP_JOB_KEY or REGROUP_JOB_KEY_FILE.
  std::optional<std::string> key = {};
  std::optional<Transport> transport = {};  ///< By default, that of REGROUP_TRANSPORT.
  /// A receiver gives up on a sender that is silent for this long. A sender stops keeping an old
  /// version for a receiver that is silent for this long.
  Duration timeout = std::chrono::seconds(5);

  // For senders.
  int copies = 2;  ///< How many of the ranks that have a bucket keep it for receivers.

  // For receivers.
  /// Two names match if they differ only in these prefixes.
  std::vector<std::string> prefixes = {"module.", "model.", "_orig_mod."};
  int first_layer = 0;  ///< The number, in the whole model, of this pipeline stage's layer 0.
  /// Called during a transfer with the bytes verified so far, on the thread that called fetch() or
  /// update().
  std::function<void(std::uint64_t done, std::uint64_t total)> progress = {};
};

/// A training rank's side of weight sync. It copies each version and serves the copy from
/// background threads. So training never waits for a receiver, and a receiver that starts late gets
/// the last version. Use it from one thread.
class REGROUP_API WeightSender {
 public:
  /// Does not communicate, so a replacement worker constructs its sender just as the initial
  /// members did. Set the mesh first. The weights' memory is read only inside publish(). Throws
  /// UsageError, listing every weight that is wrong.
  WeightSender(Job& job, std::vector<Weight> weights, const SyncOptions& options = {});

  /// For a model that is spread over `group`. `place` gives this member's pp and ep coordinates.
  WeightSender(Group group, const Coordinates& place, std::vector<Weight> weights,
               const SyncOptions& options = {});

  WeightSender(WeightSender&& other) noexcept;
  WeightSender& operator=(WeightSender&& other) noexcept;
  ~WeightSender();

  /// Offers what the weights now hold as `version`. It is a collective, and idempotent: call it
  /// from Job::on_publish() or Job::once(). The last call counts, even if its number is lower.
  ///
  /// Throws as an operation does. A UsageError lists every name on which the ranks conflict.
  void publish(std::int64_t version);

  /// Waits for at most `patience` until `count` receivers have switched to the last version.
  /// Returns how many have, the same on every rank. It is a collective, and throws as an operation
  /// does. A receiver that was destroyed after its switch counts, but a receiver that has died does
  /// not.
  int await_receivers(int count, Duration patience);

  /// Call it if the weights have moved. `data` has a buffer for each weight, in order, with the
  /// same type and count as before.
  void rebind(std::span<const Buffer> data);

 private:
  class REGROUP_LOCAL Impl;
  std::unique_ptr<Impl> impl_;
};

/// An inference rank's side of weight sync. It is not a member of the training job, and may start
/// before or after that job. Any thread may use it. Calls other than version() run one at a time.
class REGROUP_API WeightReceiver {
 public:
  /// Replaces each value with its maximum over the ranks of a replica, as an all_reduce does.
  using Agree = std::function<void(std::span<std::int64_t> values)>;

  /// Waits for nothing. The weights' memory is written only inside update(). Throws UsageError,
  /// listing every weight that is wrong.
  explicit WeightReceiver(std::vector<Weight> weights, const SyncOptions& options = {});

  WeightReceiver(WeightReceiver&& other) noexcept;
  WeightReceiver& operator=(WeightReceiver&& other) noexcept;
  ~WeightReceiver();

  /// The version that the weights hold. Empty until the first switch.
  std::optional<std::int64_t> version() const;

  /// Switches all weights to the trainer's last version and returns true, or else leaves them
  /// untouched. Waits up to `patience` for a new version, but finishes a transfer that has begun.
  /// If fetch() has already brought a version, switches to that one at once.
  ///
  /// Throws UsageError if the trainer has another key. Also throws it, before anything is
  /// transferred, if the trainer lacks a weight, has several that match it, or has it with another
  /// shape or type. The message lists all such weights.
  bool update(Duration patience);

  /// The same for all ranks of a replica at once: either all end on one version, or none switches.
  /// All return the same value. If `agree` throws, this rank has not switched although others may
  /// have, and the next call brings them to one version.
  bool update(Duration patience, const Agree& agree);
  bool update(Duration patience, const Group& replica);

  /// Transfers a new version without switching to it, so inference can go on meanwhile. Returns the
  /// version that now waits for update(), if any.
  std::optional<std::int64_t> fetch(Duration patience);

  /// Like WeightSender::rebind(). The new memory must hold the same values as the old.
  void rebind(std::span<const Buffer> data);

 private:
  class REGROUP_LOCAL Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace regroup
