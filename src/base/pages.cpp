#include "src/base/pages.hpp"

#include <fmt/core.h>
#include <sys/mman.h>

namespace regroup {

Mapping allocate_pages(std::size_t bytes) {
  if (bytes == 0) return {};
  void* data = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw_errno(fmt::format("cannot allocate {} bytes", bytes));
  constexpr std::size_t huge_page = std::size_t{2} << 20;
  if (bytes >= huge_page) ::madvise(data, bytes, MADV_HUGEPAGE);
  return {data, bytes};
}

}  // namespace regroup
