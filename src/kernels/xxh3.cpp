#include "src/kernels/xxh3.hpp"

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

#include <bit>
#include <cstring>

namespace regroup::kernels::xxh3 {

static_assert(std::endian::native == std::endian::little);

const Keys& keys() noexcept {
  static const Keys windows = [] {
    std::array<std::byte, XXH3_SECRET_DEFAULT_SIZE> secret;
    XXH3_generateSecret_fromSeed(secret.data(), 0);
    const auto at = [&](std::size_t offset) {
      Stripe key;
      std::memcpy(key.data(), secret.data() + offset, stripe_bytes);
      return key;
    };
    constexpr std::size_t end = secret.size() - stripe_bytes;
    Keys all{.scrambling = at(end), .last = at(end - 7), .merging = at(11)};
    for (std::size_t turn = 0; turn < all.stripes.size(); ++turn) all.stripes[turn] = at(8 * turn);
    return all;
  }();
  return windows;
}

std::uint64_t merge(const Stripe& sums, std::size_t bytes) noexcept {
  __extension__ using Wide = unsigned __int128;
  const Stripe& key = keys().merging;
  std::uint64_t hash = bytes * first_sums[1];
  for (std::size_t i = 0; i < sums.size(); i += 2) {
    const Wide product = Wide{sums[i] ^ key[i]} * (sums[i + 1] ^ key[i + 1]);
    hash += static_cast<std::uint64_t>(product) ^ static_cast<std::uint64_t>(product >> 64);
  }
  hash = (hash ^ hash >> 37) * 0x165667919e3779f9;
  return hash ^ hash >> 32;
}

}  // namespace regroup::kernels::xxh3
