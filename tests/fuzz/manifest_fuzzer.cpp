// Any file is reported as damaged, or gives a valid manifest.

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

#include "src/base/check.hpp"
#include "src/base/posix.hpp"
#include "src/checkpoint/manifest.hpp"
#include "src/checkpoint/store.hpp"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace regroup;
  const Fd file(::memfd_create("manifest", 0));
  REGROUP_CHECK(::write(file.get(), data, size) == static_cast<ssize_t>(size));
  const auto input =
      checkpoint::Storage::posix().open("/proc/self/fd/" + std::to_string(file.get()));
  try {
    checkpoint::read_summary(*input);
    return 0;
  } catch (const checkpoint::Damaged&) {
    // The file may still be a valid manifest of a part.
  }
  try {
    checkpoint::validate(checkpoint::read_manifest(*input));
  } catch (const checkpoint::Damaged&) {
    return 0;
  }
  return 0;
}
