#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "regroup/checkpoint.hpp"
#include "regroup/errors.hpp"
#include "regroup/group.hpp"
#include "regroup/mesh.hpp"
#include "regroup/options.hpp"
#include "regroup/state.hpp"
#include "regroup/step.hpp"

namespace regroup {

namespace detail {
class StepChecks;
}

/// What a recovery did.
struct Recovery {
  Fault fault;
  Generation generation = 0;  ///< The new generation.
  int previous_world_size = 0;
  int world_size = 0;
  std::int64_t step = 0;             ///< The last committed step.
  bool rolled_back = false;          ///< The job has gone back to a checkpoint.
  std::uint64_t bytes_received = 0;  ///< The state that this member has received from its peers.
  Duration duration{};
};

/// An operation on the job's key-value store. Each but `erase` and `list` gives the key's value
/// after the operation.
enum class StoreOp : std::uint8_t {
  get,
  set,
  append,
  add,          ///< Adds one decimal number to another. A missing key counts as 0.
  compare_set,  ///< Sets the key if its value is the expected one. A missing key counts as empty.
  erase,        ///< Gives the value that the key had.
  list,         ///< Gives all keys that begin with the given one, each followed by a zero byte.
};

/// What a run with a plan does next.
struct Next {
  enum class Kind : std::uint8_t { step, section, end };

  Kind kind = Kind::step;
  /// With `end`: what Job::step() and Job::sections() were after the run's last step or section. A
  /// member that joins later cannot know that, so keep both in protected state.
  std::int64_t step = 0;
  std::int64_t sections = 0;
};

/// This process's membership of a job.
///
/// Every member runs the same program: it joins, declares its mesh, groups and state, and then runs
/// steps. A member that joins late does the same, and gets the state from its peers. Use a Job from
/// one thread, the training thread, except where a function says otherwise. Any function that
/// blocks may throw Terminated.
class REGROUP_API Job {
 public:
  /// Blocks until this process has a rank. A spare waits here, and gets Terminated with exit status
  /// 0 if the job never needs it.
  static Job join(const Options& options = Options::from_environment());

  Job(Job&& other) noexcept;
  Job& operator=(Job&& other) noexcept;

  /// Waits for the other ranks to finish too, for at most the operation timeout. While an exception
  /// unwinds the stack, the destructor acts as fail() instead. So does the destructor of the first
  /// Registration of state that the unwinding reaches.
  ~Job();

  /// Leaves the job because of an error, once the state that this member holds is safe. If the
  /// error was thrown from a body, the job goes on without this member. If the error then recurs in
  /// the same step on another rank, or if it came between calls, the job saves and stops.
  /// Afterwards the Job can only be destroyed or assigned to.
  void fail(std::string_view reason) noexcept;

  /// Leaves without handing state over, which the other members take for a death. Afterwards the
  /// Job can only be destroyed or assigned to.
  void abandon() noexcept;

  const Options& options() const noexcept;
  MemberId member() const noexcept;

  // These change in a recovery.
  Generation generation() const noexcept;
  Rank rank() const noexcept;
  int world_size() const noexcept;
  Mesh mesh() const;

  /// The number of committed steps, and of the microbatches in them. A member that resumes or joins
  /// late learns them inside run().
  std::int64_t step() const noexcept;
  std::int64_t consumed_microbatches() const noexcept;
  /// The number of sections that have committed since the last step. The end of a run is one.
  std::int64_t sections() const noexcept;

  /// Whether the job is past this member's latest call of run() or once(), as when it has joined
  /// late or resumed. The program then repeats what the other members did long ago. Once the member
  /// has caught up, the job undoes those writes to protected state, but not any writes to files.
  bool catching_up() const noexcept;

  // Groups. Declaring one sends nothing.

  /// A member keeps its tp, pp and ep coordinates for life. Set the mesh before declaring state.
  void set_mesh(const MeshShape& shape);

  Group world();

  /// This member's group of the mesh, such as "dp" or "tp-pp".
  Group group(std::string_view name);

  /// A group of these world ranks, in this order. Every member declares the same lists in the same
  /// order. The list means rank numbers, not processes. After a resize the group consists of the
  /// members that then have those ranks, and ranks past the new world size are left out.
  Group group(std::vector<Rank> ranks);
  Group group(std::initializer_list<Rank> ranks) { return group(std::vector<Rank>(ranks)); }

  /// Like group(ranks), but only the listed ranks declare it, and in no particular order.
  Group local_group(std::vector<Rank> ranks);

