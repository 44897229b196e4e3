#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "recovery/control/client.hpp"
#include "recovery/control/launcher_ipc.hpp"
#include "recovery/control/service.hpp"
#include "recovery/job/copy_checker.hpp"
#include "recovery/job/hook_list.hpp"
#include "recovery/job/leave_signals.hpp"
#include "recovery/job/long_phases.hpp"
#include "recovery/job/stack_dumper.hpp"
#include "recovery/job/step_timer.hpp"
#include "recovery/job/step_watch.hpp"
#include "recovery/protocol/member/member.hpp"
#include "recovery/state/checkpointer.hpp"
#include "recovery/state/state_table.hpp"
#include "regroup/job.hpp"
#include "src/collective/comm_context.hpp"
#include "src/device/health.hpp"
#include "src/failpoint/injection.hpp"
#include "src/trace/journal.hpp"

namespace regroup {

struct detail::StepState {
  std::int64_t number = 0;
  int global_microbatches = 0;
  std::uint64_t seed = 0;
  std::vector<MicrobatchId> microbatches;
  std::function<void()> commit;
  std::vector<std::function<void()>> updates;
  std::vector<std::function<void()>> commits;
  bool committed = false;
};

/// A member: the driver of a protocol::MemberMachine, which decides what it does next. Its
/// functions are spread over one file for each stage of its life.
class Job::Impl {
 public:
  // join.cpp
  explicit Impl(Options options);
  ~Impl();
  void join();
  void handle_signals() { signals_.install(); }

  // exits.cpp
  void finish() noexcept;
  void fail(std::string_view why) noexcept;

  // declare.cpp
  void set_mesh(const MeshShape& shape);
  Group group(std::string_view name) { return comm_.group(GroupRule::parse(name)); }
  Group group(std::vector<Rank> ranks);
  std::shared_ptr<StateEntry> declare(StateEntry entry, const Group& group);
  Registration declare_derived(std::string name, Buffer memory);
  void set_batching(Batching batching);
  void limit_world_size(int ranks);
  void require_same(std::string_view name, std::string value);
  void require_unsealed(const char* what) const;
  void remember(std::string key, std::string value);
  std::optional<std::string> recall(const std::string& key) const;
  void missed_start_up() noexcept { missed_start_up_ = true; }

  // drive.cpp
  void run(std::int64_t last_step, const std::function<void(Step&)>& body);
  bool once(const std::function<void()>& body);
  Recovery recover(bool at_full_size);
  void request_stop(std::string_view reason);
  [[noreturn]] void stop(std::string_view reason);
  void abort(Cause cause, std::string_view reason);
  [[noreturn]] void roll_back(std::int64_t step, std::string_view reason);

  // damage.cpp
  void report_damage(ConstBuffer memory, std::string_view reason);

  const Options& options() const noexcept { return options_; }
  MemberId member() const noexcept { return member_; }
  Generation generation() const noexcept { return generation_; }
  Rank rank() const noexcept { return rank_; }
  const Mesh& mesh() const noexcept { return mesh_; }
  std::int64_t step() const noexcept { return machine_.position().step; }
  bool catching_up() const noexcept { return machine_.is_behind(); }
  std::int64_t consumed() const noexcept { return counters_.consumed; }
  void request_leave() noexcept { leaving_ = true; }
  trace::Journal& journal() noexcept { return journal_; }
  Registration long_phase(std::string name, Duration limit) {
    if (stack_dumper_.follows_this_thread()) return long_phases_.begin(std::move(name), limit);
    return long_phases_.begin_aside(std::move(name), limit, committed_step_);
  }
  StackDumper& stack_dumper() noexcept { return stack_dumper_; }

  HookList<> on_start;
  HookList<> on_publish;
  HookList<> after_update;
  HookList<> after_restore;
  HookList<const Fault&> before_recovery;
  HookList<const Recovery&> after_recovery;

 private:
  static constexpr std::size_t max_reason_bytes = 1000;
  static constexpr const char* in_an_update = "in an update";

  using Position = protocol::Position;
  using Task = protocol::MemberMachine::Task;
  using Lifecycle = protocol::MemberMachine::Lifecycle;
  using Kind = protocol::MemberMachine::Transaction::Kind;
  using Body = std::function<void(Step&)>;

  /// One attempt at a transaction, from the start of its body until it is published or discarded.
  struct Attempt {
    std::optional<Kind> kind;
    bool has_state = false;  ///< Its vote covers protected state.
    detail::StepState step = {};
    std::size_t next_update = 0;
    std::exception_ptr commit_failure = nullptr;  ///< What Step::commit() has thrown.
    // From the vote.
    bool compare_next = false;
    bool follows_writes = false;
    bool is_unsaved = false;
  };

  /// From a member's first report until it trains again, however many generations that takes.
  struct RecoveryUnderWay {
    Recovery result;
    std::chrono::steady_clock::time_point began = std::chrono::steady_clock::now();
    bool is_explained = false;  ///< `result` has the fault as the coordinator sees it.
  };

  struct Loaded {
    checkpoint::Id id;
    Position position;
  };

