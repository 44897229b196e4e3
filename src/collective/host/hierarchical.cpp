#include "src/collective/host/hierarchical.hpp"

#include <algorithm>
#include <cstring>

#include "src/kernels/dispatch.hpp"
#include "src/kernels/reduce.hpp"

namespace regroup::collective {
namespace {

constexpr std::size_t first_offset = transport::Channel::payload_offset(transport::max_chunk_bytes);

/// Turns sums into averages, with the same rounding as kernels::reduce().
template <class T>
struct Divide {
  template <ReduceOp>
  static void run(void* sums, std::size_t count, std::int64_t terms) {
    if constexpr (std::is_arithmetic_v<T>) {
      using Divisor = std::conditional_t<std::is_integral_v<T>, std::int64_t, T>;
      for (T& sum : std::span(static_cast<T*>(sums), count)) {
        sum = static_cast<T>(sum / static_cast<Divisor>(terms));
      }
    }
  }
};

}  // namespace

HierarchicalAlgorithm::HierarchicalAlgorithm(transport::Channel& channel, const Topology& topology)
    : channel_(channel),
      topology_(topology),
      self_(channel.self()),
      machine_(topology.machine_of[self_]),
      local_members_(topology.members[machine_]),
      rails_(static_cast<int>(std::ranges::min(topology.members, {}, std::ranges::size).size())),
      rail_(static_cast<int>(std::ranges::find(local_members_, self_) - local_members_.begin())),
      slices_(channel.size()) {}

void HierarchicalAlgorithm::turn(std::uint64_t number, std::byte* slot,
                                 const transport::Label& label) {
  std::fill(slices_.begin(), slices_.end(), transport::Channel::Slice{.omitted = true});
  for (const int partner : partners_) slices_[partner].omitted = false;
  work(static_cast<std::int64_t>(number), slot);
  last_slot_ = slot;
  if (number != 0) channel_.consume();
  if (slot == nullptr) return;
  channel_.post(label, slices_);
  for (int member = 0; member < channel_.size(); ++member) {
    if (slices_[member].omitted && channel_.is_remote(member)) channel_.skip(member);
  }
}

const std::byte* HierarchicalAlgorithm::from(int member, std::size_t offset) const noexcept {
  return member == self_ ? last_slot_ + offset : channel_.payload(member, offset);
}

RingGather::RingGather(transport::Channel& channel, const Topology& topology)
    : HierarchicalAlgorithm(channel, topology),
      previous_((machine_ + topology.machines() - 1) % topology.machines()),
      next_((machine_ + 1) % topology.machines()),
      offsets_(rails_) {
  sources_.reserve(channel.size());
}

std::uint64_t RingGather::plan(const Operation& operation, DataType type) {
  list_sources(operation, size_of(type));
  const int machines = topology_.machines();
  std::size_t longest = 0;
  for (std::size_t i = 0; i < sources_.size(); ++i) {
    Source& source = sources_[i];
    source.rail = static_cast<int>(i % rails_);
    source.distance = (machine_ + machines - topology_.machine_of[source.member]) % machines;
    longest = std::max(longest, source.block.size());
  }
  std::ranges::sort(sources_, {}, [](const Source& s) { return std::pair(s.distance, s.member); });
  partners_.clear();
  if (rail_ < std::min<int>(rails_, static_cast<int>(sources_.size()))) {
    partners_ = {node_leader(previous_, rail_), node_leader(next_, rail_)};
  }
  chunk_bytes_ = std::min(transport::max_chunk_bytes / chunks_in(sources_.size(), rails_), longest);
  return chunks_in(longest, chunk_bytes_) + machines;
}

void RingGather::list_sources(const Operation& operation, std::size_t element) {
  sources_.clear();
  input_ = bytes_of(operation.input);
  Bytes rest = bytes_of(operation.output);
  if (operation.kind == Kind::broadcast) {
    if (operation.peer != self_) input_ = {};
    sources_.push_back({operation.peer, rest});
    return;
  }
  for (int member = 0; member < channel_.size(); ++member) {
    const std::size_t bytes =
        operation.uneven ? operation.output_counts[member] * element : input_.size();
    if (bytes != 0) sources_.push_back({member, rest.first(bytes)});
    rest = rest.subspan(bytes);
  }
}

std::size_t RingGather::rail_at() const noexcept { return first_offset + chunk_bytes_; }

/// Chunk c of a source is in the source's own slot in round c. It is in the slot of the node leader
/// d machines further on in round c + 1 + d, and is copied to that machine's outputs a turn later.
void RingGather::work(std::int64_t turn, std::byte* slot) {
  if (const ConstBytes own = chunk_of(input_, turn, chunk_bytes_); !own.empty()) {
    std::memcpy(slot + first_offset, own.data(), own.size());
  }
  if (!partners_.empty() && slot != nullptr) forward(turn, slot + rail_at());
  collect(turn);
}

/// A node leader's part of a turn. Its slot gets the chunks of this machine's sources, followed by
/// the chunks from the previous machine in the order in which they came. It sends them to the next
/// machine, except for the last ones, which have been all the way around the ring.
void RingGather::forward(std::int64_t turn, std::byte* slot) {
  std::size_t own = 0;
  std::size_t all = 0;
  std::size_t onward = 0;
  for (const Source& source : sources_) {
    if (source.rail != rail_) continue;
    const std::size_t bytes =
        chunk_of(source.block, turn - 1 - source.distance, chunk_bytes_).size();
    if (source.distance == 0 && bytes != 0) {
      std::memcpy(slot + own, from(source.member, first_offset), bytes);
      own += bytes;
    }
    all += bytes;
    if (source.distance < topology_.machines() - 1) onward = all;
  }
  if (all != own) std::memcpy(slot + own, from(node_leader(previous_, rail_), 0), all - own);
  send(node_leader(next_, rail_), slot, onward);
}

/// Copies the chunks that this machine's node leaders posted in the previous round to the output.
void RingGather::collect(std::int64_t turn) {
  std::ranges::fill(offsets_, rail_at());
  for (const Source& source : sources_) {
    const Bytes chunk = chunk_of(source.block, turn - 2 - source.distance, chunk_bytes_);
    const std::size_t offset =
        std::exchange(offsets_[source.rail], offsets_[source.rail] + chunk.size());
    const bool is_in_place = source.member == self_ && source.block.data() == input_.data();
    if (chunk.empty() || is_in_place) continue;
    std::memcpy(chunk.data(), from(node_leader(machine_, source.rail), offset), chunk.size());
  }
}

ChainReduce::ChainReduce(transport::Channel& channel, const Topology& topology)
    : HierarchicalAlgorithm(channel, topology),
      last_(topology.machines() - 1),
      bounds_(channel.size() + 1) {
  terms_.reserve(local_members_.size() + 1);
  if (rail_ < rails_ && machine_ > 0) partners_.push_back(node_leader(machine_ - 1, rail_));
  if (rail_ < rails_ && machine_ < last_) partners_.push_back(node_leader(machine_ + 1, rail_));
}

std::uint64_t ChainReduce::plan(const Operation& operation, DataType type) {
  // The result must have the bits of a reduction in rank order. Integers give those in any order,
  // but floats only if each machine's ranks are consecutive. 16-bit floats never do, because the
  // partial results would be rounded.
  const bool is_float = type == DataType::float32 || type == DataType::float64;
  if (type == DataType::float16 || type == DataType::bfloat16) return 0;
  if (is_float && !topology_.contiguous) return 0;
  scatters_ = operation.kind == Kind::reduce_scatter;
  input_ = bytes_of(operation.input);
  output_ = bytes_of(operation.output);
  type_ = type;
  op_ = operation.op;
  for (int member = 0; scatters_ && member < channel_.size(); ++member) {
    bounds_[member + 1] =
        bounds_[member] +
        (operation.uneven ? operation.input_counts[member] * size_of(type) : output_.size());
  }
  from_next_ = {0, wanted_up_to(machine_)};
  to_previous_ = {0, wanted_up_to(machine_ - 1)};
  constexpr std::size_t line = 64;
  chunk_bytes_ =
      std::min(channel_.chunk_bytes(rails_ + 2), chunks_in(input_.size(), rails_ * line) * line);
  return chunks_in(input_.size(), rails_ * chunk_bytes_) + std::uint64_t{2} * last_ + 1;
}

/// The end of the last block of the result that any member of `machine`, or of an earlier machine,
/// receives. Nothing beyond it has to travel back that far.
std::size_t ChainReduce::wanted_up_to(int machine) const noexcept {
  if (!scatters_) return input_.size();
  std::size_t end = 0;
  for (; machine >= 0; --machine) end = std::max(end, block(topology_.members[machine].back()).end);
  return end;
}

ChainReduce::Range ChainReduce::Range::within(Range other) const noexcept {
  const std::size_t start = std::max(begin, other.begin);
  return {start, std::max(start, std::min(end, other.end))};
}

ChainReduce::Range ChainReduce::chunk(std::int64_t stripe, int rail) const noexcept {
  if (stripe < 0) return {};
  const std::size_t begin = (stripe * rails_ + rail) * chunk_bytes_;
  return Range{begin, begin + chunk_bytes_}.within({0, input_.size()});
}

std::size_t ChainReduce::terms_at(int rail) const noexcept {
  return first_offset + rail * chunk_bytes_;
}

/// Each hop along the chain takes a turn, so machine m starts on a stripe m turns after machine 0.
void ChainReduce::work(std::int64_t turn, std::byte* slot) {
  const std::int64_t finished = turn - last_ - 1;  // The stripe that the last machine completes.
  stage_terms(turn - machine_, slot);
  if (rail_ < rails_) add_terms(turn - machine_ - 1, slot);
  const std::int64_t returning = finished - (last_ - machine_);
  if (rail_ < rails_) return_results(returning, slot);
  collect(returning - 1, scatters_ ? block(self_) : from_next_);
}

void ChainReduce::stage_terms(std::int64_t stripe, std::byte* slot) {
  for (int rail = 0; rail < rails_; ++rail) {
    const Range range = chunk(stripe, rail);
    // A node leader reads its own term straight from its input.
    if (range.size() == 0 || rail == rail_) continue;
    std::memcpy(slot + terms_at(rail), input_.data() + range.begin, range.size());
  }
}

void ChainReduce::add_terms(std::int64_t stripe, std::byte* slot) {
  const Range range = chunk(stripe, rail_);
  if (range.size() == 0) return;
  terms_.clear();
  if (machine_ > 0) terms_.push_back(from(node_leader(machine_ - 1, rail_), partial_at()));
  for (const int member : local_members_) {
    terms_.push_back(member == self_ ? input_.data() + range.begin : from(member, terms_at(rail_)));
  }
  std::byte* result = slot + (machine_ == last_ ? result_at() : partial_at());
  const std::size_t count = range.size() / size_of(type_);
  kernels::reduce(terms_, result, count, type_, op_ == ReduceOp::avg ? ReduceOp::sum : op_);
  if (machine_ != last_) return send(node_leader(machine_ + 1, rail_), result, range.size());

  if (op_ == ReduceOp::avg) {
    kernels::dispatch<Divide>(type_, op_, result, count, std::int64_t{channel_.size()});
  }
}

void ChainReduce::return_results(std::int64_t stripe, std::byte* slot) {
  const Range range = chunk(stripe, rail_);
  const std::size_t bytes = range.within(from_next_).size();
  if (bytes == 0) return;
  if (machine_ != last_) {
    std::memcpy(slot + result_at(), from(node_leader(machine_ + 1, rail_), result_at()), bytes);
  }
  if (machine_ > 0)
    send(node_leader(machine_ - 1, rail_), slot + result_at(), range.within(to_previous_).size());
}

/// Copies a stripe of the result from this machine's node leaders. The output holds the range
/// `wanted` of the result.
void ChainReduce::collect(std::int64_t stripe, Range wanted) {
  for (int rail = 0; rail < rails_; ++rail) {
    const Range range = chunk(stripe, rail);
    const Range part = range.within(wanted);
    if (part.size() == 0) continue;
    std::memcpy(output_.data() + (part.begin - wanted.begin),
                from(node_leader(machine_, rail), result_at() + (part.begin - range.begin)),
                part.size());
  }
}

}  // namespace regroup::collective
