#pragma once

#include <list>
#include <map>
#include <optional>
#include <vector>

#include "regroup/job.hpp"
#include "regroup/regroup.h"
#include "src/base/check.hpp"

struct regroup_group {
  regroup::Group group;
  std::optional<regroup::Batch> batch = {};
};

struct regroup_sharded {
  regroup::ShardedState state;
  std::map<int, regroup_shard_info> described = {};  // By owner.
};

struct regroup_work {
  regroup::Work work;
};

struct regroup_step {
  regroup::Step& step;
};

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

/// No exception crosses into C.
template <class Function>
regroup_status guard(Function function) noexcept {
  try {
    function();
    return REGROUP_OK;
  } catch (...) {
    return record_failure();
  }
}

/// Takes a callback's status back into C++: the failure that it passes on is thrown again.
void throw_unless_ok(regroup_status status);

regroup_fault describe(const Fault& fault) noexcept;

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
