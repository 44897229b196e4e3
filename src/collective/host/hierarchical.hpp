#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "src/collective/host/exchange.hpp"
#include "src/collective/host/topology.hpp"
#include "src/collective/operation.hpp"
#include "src/transport/channel.hpp"

namespace regroup::collective {

/// An algorithm that sends each byte between two machines once, and not once a rank: one member
/// takes it off the network, and its neighbours read it from that member's slot. Those members, the
/// agents, form parallel rails from machine to machine. Each talks only to the two next on its
/// rail.
///
/// Members move in step. Turn t reads round t - 1, if there is one, and fills the slot of round t,
/// if there is one; so there is one turn more than there are rounds, and no scratch memory.
class HierarchicalAlgorithm {
 public:
  virtual ~HierarchicalAlgorithm() = default;

  /// Returns the rounds that it needs, or 0 if it cannot run `operation`. All members return the
  /// same. `operation` stays valid until the last turn.
  virtual std::uint64_t plan(const Operation& operation, DataType type) = 0;

  /// `slot` is from Channel::stage(), and null in the last turn.
  void turn(std::uint64_t number, std::byte* slot, const transport::Label& label);

 protected:
  HierarchicalAlgorithm(transport::Channel& channel, const Topology& topology);

  virtual void work(std::int64_t turn, std::byte* slot) = 0;

  /// What lies at `offset` in a member's slot of the last round. From another machine, that must be
  /// where its slice for this member starts.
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
  const std::vector<int>& local_members_;  ///< This member among them.
  const int rails_;
  const int rail_;  ///< This member's, if below `rails_`.
  /// On other machines. They get a message in every round, so that none runs far ahead.
  std::vector<int> partners_;

 private:
  std::vector<transport::Channel::Slice> slices_;
  const std::byte* last_slot_ = nullptr;
};

/// all_gather and broadcast. Each source's pieces travel round the ring of machines on one rail.
class RingGather final : public HierarchicalAlgorithm {
 public:
  RingGather(transport::Channel& channel, const Topology& topology);

  std::uint64_t plan(const Operation& operation, DataType type) override;

 private:
  struct Source {
    int member = 0;
    Bytes block;
    int rail = 0;
    int distance = 0;  ///< In machines, from its own to this member's.
  };

  void list_sources(const Operation& operation, std::size_t element);
  void work(std::int64_t turn, std::byte* slot) override;
  void forward(std::int64_t turn, std::byte* slot);
  void collect(std::int64_t turn);

  /// A slot holds a piece of its member's own block, and then one of each source on its rail.
  std::size_t rail_at() const noexcept;

  const int previous_;  // Machines.
  const int next_;
  std::vector<Source> sources_;       // Nearest first.
  std::vector<std::size_t> offsets_;  // For each rail.
  ConstBytes input_;
  std::size_t chunk_bytes_ = 0;
};

/// all_reduce and reduce_scatter. Each machine adds its terms to the partial result of the one
/// before it, which keeps rank order where ranks are contiguous. The results then travel back along
/// the chain, as far as they are wanted. Every chunk is split among the rails, so that a machine's
/// members share the work.
class ChainReduce final : public HierarchicalAlgorithm {
 public:
  ChainReduce(transport::Channel& channel, const Topology& topology);

  std::uint64_t plan(const Operation& operation, DataType type) override;

 private:
  /// Bytes of the whole buffer.
  struct Range {
    std::size_t begin = 0;
    std::size_t end = 0;

    std::size_t size() const noexcept { return end - begin; }
    Range within(Range other) const noexcept;
  };

  Range chunk(std::int64_t stripe, int rail) const noexcept;
  Range block(int member) const noexcept { return {bounds_[member], bounds_[member + 1]}; }
  std::size_t wanted_up_to(int machine) const noexcept;

  // A slot holds a piece of its member's terms for each rail, a partial result, and a result.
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
  std::vector<std::size_t> bounds_;  // Of a reduce_scatter's blocks.

  ConstBytes input_;
  Bytes output_;
  DataType type_ = DataType::uint8;
  ReduceOp op_ = ReduceOp::sum;
  bool scatters_ = false;
  Range from_next_;    // Of the result, from the next machine,
  Range to_previous_;  // and to the one before.
  std::size_t chunk_bytes_ = 0;
};

}  // namespace regroup::collective