  /// A group that always has the ranks of `group`, and whose operations are matched apart from that
  /// group's. Every call for one group gives the same duplicate. Any thread.
  Group duplicate(const Group& group);

  // State. Declare it before the first step, under names that are unique in this member. A state's
  // group must be a group of the mesh that spans all its copies: "world", "dp-cp", "expert_dp", or
  // "dp" if cp is 1.

  Registration protect(std::string name, Buffer memory, Protection protection, const Group& group);
  ShardedState shard(std::string name, ShardedSpec spec, const Group& group);

  /// For state whose size changes. The state starts in `memory`. If `memory` is empty, the job also
  /// resumes from a checkpoint that lacks the state. It cannot be Protection::derived.
  ResizableState protect_resizable(std::string name, Buffer memory, ResizableState::Resize resize,
                                   Protection protection, const Group& group);

  /// Call it before the first step, or from an after_restore() hook of every member.
  void set_batching(Batching batching);

  /// Says that the program has work for at most that many ranks, as when each needs a microbatch.
  /// A larger job shrinks at once, and the surplus members stand by as spares. If that happens in a
  /// step, this call throws StepAborted, for run() to handle.
  void limit_world_size(int ranks);

  /// Declares a setting that all members with the same tp, pp and ep coordinates must share. A
  /// newcomer with another value is refused.
  void require_same(std::string_view name, std::string value);

  /// Says that the program runs at any world size from `least` to `most`, but only at the size that
  /// it started with, and that it has an on_reshard() hook. To shrink or grow, `regroup run` then
  /// starts all workers again, from a checkpoint. Call it before the first step. A later call may
  /// change `least`, and `least` above `most` rules such a restart out.
  void allow_resize_by_restart(int least, int most);

  /// Lets the rest of a body communicate after Step::commit(), as ZeRO's update does. A fault there
  /// leaves the state between two steps, so the job then goes back to its newest checkpoint.
  void allow_communication_in_updates();

  /// Makes a job that has no checkpoint begin after `step`, for a program that has loaded its state
  /// from elsewhere. Call it before the first step.
  void start_after(std::int64_t step);

  // Hooks. They run in the order in which they were added.

  /// Runs before sharded state is initialised, in a job that starts with no checkpoint. It may
  /// communicate, and runs again if a fault comes before the first step has committed.
  Registration on_start(std::function<void()> hook);

  /// Lets the job load a checkpoint that was saved with another tp size. The hook is called for
  /// each replicated or rewound state that is split by tp, and returns this member's values of it,
  /// in host memory that stays valid until the next call. It may not communicate. If it throws
  /// UsageError, the job ends with that message. A job has one such hook.
  using Reshard = std::function<ConstBuffer(const Checkpoint& checkpoint, const std::string& name)>;
  Registration on_reshard(Reshard hook);

  /// Derives other data from protected state, as by gathering parameters. Runs before the first
  /// step, after each step and after each recovery. It may communicate, and must be idempotent.
  Registration on_publish(std::function<void()> hook);

  /// For a program that keeps state in objects of its own, and copies them to and from protected
  /// memory. Neither hook may communicate.
  ///
  /// after_update() runs as the last part of a step's or a section's update, and when a call of
  /// run() or once() adopts what the program has written since the last one. after_restore() runs
  /// when the job has rewritten protected memory: from a peer, a checkpoint, or its saved copy.
  Registration after_update(std::function<void()> hook);
  Registration after_restore(std::function<void()> hook);

  /// These hooks run when a recovery begins and when it is complete. They may not communicate.
  Registration before_recovery(std::function<void(const Fault&)> hook);
  Registration after_recovery(std::function<void(const Recovery&)> hook);

  /// Runs on a thread of the library's when this member is about to be evicted as hung. What the
  /// hook returns within half a second is saved with the stack of the training thread.
  Registration on_hang(std::function<std::string()> hook);

  // Start-up work outside once(), for a library that replays it to members that join later.

  /// Keeps a result of start-up work for the whole job. The first value for a key stays. Key and
  /// value are UTF-8 text, and a member's entries take 48 MiB at most.
  void remember(std::string key, std::string value);

  /// The value that any member has remembered for `key`, as of this member's join or its last
  /// recovery.
  std::optional<std::string> recall(const std::string& key) const;

  /// Like recover(), but before the first step it waits for replacements and never shrinks.
  Recovery recover_at_full_size();

