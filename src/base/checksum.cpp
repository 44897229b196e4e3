#include "src/base/checksum.hpp"

#include <xxhash.h>

// Builds of libxxhash for x86 may offer this entry point, which picks AVX2 or AVX-512 at run time.
extern "C" [[gnu::weak]] XXH64_hash_t XXH3_64bits_dispatch(const void* data, std::size_t bytes);

namespace regroup {

std::uint64_t checksum(const void* data, std::size_t bytes) noexcept {
  return XXH3_64bits_dispatch != nullptr ? XXH3_64bits_dispatch(data, bytes)
                                         : XXH3_64bits(data, bytes);
}

}  // namespace regroup
