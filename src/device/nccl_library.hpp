#pragma once

#include <nccl.h>

namespace regroup::device {

#define REGROUP_NCCL_FUNCTIONS(X) \
  X(ncclAllGather)                \
  X(ncclAllReduce)                \
  X(ncclBroadcast)                \
  X(ncclCommAbort)                \
  X(ncclCommGetAsyncError)        \
  X(ncclCommInitRankConfig)       \
  X(ncclGetErrorString)           \
  X(ncclGetLastError)             \
  X(ncclGetUniqueId)              \
  X(ncclGetVersion)               \
  X(ncclGroupEnd)                 \
  X(ncclGroupStart)               \
  X(ncclRecv)                     \
  X(ncclReduce)                   \
  X(ncclReduceScatter)            \
  X(ncclSend)

/// NCCL's entry points. The library is loaded at run time and never linked, so a
/// host-only job runs without it. Any thread may use the table.
struct NcclLibrary {
  /// Loads the library on the first call. Loading needs no driver. Throws UsageError.
  static const NcclLibrary& load();

#define REGROUP_DECLARE(name) decltype(&::name) name = nullptr;  // NOLINT(*-macro-parentheses)
  REGROUP_NCCL_FUNCTIONS(REGROUP_DECLARE)
#undef REGROUP_DECLARE
};

}  // namespace regroup::device
