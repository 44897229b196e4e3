#include "src/health/resources.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include "regroup/errors.hpp"

namespace regroup {

void require_descriptors(int count, std::string_view purpose) {
  const int limit = ::getdtablesize();
  int unused = 0;
  for (int fd = limit - 1; fd >= 0 && unused < count; --fd) {
    if (::fcntl(fd, F_GETFD) < 0) ++unused;
  }
  if (unused == count) return;
  throw Terminated(Terminated::Reason::failed,
                   fmt::format("this process needs {} more descriptors {}, but has {} left under "
                               "its limit of {} (ulimit -n)",
                               count, purpose, unused, limit));
}

}  // namespace regroup
