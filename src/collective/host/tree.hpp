#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <list>
#include <optional>
#include <span>
#include <vector>

#include "src/collective/host/exchange.hpp"
#include "src/collective/host/topology.hpp"
#include "src/collective/signature.hpp"
#include "src/transport/channel.hpp"

namespace regroup::collective {

/// How every operation of a group on many machines begins, and all there is to a small one.
///
/// Members give their signature and terms to their machine's first, the leader, through shared
/// memory. Leaders pass them up a tree, and the result comes down the same way. On H machines that
/// is 2 (H - 1) messages in 2 log8(H) hops, and only leaders need a connection. Integers are
/// combined on the way. Other terms are gathered, and combined at the root in rank order.
///
/// Nothing blocks. One thread at a time.
class Tree final : transport::Consumer {
 public:
  /// `topology` must outlive it. Throws as a Channel does.
  Tree(transport::Fabric& fabric, int group, std::span<const int> entries, std::uint32_t membership,
       const Topology& topology);

  /// `task` has been validated, and stays valid until done().
  void begin(const Operation& operation, const Signature& signature);

  /// If not, the tree only shows that all have begun the same operation.
  bool carries_operation() const noexcept { return mode_ != Mode::agree; }

  /// The way up, and the way down. Each returns whether it got further. They throw PeerError, and
  /// receive() throws Disagreement on every member, before any output is touched.
  bool send();
  bool receive();

  bool has_sent() const noexcept { return phase_ != Phase::up; }
  bool done() const noexcept { return phase_ == Phase::done; }

  // As for a Channel.
  bool flushed() const;
  std::vector<int> awaited() const;

 private:
  enum class Mode : std::uint8_t { agree, combine, gather };
  enum class Phase : std::uint8_t { up, down, done };

  /// A range of machines. The first one's leader is the parent of the others, or their ancestor.
  struct Subtree {
    int first = 0;
    int end = 0;
  };

  struct Child {
    Subtree subtree;
    transport::Channel& channel;
  };

  /// Travels in place of terms or a result.
  struct MismatchNotice {
    std::array<int, 2> members;
    std::array<Signature, 2> signatures;
  };

  void read(int /*member*/) noexcept override {}

  std::size_t term_bytes(int member) const noexcept;
  std::size_t term_bytes(Subtree subtree) const noexcept;
  bool has_all_terms();
  void compare(int member, const transport::Label& label, const std::byte* payload);
  void collect();
  void finish_at_root();
  void post_locally(ConstBytes payload);
  void post(transport::Channel& edge, ConstBytes payload) const;
  void pass_down(ConstBytes result);
  void deliver(ConstBytes result);
  transport::Label label() const noexcept;
  ConstBytes payload_or_notice(ConstBytes payload) const noexcept;

  const Topology& topology_;
  const std::vector<int>& local_members_;  ///< This member among them.
  const bool is_node_leader_;
  std::list<transport::Channel> channels_;
  transport::Channel* local_ = nullptr;
  transport::Channel* parent_ = nullptr;
  std::vector<Child> children_;

  const Operation* operation_ = nullptr;
  Signature signature_;
  Mode mode_ = Mode::agree;
  Phase phase_ = Phase::done;
  std::size_t result_bytes_ = 0;
  std::optional<MismatchNotice> mismatch_;
  std::vector<const void*> terms_;
  std::vector<std::byte> collected_;
  std::vector<std::byte> result_;
};

}  // namespace regroup::collective
