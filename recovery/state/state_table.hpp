#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "recovery/protocol/messages.hpp"
#include "recovery/state/state_entry.hpp"

namespace regroup {

/// All of a member's protected state. Use it from the job's thread, except for report().
class StateTable {
 public:
  static constexpr std::size_t max_states = std::size_t{1} << 17;
  static constexpr std::size_t max_name_bytes = 200;

  /// `raise_damage` must throw StepAborted if take_damage() has anything to say.
  /// `before_release` runs when a state is let go, while it is still there.
  StateTable(bool checksums, std::function<void()> raise_damage,
             std::function<void()> before_release = {});
  ~StateTable();

  /// Each stays declared while the result, or a copy of it, lives. Throw UsageError.
  std::shared_ptr<StateEntry> add(StateEntry entry);
  std::shared_ptr<void> add_derived(std::string name, Buffer memory);

  /// Fixes the list of states.
  void close();

  /// Whether a state of a closed table has been let go. The caller's memory may then be gone.
  bool retired() const;

  const std::vector<std::shared_ptr<StateEntry>>& entries() const noexcept { return entries_; }
  /// Of a closed table.
  const std::vector<StateEntry*>& per_rank_entries() const noexcept { return per_rank_; }
  std::vector<protocol::StateDeclaration> declarations() const;

  /// The ranges that are not known to be bad.
  std::vector<protocol::Holding> holdings() const;

  // Layout. See StateEntry.

  void lay_out(const protocol::View& view, int self, int replicas);
  void settle();
  void drop_ranges();

  /// Gives every extent of the layout its first contents, from the program.
  void initialize();

  // A step.

  /// Saves, or puts back, the state that changes while a step computes. restore() returns whether
  /// all of its saved copies were good.
  void save();
  bool restore();

  /// Keeps the saved copies as they are now, so that put_back_saved() can undo a later save().
  void keep_saved();
  void put_back_saved();
  void forget_saved();

  /// Before a vote: verifies what is in the caller's memory, and names the first state that is not
  /// as its last update left it. Empty if all are. Shards are verified as they are updated.
  std::string verify_in_place();

  /// Gives up all that lies in the caller's memory, so that a repair or a load brings it again.
  void withdraw_in_place();

  /// Between these two, state may be written. What is left then is taken as right, but for what was
  /// bad before.
  void begin_update();
  void end_update(bool is_step);

  /// Takes all that lies in the caller's memory as right, even what was bad.
  void trust_in_place();

  /// Changes whenever this member's own state does; if not `with_saved`, only state that has no
  /// saved copy. Empty without checksums.
  std::optional<std::uint64_t> digest(bool with_saved = true);

  /// Takes derived memory as it is, and returns its digest if that has changed since the last
  /// publish.
  std::optional<std::uint64_t> adopt_derived();
  std::uint64_t derived_digest() const;

  /// Runs the hooks that write derived memory, and takes what they leave as right.
  void publish(const std::function<void()>& hooks);

  /// Waits for the streams of all state that lies on a device.
  void drain() const;

  // Damage.

  void verify_all();

  /// Notes memory that is known to be bad. Any thread.
  void report(ConstBuffer memory);

  /// Names what has turned bad since the last call. Empty if nothing has.
  std::string take_damage();
  void raise_damage() const { raise_damage_(); }

  /// The state with that name, derived ones included; by default the largest. Null if there is
  /// none.
  ReplicaRange* target(std::string_view name);

 private:
  struct Derived {
    std::string name;
    ReplicaRange piece;
  };

  void withdraw_derived();
  template <class Function>
  void for_each_derived(Function function) const;
  template <class Function>
  void for_each_piece(Function function) const;

  const bool checksums_;
  const std::function<void()> raise_damage_;
  const std::function<void()> before_release_;
  std::vector<std::shared_ptr<StateEntry>> entries_;
  std::vector<StateEntry*> per_rank_;
  std::unordered_map<std::string, std::weak_ptr<void>> names_;
  std::vector<std::weak_ptr<Derived>> derived_;

  std::mutex mutex_;
  std::vector<ConstBuffer> reported_;
};

}  // namespace regroup
