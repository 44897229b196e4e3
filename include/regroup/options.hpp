#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "regroup/types.hpp"

namespace regroup {

/// The ways in which a job may recover from a fault. If it has a checkpoint folder, a job that
/// cannot recover always saves an emergency checkpoint.
struct REGROUP_API Strategies {
  bool retry = true;    ///< Redo the step with the same members.
  bool recover = true;  ///< Give a lost rank to a spare or a restarted worker.
  bool elastic = true;  ///< Shrink, and grow again.

  /// Reads a comma list of dump, retry, recover and elastic-training, in any case and spacing. An
  /// empty list means all. Throws UsageError for any other word.
  static Strategies parse(std::string_view words);

  bool operator==(const Strategies&) const = default;
};

/// MindSpeed's command-line flags, for trainers that pass them on.
struct MindSpeedFlags {
  bool enable_high_availability = false;
  bool enable_hbmfault_repair = false;
  bool enable_worker_reboot = false;
  bool enable_elastic_training = false;
  bool distributed_optimizer_no_replica = false;
};

enum class Transport : std::uint8_t {
  automatic,  ///< Shared memory within a machine, UCX between machines.
  ucx,        ///< UCX everywhere.
};

/// How a member joins a job. docs/options.md gives each field's variable, flag and limits.
struct REGROUP_API Options {
  /// The defaults, overridden by the environment. Warns of a REGROUP_* variable that it does not
  /// know, and throws UsageError for a value that it cannot read.
  static Options from_environment();

  /// Takes the strategies from `flags`, unless the main flag, enable_high_availability, is off or
  /// the variable HIGH_AVAILABILITY is set. Throws UsageError if a flag that selects a strategy is
  /// given without the main flag.
  void apply(const MindSpeedFlags& flags);

  // Who this member is. A launcher sets these. Without a launcher, the job is this process alone.
  std::string coordinator;
  std::string master;  ///< HOST:PORT.
  /// etcd://HOST:PORT[,...]/JOB. It takes precedence over `coordinator` and `master`.
  std::string rendezvous;
  std::string etcd_ca;    ///< A PEM file. With it, etcd is reached over TLS.
  std::string etcd_cert;  ///< The client certificate's PEM file, if etcd wants one.
  std::string etcd_key;   ///< The PEM file of that certificate's key.
  std::string job_key;    ///< Keeps other jobs and users out. Any address but loopback needs a key.
  int world_size = 1;
  std::optional<Rank> rank = 0;  ///< Empty for a member that arrives later, or as a spare.
  std::string host;              ///< The fault domain. By default, the machine's name.
  /// Names this member's device, so that the job can exclude a failing device.
  std::string device;
  /// As `device`, it says that this spare has none. The job sends it away if the ranks use theirs.
  static constexpr const char* no_device = "none";
  /// Where the job's journal and flight recorders go, for `regroup explain` and `regroup report`.
  std::filesystem::path run_dir;

  // What every member of a job must agree on.
  Strategies strategies;
  Transport transport = Transport::automatic;
  int replicas = 2;        ///< Copies of each shard of state.
  int min_world_size = 1;  ///< The job never shrinks below this.
  int max_world_size = 0;  ///< The job never grows past this. 0 means `world_size`.
  Duration heartbeat_timeout = std::chrono::seconds(5);
  Duration op_timeout = std::chrono::minutes(10);
  /// The longest wait for the initial members, and for a replacement.
  Duration join_timeout = std::chrono::minutes(10);
  Duration grace_period = std::chrono::seconds(30);  ///< From a request to stop until the exit.
  std::filesystem::path checkpoint_dir;
  std::int64_t checkpoint_every = 0;  ///< In steps. 0 saves only when the job ends.
  int checkpoint_keep = 3;
  /// The percentage of a host's free memory that checkpoints in memory may take. 0 turns them off.
  int checkpoint_memory = 50;
  /// If not 0, the job starts from the checkpoint of this step, and revokes the later ones. It does
  /// so once: with the same value, a later launch resumes as usual.
  std::int64_t resume_step = 0;
  bool verify_state = true;          ///< Keeps and checks block checksums of protected state.
  std::int64_t compare_every = 100;  ///< Steps between comparisons of the copies. 0 means never.
  /// Floating-point reductions on a device combine their terms in rank order, as on the host.
  bool ordered_reductions = false;
  /// How long NCCL's abort may take before the member gives its device up and leaves.
  Duration abort_timeout = std::chrono::seconds(60);
  /// Hands the rank of a member that is steadily late to a spare, at a step boundary.
  bool replace_stragglers = false;

  /// Spares build their model while the job is healthy, for a provisional rank, and can then take
  /// any rank with the same model coordinates. So the program must keep nothing else that depends
  /// on the rank it starts with, and its set-up must not disturb the member that has this rank.
  bool warm_spares = false;

  /// Makes SIGTERM and SIGUSR1 call Job::request_leave() while the job lives. The program's own
  /// handlers still run. If no step boundary comes in time, the process saves its state if that
  /// would otherwise be lost, and exits.
  bool handle_signals = false;

  /// Faults to inject, as in "kill@rank=2,step=80,point=vote".
  std::string inject;

  /// For a member with no `rank`: the rank that it should get, if that rank is vacant when the job
  /// needs this member.
  std::optional<Rank> preferred_rank;

  /// Set it if the program saves its result on the member that began as rank 0. A job that finishes
  /// without that member then saves a checkpoint, so that the result is not lost.
  bool save_without_rank_zero = false;

  /// The name or address by which other machines reach this one. By default, that of the interface
  /// which leads to the coordinator.
  std::string local_addr;

  // Wrong arithmetic. Every member of a job must agree on these too.

  /// Steps between audits. 0 means never. By default, only PyTorch models whose passes can be
  /// repeated with no side effect are audited, every 1,000 steps.
  std::optional<std::int64_t> audit_every;
  /// When an audit finds a bad device, the job goes back to the last clean audit.
  bool audit_roll_back = false;
  /// A loss or gradient norm of this many times the largest recent one is an alarm. 0 means never.
  int spike_factor = 0;
  int max_skips = 10;  ///< The job stops rather than skip more steps in a row. 0 means no limit.
};

}  // namespace regroup
