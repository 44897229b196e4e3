#include "src/collective/host/hierarchical.hpp"

#include <algorithm>
#include <cstring>

#include "src/kernels/dispatch.hpp"
#include "src/kernels/reduce.hpp"

namespace regroup::collective {
namespace {

constexpr std::size_t first_offset = transport::Channel::payload_offset(transport::max_piece_bytes);

std::uint64_t pieces_in(std::size_t bytes, std::size_t piece) {
  return (bytes + piece - 1) / piece;
}

ConstBytes bytes_of(ConstBuffer buffer) {
  return {static_cast<const std::byte*>(buffer.data()), buffer.bytes()};
}

Bytes bytes_of(Buffer buffer) { return {static_cast<std::byte*>(buffer.data()), buffer.bytes()}; }

/// Empty before the first piece and after the last.
template <class Byte>
std::span<Byte> piece_of(std::span<Byte> whole, std::int64_t number, std::size_t piece) {
  if (number < 0) return {};
  const std::size_t start = std::min(number * piece, whole.size());
  return whole.subspan(start, std::min(piece, whole.size() - start));
}

/// Turns sums into averages, as kernels::reduce() would have.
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

Relay::Relay(transport::Channel& channel, const Topology& topology)
    : channel_(channel),
      topology_(topology),
      self_(channel.self()),
      machine_(topology.machine_of[self_]),
      neighbours_(topology.members[machine_]),
      rails_(static_cast<int>(std::ranges::min(topology.members, {}, std::ranges::size).size())),
      rail_(static_cast<int>(std::ranges::find(neighbours_, self_) - neighbours_.begin())),
      slices_(channel.size()) {}

void Relay::turn(std::uint64_t number, std::byte* slot, const transport::Label& label) {
  std::fill(slices_.begin(), slices_.end(), transport::Channel::Slice{.omitted = true});
  for (const int partner : partners_) slices_[partner].omitted = false;
  work(static_cast<std::int64_t>(number), slot);
  last_slot_ = slot;
  if (number != 0) channel_.consume();
  if (slot == nullptr) return;
  channel_.publish(label, slices_);
  for (int member = 0; member < channel_.size(); ++member) {
    if (slices_[member].omitted && channel_.is_remote(member)) channel_.excuse(member);
  }
}

const std::byte* Relay::from(int member, std::size_t offset) const noexcept {
  return member == self_ ? last_slot_ + offset : channel_.payload(member, offset);
}

Ring::Ring(transport::Channel& channel, const Topology& topology)
    : Relay(channel, topology),
      previous_((machine_ + topology.machines() - 1) % topology.machines()),
      next_((machine_ + 1) % topology.machines()),
      offsets_(rails_) {
  sources_.reserve(channel.size());
}

std::uint64_t Ring::plan(const Operation& operation, DataType type) {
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
    partners_ = {agent(previous_, rail_), agent(next_, rail_)};
  }
  piece_bytes_ = std::min(transport::max_piece_bytes / pieces_in(sources_.size(), rails_), longest);
  return pieces_in(longest, piece_bytes_) + machines;
}

void Ring::list_sources(const Operation& operation, std::size_t element) {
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

std::size_t Ring::rail_at() const noexcept { return first_offset + piece_bytes_; }

/// A source's piece p is in its own slot of round p, and in that of its agent d machines on in
/// round p + 1 + d.
void Ring::work(std::int64_t turn, std::byte* slot) {
  if (const ConstBytes own = piece_of(input_, turn, piece_bytes_); !own.empty()) {
    std::memcpy(slot + first_offset, own.data(), own.size());
  }
  if (!partners_.empty() && slot != nullptr) pass_on(turn, slot + rail_at());
  collect(turn);
}

/// The pieces of this machine's sources come first, and then those from the previous machine as
/// they came. All but the last, which have been round the ring, go to the next.
void Ring::pass_on(std::int64_t turn, std::byte* slot) {
  std::size_t own = 0;
  std::size_t all = 0;
  std::size_t onward = 0;
  for (const Source& source : sources_) {
    if (source.rail != rail_) continue;
    const std::size_t bytes =
        piece_of(source.block, turn - 1 - source.distance, piece_bytes_).size();
    if (source.distance == 0 && bytes != 0) {
      std::memcpy(slot + own, from(source.member, first_offset), bytes);
      own += bytes;
    }
    all += bytes;
    if (source.distance < topology_.machines() - 1) onward = all;
  }
  if (all != own) std::memcpy(slot + own, from(agent(previous_, rail_), 0), all - own);
  send(agent(next_, rail_), slot, onward);
}

void Ring::collect(std::int64_t turn) {
  std::ranges::fill(offsets_, rail_at());
  for (const Source& source : sources_) {
    const Bytes piece = piece_of(source.block, turn - 2 - source.distance, piece_bytes_);
    const std::size_t offset =
        std::exchange(offsets_[source.rail], offsets_[source.rail] + piece.size());
    const bool is_in_place = source.member == self_ && source.block.data() == input_.data();
    if (piece.empty() || is_in_place) continue;
    std::memcpy(piece.data(), from(agent(machine_, source.rail), offset), piece.size());
  }
}

Chain::Chain(transport::Channel& channel, const Topology& topology)
    : Relay(channel, topology), last_(topology.machines() - 1), bounds_(channel.size() + 1) {
  terms_.reserve(neighbours_.size() + 1);
  if (rail_ < rails_ && machine_ > 0) partners_.push_back(agent(machine_ - 1, rail_));
  if (rail_ < rails_ && machine_ < last_) partners_.push_back(agent(machine_ + 1, rail_));
}

std::uint64_t Chain::plan(const Operation& operation, DataType type) {
  // Integers combine in any order. A 16-bit partial result would have to be rounded.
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
  taken_ = {0, wanted_up_to(machine_)};
  passed_on_ = {0, wanted_up_to(machine_ - 1)};
  constexpr std::size_t line = 64;
  piece_bytes_ =
      std::min(channel_.piece_bytes(rails_ + 2), pieces_in(input_.size(), rails_ * line) * line);
  return pieces_in(input_.size(), rails_ * piece_bytes_) + std::uint64_t{2} * last_ + 1;
}

/// Where the last block ends that a member of that machine, or of an earlier one, gets.
std::size_t Chain::wanted_up_to(int machine) const noexcept {
  if (!scatters_) return input_.size();
  std::size_t end = 0;
  for (; machine >= 0; --machine) end = std::max(end, block(topology_.members[machine].back()).end);
  return end;
}

Chain::Range Chain::Range::within(Range other) const noexcept {
  const std::size_t start = std::max(begin, other.begin);
  return {start, std::max(start, std::min(end, other.end))};
}

Chain::Range Chain::piece(std::int64_t chunk, int rail) const noexcept {
  if (chunk < 0) return {};
  const std::size_t begin = (chunk * rails_ + rail) * piece_bytes_;
  return Range{begin, begin + piece_bytes_}.within({0, input_.size()});
}

std::size_t Chain::terms_at(int rail) const noexcept { return first_offset + rail * piece_bytes_; }

/// Each step along the chain takes a turn, so machine m starts on a chunk m turns after the first.
void Chain::work(std::int64_t turn, std::byte* slot) {
  const std::int64_t finished = turn - last_ - 1;  // What the last machine completes in this turn.
  offer_terms(turn - machine_, slot);
  if (rail_ < rails_) add_terms(turn - machine_ - 1, slot);
  const std::int64_t returning = finished - (last_ - machine_);
  if (rail_ < rails_) pass_back(returning, slot);
  collect(returning - 1, scatters_ ? block(self_) : taken_);
}

void Chain::offer_terms(std::int64_t chunk, std::byte* slot) {
  for (int rail = 0; rail < rails_; ++rail) {
    const Range range = piece(chunk, rail);
    // The agent reads its own term where it lies.
    if (range.size() == 0 || rail == rail_) continue;
    std::memcpy(slot + terms_at(rail), input_.data() + range.begin, range.size());
  }
}

void Chain::add_terms(std::int64_t chunk, std::byte* slot) {
  const Range range = piece(chunk, rail_);
  if (range.size() == 0) return;
  terms_.clear();
  if (machine_ > 0) terms_.push_back(from(agent(machine_ - 1, rail_), partial_at()));
  for (const int member : neighbours_) {
    terms_.push_back(member == self_ ? input_.data() + range.begin : from(member, terms_at(rail_)));
  }
  std::byte* result = slot + (machine_ == last_ ? result_at() : partial_at());
  const std::size_t count = range.size() / size_of(type_);
  kernels::reduce(terms_, result, count, type_, op_ == ReduceOp::avg ? ReduceOp::sum : op_);
  if (machine_ != last_) return send(agent(machine_ + 1, rail_), result, range.size());

  if (op_ == ReduceOp::avg) {
    kernels::dispatch<Divide>(type_, op_, result, count, std::int64_t{channel_.size()});
  }
}

void Chain::pass_back(std::int64_t chunk, std::byte* slot) {
  const Range range = piece(chunk, rail_);
  const std::size_t bytes = range.within(taken_).size();
  if (bytes == 0) return;
  if (machine_ != last_) {
    std::memcpy(slot + result_at(), from(agent(machine_ + 1, rail_), result_at()), bytes);
  }
  if (machine_ > 0)
    send(agent(machine_ - 1, rail_), slot + result_at(), range.within(passed_on_).size());
}

/// Copies results from the machine's agents. The output holds the range `wanted`.
void Chain::collect(std::int64_t chunk, Range wanted) {
  for (int rail = 0; rail < rails_; ++rail) {
    const Range range = piece(chunk, rail);
    const Range part = range.within(wanted);
    if (part.size() == 0) continue;
    std::memcpy(output_.data() + (part.begin - wanted.begin),
                from(agent(machine_, rail), result_at() + (part.begin - range.begin)), part.size());
  }
}

Relay* Hierarchy::relay_for(Kind kind) noexcept {
  if (kind == Kind::all_gather || kind == Kind::broadcast) return &ring_;
  if (kind == Kind::all_reduce || kind == Kind::reduce_scatter) return &chain_;
  return nullptr;
}

}  // namespace regroup::collective
