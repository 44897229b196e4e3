#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "src/base/shared_region.hpp"

namespace regroup::transport {

/// All that a peer needs to reach a member.
struct Address {
  static constexpr std::size_t max_text_bytes = std::size_t{64} << 10;

  std::string machine;
  FdHandle control_block;
  FdHandle doorbell;
  std::string cores;  ///< A bit for each processor that the member may run on.
  std::string ucx;    ///< From Network::address(); empty if the member has not started UCX.

  /// Reads what to_string() wrote. Returns nothing for any other text.
  static std::optional<Address> parse(std::string_view text);

  /// Printable ASCII without spaces.
  std::string to_string() const;

  /// The start of an address's `text` that names the machine, found without parsing the rest.
  static std::string_view prefix_of(std::string_view text) noexcept;
};

}  // namespace regroup::transport