  /// While it lives, this thread's operations throw UsageError.
  class NoOperations {
   public:
    NoOperations(CommContext& gate, const char* where) noexcept : comm_(gate) {
      comm_.forbid(where);
    }
    NoOperations(const NoOperations&) = delete;
    NoOperations& operator=(const NoOperations&) = delete;
    ~NoOperations() { comm_.forbid(nullptr); }

   private:
    CommContext& comm_;
  };

  /// Sets a flag while it lives.
  class Busy {
   public:
    explicit Busy(std::atomic<bool>& flag) noexcept : flag_(flag) { flag_ = true; }
    Busy(const Busy&) = delete;
    Busy& operator=(const Busy&) = delete;
    ~Busy() { flag_ = false; }

   private:
    std::atomic<bool>& flag_;
  };

  /// While it lives the training thread has custody of the state, but for where it gives that up.
  class Custody {
   public:
    explicit Custody(Impl& job) : job_(job) { job_.take_custody(); }
    Custody(const Custody&) = delete;
    Custody& operator=(const Custody&) = delete;
    ~Custody() { job_.release_custody(); }

   private:
    Impl& job_;
  };

  /// The job's own protected state.
  struct Counters {
    std::int64_t consumed = 0;
    /// Only in a checkpoint whose name has no stage: the sections since its step.
    std::int64_t section = 0;
  };

  // join.cpp
  Address find_coordinator();
  protocol::Heartbeat pulse();
  bool has_timed_out() const;
  void await_rank();
  std::optional<protocol::CoordinatorMessage> await_order();
  void open_checkpointer(const std::filesystem::path& folder);
  void tell_launcher();
  void warn_of_host_loss_risk();
  void install(const protocol::View& view);
  void introduce(const protocol::PeerList& peer_list);
  void accept(const protocol::Offer& offer);
  void reach(Point point, std::string_view group = {}, std::string_view operation = {});
  std::function<void(std::string_view, std::string_view)> midway_hook();
  bool leaving() const noexcept { return leaving_ || signals_.received(); }

  // declare.cpp
  void seal();
  bool retired() const {
    return declaration_.complete &&
           (table_.retired() || (!is_failing_ && on_publish.any_dropped()));
  }

  // drive.cpp
  Custody begin_call(const char* name);
  void abandon_call(const std::string& why);
  bool retries_for_memory();
  void drive(const Body& body);
  void attempt_task(const Body& body);
  void perform_task(const Body& body);
  void interrupt(const StepAborted& aborted);
  void note_position();
  void halt(std::string why);
  void run_update(const std::function<void()>& work);
  void run_hooks(const char* where, const std::function<void()>& hooks);
  Terminated tear(const std::string& why);
  static std::string describe_current_exception();

  // between_calls.cpp
  void adopt_writes();
  void confirm_opening();
  void note_writes(std::optional<std::uint64_t> digest_before, Position position);
  void check_adopted_writes();
  void catch_up();
  void restore();
  void run_restore_hooks();

  // transact.cpp
  void compute(const Body& body);
  void begin_step();
  void run_body(const Body& body);
  void commit_in_body();
  void vote();
  void begin_update();
  void run_updates();
  void update();
  [[noreturn]] void end_torn();
  bool undo_transaction();
  void after_commit();
  void publish();
  void drain_device();
  bool checkpoint_is_due() const;
  bool opening_needs_checkpoint(const Attempt& opening) const;
  void save_at_closing();
  void save_checkpoint(const protocol::View& view);

  // recover.cpp
  void stop_operations();
  void report();
  bool await_decision();
  protocol::Report make_report() const;
  void discard();
  void rebuild();
  void repair();
  void resume();
  void stand_by();
  void enter(trace::Phase phase) { journal_.record(trace::Entered{phase}); }

  // start.cpp
  void load();
  Position position_of(const checkpoint::Id& id);
  void start_afresh();

  // damage.cpp
  void raise_damage();
  void survey_damage();
  static void survey_descriptors(const Fault& fault);
  [[noreturn]] void refuse_or_repair(const std::string& changed, Position target);
  void compare_if_due();
  void act_on(const device::Finding& finding);
  bool can_damage(Injection::Kind kind);
  void inject_damage(const Injection& injection);

  // emergency_save.cpp
  void lose_coordinator(const std::string& why);
  Checkpointer* emergency_checkpointer();
  void save_emergency_checkpoint();
  void watch_for_peer();
  [[noreturn]] void give_up();
  bool job_goes_on_elsewhere();
  void await_checkpoint(const protocol::View& view, Position position, Duration patience);
  bool can_save() const;
  bool is_intact();
  bool owes_last_step() const;
  bool holds_last_copy() const;
  void save_alone(Duration patience) noexcept;
  void conclude(const Terminated& end, bool must_save);
  [[noreturn]] void end(const Terminated& end);
  void note_end(const Terminated& end);
  void record_end(const Terminated& end);
  Checkpointer::Holder holder(const protocol::View& view) {
    return {table_, view, member_, declaration_.model_coords.value_or(protocol::ModelCoords{})};
  }

