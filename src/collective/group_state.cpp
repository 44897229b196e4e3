#include "src/collective/group_state.hpp"

#include <algorithm>

#include "src/base/check.hpp"
#include "src/base/checksum.hpp"
#include "src/collective/validate.hpp"

namespace regroup::detail {

void GroupState::assign(std::vector<Rank> ranks, int self) {
  ranks_ = std::move(ranks);
  const auto found = std::ranges::find(ranks_, self);
  rank_ = found == ranks_.end() ? -1 : static_cast<Rank>(found - ranks_.begin());
  membership_ = static_cast<std::uint32_t>(checksum(ranks_.data(), ranks_.size() * sizeof(Rank)));
  collective_queue_ = nullptr;
}

void GroupState::log(const Operation& operation, bool is_sent) const {
  const Kind kind = operation.kind;
  if ((index_ & collective::side_channel_bit) != 0 || kind == (is_sent ? Kind::recv : Kind::send)) {
    return;
  }
  {
    const auto lock = engine_->lock();
    const bool is_from_root = kind == Kind::broadcast || kind == Kind::scatter;
    if (collective::has_root(kind) && is_from_root == is_sent && operation.peer != rank_) return;
    std::span<const Rank> peers = ranks_;
    if (collective::is_point_to_point(kind) && operation.peer >= 0 && operation.peer < size()) {
      peers = peers.subspan(operation.peer, 1);
    }
    if (!engine_->exchanges().covers(index_, peers)) return;
  }
  engine_->exchanges().add(is_sent ? operation.input : operation.output, is_sent);
}

Operation GroupState::admit(const Operation& operation) const {
  const std::string_view name = collective::to_string(operation.kind);
  engine_->admit(name_, name);
  require(rank_ >= 0, "{}: this member is not in group {}", name, name_);
  return collective::validated(operation, rank_, size());
}

Operation GroupState::admit_single(const Operation& operation) const {
  const Operation admitted = admit(operation);
  require(!collective::is_point_to_point(operation.kind) || operation.peer != rank_,
          "rank {} can only send to itself in a Batch that also holds the recv", rank_);
  return admitted;
}

transport::ChannelKey GroupState::channel_of(const Operation& operation) const noexcept {
  if (operation.kind == Kind::send) return {index_, ranks_[rank_], ranks_[operation.peer]};
  if (operation.kind == Kind::recv) return {index_, ranks_[operation.peer], ranks_[rank_]};
  return {index_};
}

collective::TaskQueue& GroupState::find_queue(const Operation& operation) {
  const bool is_message = collective::is_point_to_point(operation.kind);
  const transport::ChannelKey key = channel_of(operation);
  collective::TaskQueue* queue = engine_->find(key);
  if (queue == nullptr) {
    std::vector<int> entries = is_message ? std::vector{key.from, key.to} : ranks_;
    if (is_message && key.from == key.to) entries.pop_back();
    queue = &engine_->open({name_, key, std::move(entries), membership_});
  }
  if (!is_message) collective_queue_ = queue;
  return *queue;
}

}  // namespace regroup::detail
