#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>
#include <string_view>

#include "recovery/protocol/coordinator/takeover.hpp"
#include "recovery/protocol/messages.hpp"

/// Control messages as JSON: [version, type, fields].
namespace regroup::wire {

inline constexpr std::size_t max_message_bytes = std::size_t{128} << 20;

class Malformed : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

std::string encode(const protocol::MemberMessage& request);
std::string encode(const protocol::CoordinatorMessage& order);
std::string encode(const protocol::EpochRecord& epoch);

/// Throw Malformed for anything that a healthy peer of this version would not send.
protocol::MemberMessage decode_member_message(std::string_view text);
protocol::CoordinatorMessage decode_coordinator_message(std::string_view text);
protocol::EpochRecord decode_epoch(std::string_view text);
void check_endpoint(const std::string& endpoint);

}  // namespace regroup::wire