  // exits.cpp
  void await_others();
  void salvage() noexcept;
  void before_release() noexcept;
  void follow_exit();
  void exit_with(int status) noexcept;

  // rescue.cpp
  void consider_rescue();
  void rescue(const Terminated& ending);
  void stop_rescuer();
  void take_custody();
  void release_custody() noexcept;

  static inline std::atomic<Impl*> latest_ = nullptr;  ///< Of this process's jobs, to be called.

  const Options options_;
  const std::filesystem::path working_folder_;  ///< As it was at the start.
  const std::vector<Injection> injections_;
  LeaveSignals signals_;

  // Other threads read these.
  std::atomic<MemberId> member_ = MemberId::none;
  std::atomic<Rank> rank_ = -1;
  std::atomic<Generation> generation_ = 0;
  std::atomic<std::int64_t> committed_step_ = 0;
  std::atomic<std::int64_t> current_step_ = 1;  ///< For fault injection.
  std::atomic<bool> leaving_ = false;
  std::atomic<bool> busy_ = false;  ///< The program is in a call.
  std::atomic<pid_t> thread_ = 0;   ///< That has made the last one.
  StepWatch step_watch_{options_.op_timeout + options_.heartbeat_timeout};

  // See rescue.cpp.
  std::mutex custody_mutex_;
  std::unique_lock<std::mutex> custody_{custody_mutex_,
                                        std::defer_lock};  ///< The training thread's.
  std::atomic<bool> is_in_program_ = true;
  std::atomic<bool> has_noticed_end_ = false;  ///< The training thread has.
  std::atomic<bool> is_closing_ = false;
  std::optional<std::chrono::steady_clock::time_point> signalled_at_;
  std::mutex rescuer_mutex_;
  std::thread rescuer_;

  trace::Journal journal_{options_.run_dir, trace::Journal::Role::member};
  LongPhases long_phases_{journal_, options_.op_timeout};
  StackDumper stack_dumper_;
  StepTimer step_timer_;
  LauncherIpc launcher_{options_};
  FaultLatch latch_;
  std::unique_ptr<Service> service_;  ///< Only where no launcher runs the coordinator.
  const Address coordinator_;
  CommContext comm_;
  const Group vote_group_;
  const Group state_group_;
  const Group repair_group_;
  Injector injector_;
  std::optional<Client> client_;
  std::optional<Checkpointer> checkpointer_;
  std::optional<device::HealthWatch> device_watch_;

  std::int64_t launch_ = 0;  ///< See trace::Joined.
  protocol::View view_;
  protocol::View state_view_;  ///< The last one that its state was laid out for.
  Mesh mesh_;
  std::vector<Roster::Entry> known_peers_;     ///< Whom it stays connected to while it is a spare.
  std::optional<std::string> host_loss_risk_;  ///< As last warned of.
  std::optional<MeshShape> offered_shape_;

  protocol::Declaration declaration_;
  Batching batching_;
  Counters counters_;
  std::shared_ptr<StateEntry> counters_entry_;
  std::uint8_t stable_id_marker_ = 0;
  std::vector<std::shared_ptr<StateEntry>> stable_id_markers_;
  // Destroyed before the entries above, so that their release calls nothing back.
  StateTable table_{options_.verify_state, [this] { raise_damage(); },
                    [this] { before_release(); }};
  CopyChecker checker_{table_, options_, state_group_,
                       [this](const std::string& name) { return group(name); }};

  protocol::StartUpLog start_up_log_;
  std::size_t remembered_bytes_ = 0;
  bool missed_start_up_ = false;

  protocol::MemberMachine machine_;

  // The program's call.
  std::atomic<bool> is_restoring_ = false;
  std::optional<std::string> thrown_;  ///< What the last one has ended with.
  std::exception_ptr hook_failure_;
  std::optional<Position> out_of_memory_at_;
  std::int64_t last_step_ = 0;  ///< Of run().
  bool needs_full_size_ = false;
  int world_limit_ = 0;

  Attempt attempt_;
  std::optional<StepTimer::Attempt> timing_;

  // What this member has seen of writes outside steps, since `has_state_since_`.
  std::optional<Position> has_state_since_;
  Position last_write_;
  bool can_undo_opening_ = false;                 ///< See protocol::Report.
  std::optional<std::uint64_t> written_derived_;  ///< Its digest, until the opening has checked it.
  std::optional<Loaded> loaded_;

  std::optional<RecoveryUnderWay> recovery_;
  Recovery last_recovery_;
  bool checkpoint_wanted_ = false;  ///< By an operator.
  bool at_boundary_ = false;        ///< It has halted because all agreed to, and not for a fault.
  std::optional<protocol::View> saved_in_;  ///< The view of its emergency checkpoint.
  std::int64_t saved_step_ = -1;  ///< It has written its part of that step in this generation.
  std::optional<std::chrono::steady_clock::time_point> closing_saved_at_;
  bool is_in_new_folder_ = false;
  bool is_torn_ = false;
  bool is_failing_ = false;
  bool has_released_ = false;
  std::optional<Terminated> ending_;
};

}  // namespace regroup
