#include "src/base/shared_region.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

namespace regroup {
namespace {

/// An address hint for mmap(). Huge pages can back a mapping only if it begins on a huge page's
/// boundary.
void* aligned_address_for(std::size_t bytes) {
  constexpr std::size_t huge_page = std::size_t{2} << 20;
  if (bytes < 4 * huge_page) return nullptr;
  void* gap = ::mmap(nullptr, bytes + huge_page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (gap == MAP_FAILED) return nullptr;
  ::munmap(gap, bytes + huge_page);
  return static_cast<std::byte*>(gap) + -reinterpret_cast<std::uintptr_t>(gap) % huge_page;
}

Mapping map_shared(const Fd& fd, std::size_t bytes, int protection) {
  void* data = ::mmap(aligned_address_for(bytes), bytes, protection, MAP_SHARED, fd.get(), 0);
  if (data == MAP_FAILED) throw_errno(fmt::format("cannot map {} bytes of shared memory", bytes));
  return {data, bytes};
}

}  // namespace

FdHandle FdHandle::of(const Fd& fd) {
  struct stat status {};
  if (::fstat(fd.get(), &status) != 0) throw_errno("fstat");
  return {::getpid(), fd.get(), status.st_ino};
}

Fd FdHandle::open(int flags) const {
  const std::string path = fmt::format("/proc/{}/fd/{}", pid, fd);
  // Check the inode before opening: opening another file that now has this number, such as a
  // device, could have side effects.
  struct stat status {};
  if (::stat(path.c_str(), &status) != 0 || status.st_ino != inode) return {};
  Fd opened(::open(path.c_str(), flags | O_CLOEXEC | O_NOCTTY));
  if (!opened && (errno == EMFILE || errno == ENFILE)) throw_errno("cannot open " + path);
  if (!opened || ::fstat(opened.get(), &status) != 0 || status.st_ino != inode) return {};
  return opened;
}

SharedRegion::SharedRegion(const char* label, std::size_t bytes)
    : fd_(::memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING)) {
  // A memfd counts as a file, and growing a file past RLIMIT_FSIZE raises a fatal SIGXFSZ.
  if (rlimit limit{}; ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur) {
    errno = EFBIG;
    throw_errno(
        fmt::format("cannot create {} bytes of shared memory under the limit of {} "
                    "(ulimit -f)",
                    bytes, limit.rlim_cur));
  }
  if (!fd_ || ::ftruncate(fd_.get(), static_cast<off_t>(bytes)) != 0) {
    throw_errno(fmt::format("cannot create {} bytes of shared memory", bytes));
  }
  mapping_ = map_shared(fd_, bytes, PROT_READ | PROT_WRITE);
  constexpr int future_write = 0x10;  // F_SEAL_FUTURE_WRITE, which the wheel's glibc does not name.
  constexpr int seals = F_SEAL_SHRINK | F_SEAL_GROW | future_write | F_SEAL_SEAL;
  if (::fcntl(fd_.get(), F_ADD_SEALS, seals) != 0) {
    throw_errno("cannot seal shared memory, which needs Linux 5.1");
  }
  handle_ = FdHandle::of(fd_);
}

std::optional<Mapping> SharedRegion::map(const FdHandle& handle, std::size_t bytes) {
  const Fd fd = handle.open(O_RDONLY);
  struct stat status {};
  if (!fd || ::fstat(fd.get(), &status) != 0) return std::nullopt;
  if (static_cast<std::size_t>(status.st_size) < bytes) return std::nullopt;
  return map_shared(fd, bytes, PROT_READ);
}

}  // namespace regroup
