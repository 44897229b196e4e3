#include "regroup/group.hpp"

#include <numeric>

#include "src/base/check.hpp"
#include "src/collective/group_state.hpp"

namespace regroup {
namespace {

// A byte string travels as two operations: its length, then its bytes. Their Form keeps them from
// matching any other operation. So a length that arrives has passed checked_length() on its sender,
// and it is safe to allocate that much.
constexpr collective::Form bytes_form = collective::Form::bytes;

std::size_t checked_length(std::string_view bytes) {
  require(bytes.size() <= Group::max_string_bytes,
          "a byte string has {} bytes, and the limit is {}", bytes.size(), Group::max_string_bytes);
  return bytes.size();
}

Buffer lengths_buffer(std::span<std::size_t> lengths) {
  static_assert(sizeof(std::size_t) == sizeof(std::int64_t));
  return {lengths.data(), lengths.size(), DataType::int64};
}

Buffer length_buffer(std::size_t& length) { return lengths_buffer({&length, 1}); }

/// Returns a string with room for all the strings of these `lengths`, back to back.
std::string room_for(std::span<const std::size_t> lengths) {
  for (const std::size_t length : lengths) REGROUP_CHECK(length <= Group::max_string_bytes);
  return std::string(std::reduce(lengths.begin(), lengths.end()), '\0');
}

std::string room_for(std::size_t length) { return room_for({&length, 1}); }

std::vector<std::string> split(std::string_view joined, std::span<const std::size_t> lengths) {
  std::vector<std::string> strings;
  strings.reserve(lengths.size());
  for (const std::size_t length : lengths) {
    strings.emplace_back(joined.substr(0, length));
    joined.remove_prefix(length);
  }
  return strings;
}

}  // namespace

Group::Group(std::shared_ptr<detail::GroupState> state) noexcept : state_(std::move(state)) {}

int Group::index() const noexcept { return state_->index(); }

const std::string& Group::name() const noexcept { return state_->name(); }

bool Group::is_member() const { return rank() >= 0; }

Rank Group::rank() const {
  const auto lock = state_->engine().lock();
  return state_->rank();
}

int Group::size() const {
  const auto lock = state_->engine().lock();
  return state_->size();
}

std::vector<Rank> Group::ranks() const {
  const auto lock = state_->engine().lock();
  return state_->ranks();
}

Rank Group::source_rank() const {
  const auto lock = state_->engine().lock();
  require(!state_->ranks().empty(), "group {} has no ranks now, and so no source rank", name());
  return state_->ranks().front();
}

Batch Group::batch() const { return Batch(state_); }

void Group::set_timeout(Duration timeout) const {
  require(timeout > Duration() && timeout <= std::chrono::days(365),
          "a group's timeout must be above 0, and a year at most");
  state_->timeout = timeout;
}

void Group::tune(const DeviceTuning& tuning) const {
  require(std::min({tuning.min_ctas, tuning.max_ctas, tuning.cga_cluster_size}) >= 0 &&
              (tuning.max_ctas == 0 || tuning.min_ctas <= tuning.max_ctas),
          "a group's counts of CTAs cannot be negative, nor min_ctas above max_ctas");
  const auto lock = state_->engine().lock();
  state_->tuning = tuning;
}

bool Group::probe(Rank peer) const {
  const auto lock = state_->engine().lock();
  state_->engine().check(name(), "probe");
  const Rank self = state_->rank();
  require(self >= 0 && peer >= 0 && peer < state_->size() && peer != self,
          "probe: rank {} is no peer of this member in group {}", peer, name());
  return state_->queue_for({.kind = detail::Kind::recv, .peer = peer}).has_message();
}

void Group::submit(const detail::Operation& operation) const { state_->run(operation); }

std::string Group::broadcast_bytes(std::string_view bytes, Rank root) const {
  const bool is_root = rank() == root;
  std::size_t length = is_root ? checked_length(bytes) : 0;
  state_->run({detail::Kind::broadcast, length_buffer(length), length_buffer(length), {}, root},
              bytes_form);
  std::string result = is_root ? std::string(bytes) : room_for(length);
  state_->run({detail::Kind::broadcast, result, result, {}, root}, bytes_form);
  return result;
}

std::vector<std::string> Group::all_gather_bytes(std::string_view bytes) const {
  std::size_t length = checked_length(bytes);
  std::vector<std::size_t> lengths(size());
  state_->run({detail::Kind::all_gather, length_buffer(length), lengths_buffer(lengths)},
              bytes_form);
  std::string joined = room_for(lengths);
  state_->run({detail::Kind::all_gather, bytes, joined, {}, 0, true, {}, lengths}, bytes_form);
  return split(joined, lengths);
}

std::vector<std::string> Group::gather_bytes(std::string_view bytes, Rank root) const {
  std::size_t length = checked_length(bytes);
  std::vector<std::size_t> lengths(size());
  state_->run({detail::Kind::gather, length_buffer(length), lengths_buffer(lengths), {}, root},
              bytes_form);
  std::vector<std::size_t> sent(lengths.size());
  sent[root] = length;
  std::string joined = room_for(lengths);
  state_->run({detail::Kind::all_to_all, bytes, joined, {}, 0, true, sent, lengths}, bytes_form);
  return rank() == root ? split(joined, lengths) : std::vector<std::string>();
}

std::string Group::scatter_bytes(std::span<const std::string> strings, Rank root) const {
  std::vector<std::size_t> lengths(size());
  std::string joined;
  if (rank() == root) {
    require(strings.size() == lengths.size(),
            "scatter_bytes: there are {} strings, but the group has {} ranks", strings.size(),
            lengths.size());
    for (std::size_t i = 0; i < strings.size(); ++i) lengths[i] = checked_length(strings[i]);
    for (const std::string& each : strings) joined += each;
  }
  std::size_t length = 0;
  state_->run({detail::Kind::scatter, lengths_buffer(lengths), length_buffer(length), {}, root},
              bytes_form);
  std::vector<std::size_t> expected(lengths.size());
  expected[root] = length;
  std::string result = room_for(length);
  state_->run({detail::Kind::all_to_all, joined, result, {}, 0, true, lengths, expected},
              bytes_form);
  return result;
}

void Group::send_bytes(std::string_view bytes, Rank peer) const {
  std::size_t length = checked_length(bytes);
  state_->run({detail::Kind::send, length_buffer(length), {}, {}, peer}, bytes_form);
  state_->run({detail::Kind::send, bytes, {}, {}, peer}, bytes_form);
}

std::string Group::recv_bytes(Rank peer) const {
  std::size_t length = 0;
  state_->run({detail::Kind::recv, {}, length_buffer(length), {}, peer}, bytes_form);
  std::string result = room_for(length);
  state_->run({detail::Kind::recv, {}, result, {}, peer}, bytes_form);
  return result;
}

}  // namespace regroup
