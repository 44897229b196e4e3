#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "src/collective/host/exchange.hpp"
#include "src/collective/host/hierarchical.hpp"
#include "src/collective/signature.hpp"
#include "src/transport/channel.hpp"

namespace regroup::collective {

/// The algorithms. Runs one operation at a time on a channel, as one exchange or as two, of which
/// the second feeds on the first, or on a Relay. Nothing blocks, and only an uneven all_to_all ever
/// allocates. One thread at a time.
class Schedule {
 public:
  /// A `wide` group has agreed on each operation through its Tree before it comes here.
  Schedule(transport::Channel& channel, const Topology* topology);

  /// `task` has been validated, and stays valid until done().
  void begin(const Operation& operation, const Signature& signature);

  /// Each takes the next round if it can, and returns whether it did. They throw PeerError, and
  /// Disagreement before any output is touched.
  bool send();
  bool receive();

  /// Uses what it can of a message that has just come from `member`. Throws as receive() does.
  void receive_from(int member);

  bool has_sent() const noexcept { return sent_[0] != 0; }
  bool done() const noexcept;

 private:
  /// Rounds taken of each exchange.
  using Cursor = std::array<std::uint64_t, 2>;

  /// What one member tells another before an uneven all_to_all.
  struct Split {
    std::uint64_t sends;
    std::uint64_t expects;
    std::uint64_t longest;  // Of all that the teller sends.
    std::uint64_t balance;  // Sums to 0 over the members if every pair agrees.
  };

  static std::uint64_t total(const Cursor& cursor) noexcept { return cursor[0] + cursor[1]; }

  bool plan_star();
  bool serve_star();
  bool plan_forwarded_broadcast();
  bool plan_hierarchical();
  bool advance_hierarchical();

  void plan_exchanges();
  void plan_all_reduce();
  void plan_one_to_all(int root);
  void plan_all_to_one();
  void plan_all_gather();
  void plan_scatter();
  void plan_all_to_all();
  void plan_splits();
  void plan_uneven_all_to_all();

  int next(const Cursor& cursor) const noexcept;
  Exchange::Fanout fanout(const Cursor& cursor) const noexcept;
  void expect_next() noexcept;
  void compare_signatures();
  MismatchError mismatch_error(int member, const transport::Label& label) const;
  void compare_splits() const;

  transport::Channel& channel_;
  const int size_;
  const int self_;
  std::array<Exchange, 2> exchanges_;
  std::optional<RingGather> ring_;
  std::optional<ChainReduce> chain_;
  const bool is_hierarchical_;
  const bool one_per_machine_;  // A few members, of which no two share memory.
  bool has_matched_once_ =
      false;  // All have been seen to agree on the members, and so on who is the hub.
  std::vector<Split> splits_;  // Those for the others, then those from them.

  const Operation* operation_ = nullptr;
  HierarchicalAlgorithm* hierarchical_ = nullptr;  // Runs in place of the exchanges.
  ConstBytes input_;
  Bytes output_;
  Signature signature_;
  bool is_star_ = false;
  bool awaits_splits_ = false;
  Cursor rounds_{};
  Cursor sent_{};
  Cursor received_{};
};

}  // namespace regroup::collective
