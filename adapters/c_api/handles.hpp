#pragma once

#include <list>
#include <map>
#include <optional>
#include <vector>

#include "regroup/job.hpp"
#include "regroup/regroup.h"
#include "src/base/check.hpp"

// The definitions of the C API's opaque handles. Each follows the thread rules of the C++ object
// that it wraps.

struct regroup_group {
  regroup::Group group;
  std::optional<regroup::Batch> batch = {};  // Open from regroup_batch_begin() to its end.
};

struct regroup_sharded {
  regroup::ShardedState state;
  std::map<int, regroup_shard_info> described = {};  // What regroup_get_shard() gave, by owner.
};

struct regroup_work {
  regroup::Work work;
};

struct regroup_step {
  regroup::Step& step;
};

/// Owns all that C code declares, until regroup_leave(). The lists keep their handles' addresses
/// fixed.
struct regroup_job {
  regroup::Job job;
  std::list<regroup_group> groups = {};
  std::list<regroup_sharded> sharded = {};
  std::vector<regroup::Registration> registrations = {};
  std::vector<regroup::Registration> long_phases = {};
};

namespace regroup::c_api {

/// Remembers the exception that is being handled as this thread's last failure.
regroup_status record_failure() noexcept;

/// Runs `function`, and turns any exception into a status, because no exception may cross into C.
template <class Function>
regroup_status guard(Function function) noexcept {
  try {
    function();
    return REGROUP_OK;
  } catch (...) {
    return record_failure();
  }
}

/// Turns a callback's status back into an exception. If the callback passes on this thread's last
/// failure, the original exception is thrown again.
void throw_unless_ok(regroup_status status);

/// The result points into the strings of `fault`.
regroup_fault describe(const Fault& fault) noexcept;

/// Returns `pointer`. Throws a UsageError that names `what` if it is null.
template <class T>
T* given(T* pointer, const char* what) {
  require(pointer != nullptr, "{} is null", what);
  return pointer;
}

template <class Void>
BasicBuffer<Void> buffer(Void* data, std::size_t count, regroup_type type, regroup_stream stream) {
  static_assert(REGROUP_INT64 == static_cast<int>(DataType::int64));
  require(static_cast<unsigned>(type) <= REGROUP_INT64, "{} is no regroup_type",
          static_cast<int>(type));
  const BasicBuffer<Void> values(data, count, static_cast<DataType>(type));
  return stream == REGROUP_HOST ? values : values.on({stream});
}

}  // namespace regroup::c_api
