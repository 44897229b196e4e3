#include "src/collective/host/tree.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>

#include "src/kernels/reduce.hpp"

namespace regroup::collective {
namespace {

using transport::Channel;
using transport::Label;

constexpr int fan_out = 8;

/// A larger reduction is faster if all members share the work than if the node leaders do it.
constexpr std::size_t most_combined_bytes = 64 << 10;

/// The `from` and `to` in the ChannelKey of the tree's channels, which sets them apart from the
/// group's other channels. They can all have the same key, because no two have a peer in common.
constexpr int tree_end = -2;

/// The label of a round that carries a MismatchNotice. No signature has these bits.
constexpr Label mismatch_label{UINT64_MAX, UINT64_MAX, UINT64_MAX};

}  // namespace

Tree::Tree(transport::Fabric& fabric, int group, std::span<const int> entries,
           std::uint32_t membership, const Topology& topology)
    : topology_(topology),
      local_members_(topology.members[topology.machine_of[topology.self]]),
      is_node_leader_(local_members_.front() == topology.self) {
  const auto open = [&](std::vector<int> members) -> Channel& {
    for (int& member : members) member = entries[member];
    return channels_.emplace_back(fabric, transport::ChannelKey{group, tree_end, tree_end}, members,
                                  membership, static_cast<Consumer&>(*this));
  };
  if (local_members_.size() > 1) local_ = &open(local_members_);
  if (!is_node_leader_) return;

  // Walk down from the root to this machine's subtree. In the channel of an edge, the parent is
  // member 0 and the child is member 1.
  const auto node_leader = [&](int machine) { return topology.members[machine].front(); };
  const auto branch = [](Subtree tree, int index) {
    const int rest = tree.end - tree.first - 1;
    return Subtree{tree.first + 1 + rest * index / fan_out,
                   tree.first + 1 + rest * (index + 1) / fan_out};
  };
  const int machine = topology.machine_of[topology.self];
  Subtree own{0, topology.machines()};
  while (own.first != machine) {
    int index = 0;
    while (branch(own, index).end <= machine) ++index;
    const Subtree above = std::exchange(own, branch(own, index));
    if (own.first == machine) parent_ = &open({node_leader(above.first), topology.self});
  }
  for (int index = 0; index < fan_out; ++index) {
    const Subtree below = branch(own, index);
    if (below.first == below.end) continue;
    children_.push_back({below, open({topology.self, node_leader(below.first)})});
  }
}

void Tree::begin(const Operation& operation, const Signature& signature) {
  operation_ = &operation;
  signature_ = signature;
  phase_ = Phase::up;
  mismatch_.reset();

  const bool is_reduction = reduces(operation.kind);
  result_bytes_ = operation.input.bytes();
  mode_ = Mode::combine;
  if (operation.kind == Kind::barrier ||
      (is_reduction && !is_floating(signature_.type) && operation.op != ReduceOp::avg &&
       result_bytes_ <= most_combined_bytes)) {
    return;
  }
  mode_ = Mode::gather;
  const std::size_t all_terms = term_bytes({0, topology_.machines()});
  if (!is_reduction) result_bytes_ = all_terms;
  if (operation.kind != Kind::all_to_all && all_terms <= transport::max_chunk_bytes) return;
  mode_ = Mode::agree;
  result_bytes_ = 0;
}

/// How many bytes `member` gives to its node leader.
std::size_t Tree::term_bytes(int member) const noexcept {
  if (mode_ == Mode::agree) return 0;
  const Operation& operation = *operation_;
  const std::size_t element = size_of(signature_.type);
  switch (operation.kind) {
    case Kind::broadcast: return member == operation.peer ? signature_.count * element : 0;
    case Kind::scatter:
      return member == operation.peer ? signature_.count * element * topology_.size() : 0;
    case Kind::all_gather:
      return operation.uneven ? operation.output_counts[member] * element : operation.input.bytes();
    default: return operation.input.bytes();
  }
}

/// How many bytes the root of `subtree` sends to its parent.
std::size_t Tree::term_bytes(Subtree subtree) const noexcept {
  if (mode_ != Mode::gather) return result_bytes_;
  std::size_t bytes = 0;
  for (int machine = subtree.first; machine < subtree.end; ++machine) {
    for (const int member : topology_.members[machine]) bytes += term_bytes(member);
  }
  return bytes;
}

Label Tree::label() const noexcept {
  return mismatch_ ? mismatch_label : std::bit_cast<Label>(signature_);
}

ConstBytes Tree::payload_or_notice(ConstBytes payload) const noexcept {
  return mismatch_ ? std::as_bytes(std::span(&*mismatch_, 1)) : payload;
}

void Tree::post(Channel& edge, ConstBytes payload) const {
  const std::array<Channel::Slice, 2> slices{{{payload}, {payload}}};
  edge.post(label(), slices);
}

void Tree::post_locally(ConstBytes payload) {
  if (!payload.empty()) {
    const std::size_t offset = Channel::payload_offset(payload.size());
    std::memcpy(local_->stage(offset + payload.size()) + offset, payload.data(), payload.size());
  }
  local_->post(label(), {});
}

// The way up the tree.

bool Tree::send() {
  if (phase_ != Phase::up) return false;
  if (is_node_leader_ ? !has_all_terms() : !local_->writable()) return false;
  phase_ = Phase::down;
  if (!is_node_leader_) {
    post_locally(bytes_of(operation_->input).first(term_bytes(topology_.self)));
    return true;
  }
  collect();
  if (parent_ != nullptr) {
    post(*parent_, payload_or_notice(collected_));
  } else {
    if (!mismatch_) finish_at_root();
    pass_down(result_);
  }
  return true;
}

/// Asks every channel, even after one has said no, so that each can later report whom it awaits.
bool Tree::has_all_terms() {
  bool has_all = parent_ == nullptr || parent_->writable();
  const auto ask = [&](Channel& channel) {
    has_all = channel.writable() && channel.arrived() && has_all;
  };
  if (local_ != nullptr) ask(*local_);
  for (Child& child : children_) ask(child.channel);
  return has_all;
}

/// Records a mismatch if `member`'s label differs from this member's signature, or if it announces
/// a notice in `payload`. The first mismatch wins.
void Tree::compare(int member, const Label& label, const std::byte* payload) {
  if (mismatch_) return;
  if (label == mismatch_label) {
    std::memcpy(static_cast<void*>(&mismatch_.emplace(MismatchNotice{})), payload,
                sizeof(MismatchNotice));
  } else if (const auto theirs = std::bit_cast<Signature>(label); theirs != signature_) {
    mismatch_ = {{topology_.self, member}, {signature_, theirs}};
  }
}

/// Compares the signatures of this node leader's subtree. Then combines its terms in `collected_`,
/// or concatenates them there machine by machine.
void Tree::collect() {
  for (int i = 1; i < std::ssize(local_members_); ++i) {
    compare(local_members_[i], local_->label(i), nullptr);
  }
  for (const Child& child : children_) {
    const Channel& edge = child.channel;
    compare(topology_.members[child.subtree.first].front(), edge.label(1), edge.payload(1, 0));
  }
  terms_.clear();
  collected_.clear();
  if (mismatch_) return;

  const auto add = [&](const void* term, std::size_t bytes) {
    const auto* start = static_cast<const std::byte*>(term);
    if (mode_ == Mode::combine) return terms_.push_back(term);
    collected_.insert(collected_.end(), start, start + bytes);
  };
  add(operation_->input.data(), term_bytes(topology_.self));
  for (int i = 1; i < std::ssize(local_members_); ++i) {
    const std::size_t bytes = term_bytes(local_members_[i]);
    add(local_->payload(i, Channel::payload_offset(bytes)), bytes);
  }
  for (const Child& child : children_) {
    add(child.channel.payload(1, 0), term_bytes(child.subtree));
  }
  if (mode_ != Mode::combine || result_bytes_ == 0) return;
  collected_.resize(result_bytes_);
  kernels::reduce(terms_, collected_.data(), operation_->input.count(), signature_.type,
                  operation_->op);
}

/// Makes `result_` from the terms of all members, which it takes in rank order.
void Tree::finish_at_root() {
  if (mode_ != Mode::gather || result_bytes_ == 0) return result_.swap(collected_);
  terms_.resize(topology_.size());
  const std::byte* next = collected_.data();
  for (const std::vector<int>& machine : topology_.members) {
    for (const int member : machine)
      terms_[member] = std::exchange(next, next + term_bytes(member));
  }
  result_.resize(result_bytes_);
  if (reduces(operation_->kind)) {
    return kernels::reduce(terms_, result_.data(), operation_->input.count(), signature_.type,
                           operation_->op);
  }
  std::byte* place = result_.data();
  for (int member = 0; member < topology_.size(); ++member) {
    place = std::copy_n(static_cast<const std::byte*>(terms_[member]), term_bytes(member), place);
  }
}

// The way down the tree.

bool Tree::receive() {
  if (phase_ != Phase::down) return false;
  if (is_node_leader_ && parent_ == nullptr) {
    deliver(result_);
    return true;
  }
  Channel& above = is_node_leader_ ? *parent_ : *local_;
  if (!above.arrived()) return false;
  const bool is_notice = above.label(0) == mismatch_label;
  const std::size_t bytes = is_notice ? sizeof(MismatchNotice) : result_bytes_;
  const ConstBytes result{above.payload(0, Channel::payload_offset(bytes)), bytes};
  mismatch_.reset();  // Every member reports the mismatch that the root has chosen.
  if (is_notice) compare(0, mismatch_label, result.data());
  if (is_node_leader_) pass_down(result);
  deliver(result);
  above.consume();
  return true;
}

void Tree::pass_down(ConstBytes result) {
  for (Child& child : children_) {
    post(child.channel, payload_or_notice(result));
    child.channel.consume();
  }
  if (local_ == nullptr) return;
  post_locally(payload_or_notice(result));
  local_->consume();
}

void Tree::deliver(ConstBytes result) {
  if (mismatch_) {
    const auto& [members, signatures] = *mismatch_;
    throw MismatchError::between(members[0], signatures[0], members[1], signatures[1]);
  }
  phase_ = Phase::done;
  const Operation& operation = *operation_;
  const bool is_source = operation.kind == Kind::broadcast && operation.peer == topology_.self;
  if (mode_ == Mode::agree || is_source || operation.output.bytes() == 0) return;
  std::size_t offset = 0;
  if (operation.kind == Kind::scatter || operation.kind == Kind::reduce_scatter) {
    const Counts before = operation.input_counts.first(operation.uneven ? topology_.self : 0);
    offset = operation.uneven ? std::reduce(before.begin(), before.end()) * size_of(signature_.type)
                              : topology_.self * operation.output.bytes();
  }
  std::memcpy(operation.output.data(), result.data() + offset, operation.output.bytes());
}

/// Asks every channel, even after one has said no, since a failed send is thrown only on request.
bool Tree::flushed() const {
  return std::ranges::count_if(channels_, &Channel::flushed) == std::ssize(channels_);
}

std::vector<int> Tree::awaited() const {
  std::vector<int> entries;
  for (const Channel& channel : channels_) {
    std::ranges::copy(channel.awaited(), std::back_inserter(entries));
  }
  return entries;
}

}  // namespace regroup::collective
