#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "src/collective/host/exchange.hpp"
#include "src/collective/host/topology.hpp"
#include "src/collective/operation.hpp"
#include "src/transport/channel.hpp"

namespace regroup::collective {

/// An algorithm that sends each byte between two machines once, and not once for each rank. One
/// member of a machine, a node leader, takes the bytes off the network, and its local peers read
/// them from that member's slot.
///
/// To share the work, a machine has several node leaders: as many as the smallest machine has
/// members. The i-th node leaders of all machines form rail i, and each exchanges messages only
/// with the two next to it on its rail.
///
/// All members move in lockstep. Turn t reads round t - 1, if there is one, and fills the slot of
/// round t, if there is one. So there is one turn more than there are rounds, and no scratch
/// memory. No call blocks. One thread at a time.
class HierarchicalAlgorithm {
 public:
  virtual ~HierarchicalAlgorithm() = default;

  /// Returns how many rounds `operation` needs, or 0 if this algorithm cannot run it. All members
  /// return the same. `operation` must stay valid until the last turn.
  virtual std::uint64_t plan(const Operation& operation, DataType type) = 0;

  /// Takes turn `number`. `slot` comes from Channel::stage(), and is null in the last turn.
  void turn(std::uint64_t number, std::byte* slot, const transport::Label& label);

 protected:
  /// `topology` must outlive the algorithm.
  HierarchicalAlgorithm(transport::Channel& channel, const Topology& topology);

  /// Reads the previous round with from(), fills `slot`, and names its parts to be sent with
  /// send().
  virtual void work(std::int64_t turn, std::byte* slot) = 0;

  /// The bytes at `offset` in `member`'s slot of the previous round. If `member` is on another
  /// machine, `offset` is ignored, and the result is the part of the slot that it sent here.
  const std::byte* from(int member, std::size_t offset) const noexcept;

  /// Sends part of this round's slot to a member on another machine.
  void send(int member, const std::byte* start, std::size_t bytes) noexcept {
    slices_[member].bytes = {start, bytes};
  }

  int node_leader(int machine, int rail) const noexcept { return topology_.members[machine][rail]; }

  transport::Channel& channel_;
  const Topology& topology_;
  const int self_;
  const int machine_;
  const std::vector<int>& local_members_;  ///< This machine's members, including this one.
  const int rails_;
  const int rail_;  ///< This member is a node leader if this is below `rails_`.
  /// The node leaders next to this one on its rail. They get a message in every round, even an
  /// empty one, so that no machine runs far ahead of the others.
  std::vector<int> partners_;

 private:
  std::vector<transport::Channel::Slice> slices_;
  const std::byte* last_slot_ = nullptr;
};

/// all_gather and broadcast. The machines form a ring, and the chunks of each source travel around
/// it on one rail.
class RingGather final : public HierarchicalAlgorithm {
 public:
  RingGather(transport::Channel& channel, const Topology& topology);

  std::uint64_t plan(const Operation& operation, DataType type) override;

 private:
  /// A member that contributes a block of the output.
  struct Source {
    int member = 0;
    Bytes block;
    int rail = 0;
    int distance = 0;  ///< How many hops along the ring its machine lies before this one.
  };

  void list_sources(const Operation& operation, std::size_t element);
  void work(std::int64_t turn, std::byte* slot) override;
  void forward(std::int64_t turn, std::byte* slot);
  void collect(std::int64_t turn);

  /// A slot holds a chunk of its member's own block and then, at this offset, a chunk of each
  /// source on that member's rail.
  std::size_t rail_at() const noexcept;

  const int previous_;  // The machines before and after this one in the ring.
  const int next_;
  std::vector<Source> sources_;       // Nearest first.
  std::vector<std::size_t> offsets_;  // For each rail, how far collect() has read its slot.
  ConstBytes input_;
  std::size_t chunk_bytes_ = 0;
};

/// all_reduce and reduce_scatter. The machines form a chain. Each adds its terms to the partial
/// result of the machine before it, which keeps rank order if each machine's ranks are consecutive.
/// The results then travel back along the chain, as far as they are needed.
///
/// The buffer is pipelined in stripes. A stripe has one chunk for each rail.
class ChainReduce final : public HierarchicalAlgorithm {
 public:
  ChainReduce(transport::Channel& channel, const Topology& topology);

  std::uint64_t plan(const Operation& operation, DataType type) override;

 private:
  /// A range of bytes in the whole input, and so in the whole result.
  struct Range {
    std::size_t begin = 0;
    std::size_t end = 0;

    std::size_t size() const noexcept { return end - begin; }
    Range within(Range other) const noexcept;
  };

  Range chunk(std::int64_t stripe, int rail) const noexcept;
  Range block(int member) const noexcept { return {bounds_[member], bounds_[member + 1]}; }
  std::size_t wanted_up_to(int machine) const noexcept;

  // Offsets in a slot. It holds a chunk of its member's input for each rail, then a chunk of a
  // partial result, then a chunk of the final result.
  std::size_t terms_at(int rail) const noexcept;
  std::size_t partial_at() const noexcept { return terms_at(rails_); }
  std::size_t result_at() const noexcept { return terms_at(rails_ + 1); }

  void work(std::int64_t turn, std::byte* slot) override;
  void stage_terms(std::int64_t stripe, std::byte* slot);
  void add_terms(std::int64_t stripe, std::byte* slot);
  void return_results(std::int64_t stripe, std::byte* slot);
  void collect(std::int64_t stripe, Range wanted);

  const int last_;  // The machine that finishes the reduction.
  std::vector<const void*> terms_;
  std::vector<std::size_t> bounds_;  // Where the blocks of a reduce_scatter begin and end.

  ConstBytes input_;
  Bytes output_;
  DataType type_ = DataType::uint8;
  ReduceOp op_ = ReduceOp::sum;
  bool scatters_ = false;
  Range from_next_;    // The part of the result that the next machine sends here.
  Range to_previous_;  // The part of the result that the previous machine is sent.
  std::size_t chunk_bytes_ = 0;
};

}  // namespace regroup::collective
