#include "adapters/weight_sync/wire.hpp"

#include <algorithm>

#include "adapters/weight_sync/weights.hpp"
#include "recovery/control/wire.hpp"
#include "src/base/options.hpp"

namespace regroup::sync {
namespace {

using codec::expect;

/// The checks cover every value that a receiver indexes, divides by or connects to.
struct SyncFormat {
  static constexpr int version = 2;
  static constexpr const char* other_version =
      "it speaks another version of weight sync, or another protocol";
  static constexpr std::size_t max_bytes = wire::max_message_bytes;

  static void check(const Referral& referral) { parse_address(referral.endpoint); }

  static void check(const TensorCatalog& catalog) {
    expect(catalog.copies >= 1, "a catalog has no copies");
    for (const TensorCatalog::Sender& sender : catalog.senders) parse_address(sender.endpoint);
    const auto exists = [&](Rank rank) { return rank >= 0 && rank < std::ssize(catalog.senders); };
    for (const std::vector<Rank>& ranks : catalog.replica_sets) {
      expect(!ranks.empty() && std::ranges::all_of(ranks, exists), "a shard has no rank");
    }
    for (const TensorCatalog::Tensor& tensor : catalog.tensors) {
      expect(!flaw_in(tensor.shape, tensor.axis, {}), "a tensor has an impossible type or shape");
      std::int64_t covered = 0;
      for (const auto& [range, set] : tensor.shards) {
        expect(range.begin == covered && range.end > covered && set < catalog.replica_sets.size(),
               "a shard is out of place");
        covered = range.end;
      }
      expect(covered == length_of(tensor.shape, tensor.axis), "a tensor lacks a shard");
    }
  }
};

}  // namespace

std::string encode(const Message& message) { return codec::encode<SyncFormat>(message); }
std::string encode(const Inventory& inventory) { return codec::encode<SyncFormat>(inventory); }
std::string encode(const TensorCatalog& catalog) { return codec::encode<SyncFormat>(catalog); }

Message decode_message(std::string_view text) { return codec::decode<SyncFormat, Message>(text); }

Inventory decode_inventory(std::string_view text) {
  return codec::decode<SyncFormat, Inventory>(text);
}

TensorCatalog decode_catalog(std::string_view text) {
  return codec::decode<SyncFormat, TensorCatalog>(text);
}

}  // namespace regroup::sync
