#pragma once

#include <cstdint>

/// Ranges in the NVTX domain "regroup", which Nsight Systems shows. Any thread.
namespace regroup::trace::nvtx {

enum class Range : std::uint64_t { none = 0 };

/// Whether this build has NVTX and a profiler is attached. If not, callers need not format a
/// range's name.
bool attached() noexcept;

Range start(const char* name) noexcept;

/// Does nothing for Range::none.
void end(Range range) noexcept;

}  // namespace regroup::trace::nvtx
