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

/// The first stage of every operation in a hierarchical group, and the whole of a small operation.
///
/// Members pass their signatures and their inputs (their "terms") through shared memory to the
/// first member of their machine, its node leader. The node leaders pass them up a tree, and the
/// result comes down the same way. On H machines that takes 2 (H - 1) messages in 2 log8(H) hops,
/// and only node leaders need a connection. Integer terms are combined on the way up. Other terms
/// are gathered, and are combined at the root so as to keep rank order.
///
/// No call blocks. One thread at a time.
class Tree final : transport::Consumer {
 public:
  /// `topology` must outlive the tree. Throws as Channel's constructor does.
  Tree(transport::Fabric& fabric, int group, std::span<const int> entries, std::uint32_t membership,
       const Topology& topology);

  /// `operation` has been validated, and must stay valid until done().
  void begin(const Operation& operation, const Signature& signature);

  /// Whether the tree runs the whole operation. If not, it only checks that all members have begun
  /// the same one, and a Schedule must follow.
  bool carries_operation() const noexcept { return mode_ != Mode::agree; }

  /// send() takes the way up and receive() the way down. Each returns whether it got further. They
  /// throw PeerError. receive() throws MismatchError on every member, before any output is touched.
  bool send();
  bool receive();

  bool has_sent() const noexcept { return phase_ != Phase::up; }
  bool done() const noexcept { return phase_ == Phase::done; }

  // These are Channel's functions of the same names, over all of the tree's channels.
  bool flushed() const;
  std::vector<int> awaited() const;

 private:
  /// What travels up: only signatures (agree), also reduced terms (combine), or all terms (gather).
  enum class Mode : std::uint8_t { agree, combine, gather };
  enum class Phase : std::uint8_t { up, down, done };

  /// A range of machines. The node leader of the first machine is the root of the subtree.
  struct Subtree {
    int first = 0;
    int end = 0;
  };

  struct Child {
    Subtree subtree;
    transport::Channel& channel;
  };

  /// Two members whose signatures differ. It travels in place of the terms or the result.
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
  const std::vector<int>& local_members_;  // This machine's members, including this one.
  const bool is_node_leader_;
  std::list<transport::Channel> channels_;  // Owns the channels that the next three refer to.
  transport::Channel* local_ = nullptr;     // Null if this member is alone on its machine.
  transport::Channel* parent_ = nullptr;    // Null except on a node leader below the root.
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