  /// Says that this member's state lacks the result of some start-up work. A job with no checkpoint
  /// then takes its first state from another member, and begins anew or ends if there is none.
  void missed_start_up() noexcept;

  // Steps. Between two calls the program may write protected state, on every rank alike. A member
  // that joins later skips calls, and gets the state in the call that the job is in.

  /// Calls `body` until step `last_step` has committed. After a fault it recovers and calls again.
  /// Any other exception from `body` passes to the caller. Before the commit point, such an
  /// exception aborts the step on every rank. After the commit point, this member's state is torn
  /// between two steps, and the member has left the job.
  void run(std::int64_t last_step, const std::function<void(Step&)>& body);

  /// A run for a loop that decides as it goes when to evaluate, save or stop. Before each attempt,
  /// `plan` says whether `body` runs as a step, or as a section like that of once(). It must decide
  /// from protected state alone, and change nothing. A member that joins late, a resume and a
  /// roll-back then all go on at the right place.
  void run(const std::function<Next()>& plan, const std::function<void(Step&)>& body);

  /// Runs work that is not a step, such as start-up, evaluation or saving, until it has succeeded
  /// on every rank of one generation. A member that joins later skips it and gets false.
  bool once(const std::function<void()>& body);

  /// Marks work that may keep other ranks waiting past the operation timeout, such as evaluation.
  /// While the result lives, but for `limit` at most, no operation in the job times out, and this
  /// member is not taken for hung. Phases may overlap. Any thread.
  Registration long_phase(std::string name, Duration limit);

  /// Adds a value, such as the loss, to the run folder's journal. The value belongs to the step
  /// under way, and is dropped if that step is redone. A job has at most 64 names, of 200 bytes
  /// each. Any thread.
  void log_scalar(std::string_view name, double value);

  /// Agrees on a new generation with the other survivors, and repairs state. Only a program that
  /// uses groups outside run() and once() calls this, after StepAborted. Ranks may then be at
  /// different operations, so they must first agree where to go on.
  Recovery recover();

  /// Throws what an operation would, if a fault has ended the generation. Any thread.
  void check() const;

  /// Does one atomic operation on a key-value store that all members share, and that outlives any
  /// one of them. It is not protected state: no abort undoes a write, and no checkpoint holds one.
  /// A key has 4 KiB at most, and all keys and values 16 MiB. Blocks for a round trip to the
  /// coordinator. Any thread.
  std::optional<std::string> store(StoreOp op, std::string key, std::string value = {},
                                   std::string expected = {});

  /// Aborts the current step on every rank; waiting operations throw StepAborted. Any thread.
  void abort(std::string_view reason);

  /// Like abort(), for a mistake that every replacement would repeat: the job does not go on. The
  /// ranks save what they have committed, and all get Terminated.
  void request_stop(std::string_view reason);

  /// Like request_stop(), for use between two calls. This member takes part in the saving, and
  /// throws Terminated.
  [[noreturn]] void stop(std::string_view reason);

  /// Reports a precision error: every rank goes back to the newest checkpoint of `step` or earlier,
  /// and later checkpoints are revoked. Throws StepAborted, for run() to handle.
  [[noreturn]] void roll_back(std::int64_t step, std::string_view reason);

  /// Likewise, and from then on the job skips every step that has one of the `bad` microbatches.
  [[noreturn]] void roll_back(std::int64_t step, std::string_view reason, MicrobatchRange bad);

  /// The committed steps that were skipped, in order. Checkpoints keep the latest 4,096 stretches.
  std::vector<std::int64_t> skipped_steps() const;

  /// For Regroup's optimizers and bindings. It is not part of the API.
  detail::StepChecks& checks() noexcept;

  /// Reports memory that the application knows to be bad, and aborts the step. Protected state in
  /// that memory is rewritten from a good copy. Any thread.
  void report_damage(ConstBuffer memory, std::string_view reason);

  /// Asks to hand this rank over at the next step boundary, where run() throws Terminated. If the
  /// job cannot go on without this member, or if all members ask, the job saves and stops. Any
  /// thread, or a signal handler.
  void request_leave() noexcept;

  /// Installs the signal handlers that Options::handle_signals describes. Call it again after the
  /// program has installed a handler of its own.
  void handle_signals();

 private:
  class REGROUP_LOCAL Impl;
  explicit Job(std::unique_ptr<Impl> impl) noexcept;
  std::unique_ptr<Impl> impl_;
};

}  // namespace regroup
