#include "recovery/protocol/store.hpp"

#include <limits>

#include "src/base/check.hpp"
#include "src/base/units.hpp"

namespace regroup::protocol {
namespace {

using Value = std::optional<std::string>;

std::string sum_of(std::string_view a, std::string_view b) {
  constexpr std::int64_t most = std::numeric_limits<std::int64_t>::max() / 2;
  return std::to_string(parse_integer(a, -most, most) + parse_integer(b, -most, most));
}

/// The key's value after a write. Throws UsageError.
Value written(const Value& before, const StoreRequest& request) {
  switch (request.op) {
    case StoreOp::append: return before.value_or("") + request.value;
    case StoreOp::add: return sum_of(before.value_or("0"), request.value);
    case StoreOp::compare_set:
      return before.value_or("") == request.expected ? request.value : before;
    case StoreOp::erase: return std::nullopt;
    default: return request.value;
  }
}

}  // namespace

StoreReply Store::apply(MemberId from, const StoreRequest& request) try {
  const std::string& key = request.key;
  if (request.op == StoreOp::list) {
    std::string keys;
    for (auto at = entries.lower_bound(key); at != entries.end() && at->first.starts_with(key);
         ++at) {
      keys += at->first + '\0';
    }
    return {std::move(keys)};
  }
  const auto found = entries.find(key);
  Value before = found == entries.end() ? std::nullopt : Value(found->second);
  if (!request.writes()) return {std::move(before)};
  const auto last = last_writes.find(from);
  if (request.number != 0 && last != last_writes.end() && last->second.number == request.number) {
    return {request.op == StoreOp::add ? last->second.sum : before};
  }

  Value after = written(before, request);
  const auto cost = [&](const Value& value) { return value ? key.size() + value->size() : 0; };
  const std::uint64_t total = bytes - cost(before) + cost(after);
  require(total <= max_bytes, "the job's store is past its limit of {}", format_size(max_bytes));
  bytes = total;
  ++revision;
  last_writes[from] = {request.number, request.op == StoreOp::add ? after : std::nullopt};
  if (after) {
    entries[key] = *after;
  } else {
    entries.erase(key);
  }
  return {request.op == StoreOp::erase ? std::move(before) : std::move(after)};
} catch (const UsageError& error) {
  return {std::nullopt, fmt::format("key {}: {}", quote(request.key), error.what())};
}

}  // namespace regroup::protocol
