#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "recovery/protocol/messages.hpp"
#include "recovery/state/device_checksums.hpp"
#include "recovery/state/state_entry.hpp"

namespace regroup {

/// All of a member's protected state, and the operations that the job applies to all of it at once.
/// Use it from the job's thread, except for report().
///
/// Besides the declared states it has the *derived* memory (Protection::derived). That is only
/// checksummed: it is never copied or saved, since the publish hooks can write it again.
class StateTable {
 public:
  static constexpr std::size_t max_states = std::size_t{1} << 17;
  static constexpr std::size_t max_name_bytes = 200;

  /// `raise_damage` must call take_damage(), and throw StepAborted if the result is not empty.
  /// `before_release` runs when the caller drops a state's handle, while the state is still there.
  StateTable(bool checksums, std::function<void()> raise_damage,
             std::function<void()> before_release = {});
  ~StateTable();

  /// The state stays declared while the result, or a copy of it, lives. Both throw UsageError if
  /// the declaration is invalid.
  std::shared_ptr<StateEntry> add(StateEntry entry);
  std::shared_ptr<void> add_derived(std::string name, Buffer memory);

  /// Freezes the list of states. From now on, a state's index in entries() identifies it to other
  /// members.
  void close();

  /// Whether the caller has dropped a state since the list was frozen. The state's memory may then
  /// be gone.
  bool retired() const;

  const std::vector<std::shared_ptr<StateEntry>>& entries() const noexcept { return entries_; }
  /// Empty until the list is frozen.
  const std::vector<StateEntry*>& per_rank_entries() const noexcept { return per_rank_; }
  std::vector<protocol::StateDeclaration> declarations() const;

  /// The ranges of good blocks, for this member's report to the planner.
  std::vector<protocol::Holding> holdings() const;

  // Layout.

  /// These call the function of the same name of every StateEntry.
  void lay_out(const protocol::View& view, int self, int replicas);
  void settle();

  /// Discards every replica range, so that this member holds nothing and wants nothing.
  void drop_ranges();

  /// Creates every replica range of the layout, with the initial values that the program gives.
  void initialize();

  // A step.

  /// Copies each saved copy of rewound and per-rank state back into the caller's memory, unless it
  /// is damaged. Returns whether all of the saved copies were good.
  bool restore();

  /// keep_saved() duplicates the saved copies, so that put_back_saved() can undo a later
  /// end_update(). forget_saved() discards the duplicates.
  void keep_saved();
  void put_back_saved();
  void forget_saved();

  /// Memory of the program's that has changed since its last update or publish.
  struct Change {
    std::string name;  ///< Empty if nothing has changed.
    const ReplicaRange* replica = nullptr;
    std::uint64_t blocks = 0;  ///< How many have changed, in all states together.
  };

  /// Called before a vote. Verifies replicated state and derived memory, and returns the first
  /// change. Shards are not verified here, but while they are updated.
  Change verify_in_place();

  /// The same in two halves, between which the caller must drain(). So a vote waits only once for
  /// the device.
  void start_verifying();
  Change finish_verifying();

  /// Marks as out of date all replicated state and all shards in external storage, which the
  /// program could have written. A repair, or the load of a checkpoint, then fills them again.
  void mark_in_place_stale();

  /// State may be written between these two calls. end_update() computes new checksums of
  /// replicated state, unless it was already damaged, and saves a copy of rewound and per-rank
  /// state. After a step it does not wait for the device, unless that may be writing host memory.
  void begin_update();
  void end_update(bool is_step);

  /// Accepts the present values of all replicated state, even where it was damaged.
  void trust_in_place();

  /// A digest of this member's own replica range of each state. Unless `with_saved`, it leaves out
  /// rewound and per-rank state. Empty without checksums.
  std::optional<std::uint64_t> digest(bool with_saved = true);

  /// Accepts the present values of derived memory that is not damaged. Returns the new
  /// derived_digest() if the values have changed.
  std::optional<std::uint64_t> adopt_derived();
  std::uint64_t derived_digest() const;

  /// Runs `hooks`, which write derived memory, and then computes that memory's checksums. On a
  /// device that follows the work on the memory's stream, and nothing waits for it.
  ///
  /// If `hooks` leaves operations under way, such as a gather that is to overlap the next forward
  /// pass, it returns how to wait for them. The memory's streams then do not, until the table's
  /// next use of derived memory.
  void publish(const std::function<DeviceChecksums::Order()>& hooks);

  /// The streams of all state that lies on a CUDA device. drain() waits for them.
  std::vector<CudaStream> streams() const;
  void drain() const;

  /// Whether some state lies in host memory that work on a device can write.
  bool has_pinned_memory() const noexcept { return has_pinned_memory_; }

  // Damage.

  /// Checks every replica range and all derived memory against their checksums.
  void verify_all();

  /// Notes memory that is known to be damaged, for the next take_damage(). Any thread.
  void report(ConstBuffer memory);

  /// Describes the damage found since the last call, for a fault's evidence. Empty if there is
  /// none.
  std::string take_damage();
  void raise_damage() const { raise_damage_(); }

  /// For fault injection: this member's own replica range of the state or derived memory with that
  /// name or, if `name` is empty, of the largest state. Null if there is none.
  ReplicaRange* target(std::string_view name);
  /// The same for a random `number`: the largest state in half of the cases, and otherwise any.
  ReplicaRange* any_target(std::uint64_t number);

 private:
  struct Derived {
    std::string name;
    ReplicaRange replica;
  };

  /// An update is about to rewrite shards. If `on_device`, the first such call compares all shards
  /// on the device, and end_update() stores their new checksums. Otherwise the caller will do both
  /// for itself, so the checksums of what the update has written so far are stored now.
  void check_shards_on_device(bool on_device);

  DeviceChecksums::Ranges shards_on_device() const;
  DeviceChecksums::Ranges take_compared_shards();

  template <class Function>
  void for_each_in_place(Function function) const;
  void save();
  void mark_derived_stale();
  template <class Function>
  void for_each_derived(Function function) const;
  template <class Function>
  void for_each_replica(Function function) const;

  const bool checksums_;
  const std::function<void()> raise_damage_;
  const std::function<void()> before_release_;
  std::vector<std::shared_ptr<StateEntry>> entries_;
  std::vector<StateEntry*> per_rank_;
  std::unordered_map<std::string, std::weak_ptr<void>> names_;  // To refuse a duplicate name.
  std::vector<std::weak_ptr<Derived>> derived_;

  bool has_pinned_memory_ = false;
  DeviceChecksums before_vote_;
  DeviceChecksums before_update_;
  DeviceChecksums after_update_;
  mutable DeviceChecksums after_publish_;
  bool has_started_verifying_ = false;
  bool has_compared_shards_ = false;  // `before_update_` has run, and `after_update_` has not.

  std::mutex mutex_;  // Guards `reported_`. No other lock is taken under it.
  std::vector<ConstBuffer> reported_;
};

}  // namespace regroup
