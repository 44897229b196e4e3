#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <tuple>

#include "regroup/options.hpp"

// One row for each option. The table drives the reading of variables and of the launcher's flags,
// the validation of Options, and the properties of Python's Options. It is not part of the API and
// is not installed. It lies here because the Python bindings can include nothing from src/.
namespace regroup::option {

// The kinds of value. src/base/options.cpp parses and checks each.

struct Count {
  std::int64_t min;
  std::int64_t max;
};
struct Time {
  Duration min;
  Duration max = std::chrono::days(365);  ///< Keeps a deadline's arithmetic far from overflow.
};
struct Text {
  std::size_t max_bytes;
};
struct Keyword {};  ///< One of a few words, which depend on the field's type.
struct HostPort {};
struct Rendezvous {};
struct KeyFile : Text {};         ///< The path of a file whose contents are the value.
struct MasterHost : HostPort {};  ///< Only the host of a HOST:PORT.
struct MasterPort : HostPort {};  ///< Only the port.

inline constexpr Count rank{0, max_ranks - 1};
inline constexpr Count steps{0, 1'000'000'000'000};
inline constexpr Time timeout{std::chrono::milliseconds(1)};
inline constexpr Text short_text{255};
inline constexpr Text long_text{4'000};

template <class Field, class Kind>
struct Row {
  const char* name;  ///< The field's name. Null if the row is a second variable for a field.
  Field Options::*field;
  Kind kind;
  std::string_view variable = {};  ///< Empty if only code can set the field.
  std::string_view flag = {};      ///< Empty if the launcher has no flag for the option.
  std::string_view help = {};
};

template <class Field, class Kind, class... Texts>
Row(const char*, Field Options::*, Kind, Texts...) -> Row<Field, Kind>;

/// Variables are read in this order, so of two rows for one field the later wins.
inline constexpr std::tuple table{
    Row{"strategies", &Options::strategies, Keyword{}, "HIGH_AVAILABILITY", "",
        "Comma list of dump, retry, recover, elastic-training (default all)"},
    Row{"coordinator", &Options::coordinator, HostPort{}, "REGROUP_COORDINATOR", "--coordinator",
        "HOST:PORT of a coordinator that already runs"},
    Row{"rendezvous", &Options::rendezvous, Rendezvous{}, "REGROUP_RENDEZVOUS", "--rendezvous",
        "etcd://HOST:PORT[,...]/JOB, through which the members elect a coordinator"},
    Row{"etcd_ca", &Options::etcd_ca, long_text, "REGROUP_ETCD_CA", "--etcd-ca",
        "PEM file of the authority that signed etcd's certificate"},
    Row{"etcd_cert", &Options::etcd_cert, long_text, "REGROUP_ETCD_CERT", "--etcd-cert",
        "PEM file of the client certificate for etcd"},
    Row{"etcd_key", &Options::etcd_key, long_text, "REGROUP_ETCD_KEY", "--etcd-key",
        "PEM file of that certificate's key"},
    Row{nullptr, &Options::job_key, KeyFile{short_text}, "REGROUP_JOB_KEY_FILE", "--job-key-file",
        "File that holds the job's key"},
    Row{"job_key", &Options::job_key, short_text, "REGROUP_JOB_KEY", "",
        "Keeps members of other jobs out"},
    Row{"host", &Options::host, short_text, "REGROUP_HOST_ID", "",
        "This member's fault domain (default: the machine's name)"},
    Row{"local_addr", &Options::local_addr, short_text, "REGROUP_LOCAL_ADDR", "",
        "The address by which other machines reach this one"},
    Row{"device", &Options::device, short_text, "REGROUP_DEVICE_ID", "",
        "Names this member's device"},
    Row{"run_dir", &Options::run_dir, long_text, "REGROUP_RUN_DIR", "",
        "Folder for the job's journal and flight recorders"},
    Row{"transport", &Options::transport, Keyword{}, "REGROUP_TRANSPORT", "",
        "auto, or ucx for local traffic too (default auto)"},
    Row{"inject", &Options::inject, long_text, "REGROUP_INJECT", "",
        "Faults to inject, as in kill@rank=2,step=80,point=vote"},
    Row{"replicas", &Options::replicas, Count{1, 16}, "REGROUP_REPLICAS", "--replicas",
        "Copies of each shard of state (default 2)"},
    Row{"min_world_size", &Options::min_world_size, Count{1, max_ranks}, "REGROUP_MIN_WORLD_SIZE",
        "--min-world-size", "Never shrink below this many ranks (default 1)"},
    Row{"max_world_size", &Options::max_world_size, Count{0, max_ranks}, "REGROUP_MAX_WORLD_SIZE",
        "--max-world-size", "Never grow past this many ranks (default: the starting size)"},
    Row{"heartbeat_timeout", &Options::heartbeat_timeout, Time{std::chrono::milliseconds(10)},
        "REGROUP_HEARTBEAT_TIMEOUT", "--heartbeat-timeout",
        "Evict a member that is silent for this long (default 5s)"},
    Row{"op_timeout", &Options::op_timeout, timeout, "REGROUP_OP_TIMEOUT", "--op-timeout",
        "Longest wait in one operation (default 10min)"},
    Row{"join_timeout", &Options::join_timeout, timeout, "REGROUP_JOIN_TIMEOUT", "--join-timeout",
        "Longest wait for the first workers, or for a replacement (default 10min)"},
    Row{"grace_period", &Options::grace_period, timeout, "REGROUP_GRACE_PERIOD", "--grace-period",
        "Time from a request to stop until the exit (default 30s)"},
    Row{"checkpoint_dir", &Options::checkpoint_dir, long_text, "REGROUP_CHECKPOINT_DIR",
        "--checkpoint-dir", "Folder to save checkpoints in, and resume from"},
    Row{"checkpoint_every", &Options::checkpoint_every, steps, "REGROUP_CHECKPOINT_EVERY",
        "--checkpoint-every", "Steps between checkpoints (default 0: only when the job ends)"},
    Row{"checkpoint_keep", &Options::checkpoint_keep, Count{1, 1'000'000},
        "REGROUP_CHECKPOINT_KEEP", "--checkpoint-keep", "Complete checkpoints to keep (default 3)"},
    Row{"checkpoint_memory", &Options::checkpoint_memory, Count{0, 90}, "REGROUP_CHECKPOINT_MEMORY",
        "--checkpoint-memory",
        "Percent of a host's free memory that checkpoints in memory may take (default 50; 0: "
        "none)"},
    Row{"resume_step", &Options::resume_step, steps, "REGROUP_RESUME_STEP", "--resume-step",
        "Go back to this step's checkpoint, and revoke later ones (default 0: take the best)"},
    Row{"verify_state", &Options::verify_state, Keyword{}, "REGROUP_VERIFY_STATE", "--verify-state",
        "on or off: whether protected state is checked for silent damage (default on)"},
    Row{"compare_every", &Options::compare_every, steps, "REGROUP_COMPARE_EVERY", "--compare-every",
        "Steps between comparisons of the copies of state (default 100; 0: never)"},
    Row{"ordered_reductions", &Options::ordered_reductions, Keyword{}, "REGROUP_ORDERED_REDUCTIONS",
        "--ordered-reductions",
        "on or off: whether floating-point sums on a device give the host's bits (default off)"},
    Row{"abort_timeout", &Options::abort_timeout, timeout, "REGROUP_ABORT_TIMEOUT",
        "--abort-timeout", "Longest wait for NCCL's abort after a fault (default 1min)"},
    Row{"warm_spares", &Options::warm_spares, Keyword{}, "REGROUP_WARM_SPARES", "--warm-spares",
        "on or off: whether spares build their model before they know their rank (default off)"},
    Row{"replace_stragglers", &Options::replace_stragglers, Keyword{}, "REGROUP_REPLACE_STRAGGLERS",
        "--replace-stragglers",
        "on or off: whether a spare takes the rank of a member that is steadily late (default "
        "off)"},
    Row{"audit_every", &Options::audit_every, steps, "REGROUP_AUDIT_EVERY", "--audit-every",
        "Steps between audits of the ranks' arithmetic (default 1000 where that is safe; 0: "
        "never)"},
    Row{"audit_roll_back", &Options::audit_roll_back, Keyword{}, "REGROUP_AUDIT_ROLL_BACK",
        "--audit-roll-back",
        "on or off: whether a bad device sends the job back to its last clean audit (default off)"},
    Row{"spike_factor", &Options::spike_factor, Count{0, 1'000'000}, "REGROUP_SPIKE_FACTOR",
        "--spike-factor",
        "Replay a step whose loss or norm is this many times the recent largest (default 0: "
        "never)"},
    Row{"max_skips", &Options::max_skips, Count{0, 1'000'000'000}, "REGROUP_MAX_SKIPS",
        "--max-skips", "Stop rather than skip more steps in a row (default 10; 0: no limit)"},
    Row{"rank", &Options::rank, rank, "RANK", "", "This member's rank at the start"},
    Row{"world_size", &Options::world_size, Count{1, max_ranks}, "WORLD_SIZE", "",
        "The number of ranks at the start"},
    Row{"master", &Options::master, MasterHost{}, "MASTER_ADDR", "",
        "The host of rank 0 (default 127.0.0.1)"},
    Row{nullptr, &Options::master, MasterPort{}, "MASTER_PORT", "",
        "The port on which rank 0 listens (default 29500)"},
    Row{"preferred_rank", &Options::preferred_rank, rank},
    Row{"handle_signals", &Options::handle_signals, Keyword{}},
    Row{"save_without_rank_zero", &Options::save_without_rank_zero, Keyword{}},
};

/// Calls `visit` with each row of the table, in order.
void for_each_row(const auto& visit) {
  std::apply([&](const auto&... row) { (visit(row), ...); }, table);
}

}  // namespace regroup::option
