#include "src/trace/nvtx.hpp"

#ifdef REGROUP_NVTX
#include <nvtx3/nvToolsExt.h>

#include <cstdlib>
#endif

namespace regroup::trace::nvtx {

#ifdef REGROUP_NVTX

namespace {

nvtxDomainHandle_t domain() {
  static const nvtxDomainHandle_t handle = nvtxDomainCreateA("regroup");
  return handle;
}

}  // namespace

bool attached() noexcept {
  static const bool is_set = std::getenv("NVTX_INJECTION64_PATH") != nullptr;
  return is_set;
}

Range start(const char* name) noexcept {
  nvtxEventAttributes_t attributes{};
  attributes.version = NVTX_VERSION;
  attributes.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
  attributes.messageType = NVTX_MESSAGE_TYPE_ASCII;
  attributes.message.ascii = name;
  // Adding 1 keeps the profiler's range 0 distinct from Range::none.
  return Range{nvtxDomainRangeStartEx(domain(), &attributes) + 1};
}

void end(Range range) noexcept {
  if (range != Range::none) nvtxDomainRangeEnd(domain(), static_cast<nvtxRangeId_t>(range) - 1);
}

#else

bool attached() noexcept { return false; }
Range start(const char* /*name*/) noexcept { return Range::none; }
void end(Range /*range*/) noexcept {}

#endif

}  // namespace regroup::trace::nvtx
