#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "src/base/options.hpp"

namespace regroup {

/// A client of etcd's JSON gateway, which turns to the next server when one fails. Every call
/// blocks: for a silent server a few seconds, beside the time to resolve its name. Throws
/// Unavailable. One thread at a time.
class Etcd {
 public:
  /// No server has answered. A write may have happened all the same.
  class Unavailable : public std::runtime_error {
   public:
    using std::runtime_error::runtime_error;
  };

  using Lease = std::int64_t;

  struct Entry {
    std::string value;
    std::int64_t created = 0;  ///< Revisions.
    std::int64_t modified = 0;
    Lease lease = 0;
  };

  /// The key was last modified in that revision; 0 if it must not exist.
  struct Condition {
    std::string key;
    std::int64_t modified = 0;
  };

  struct Write {
    std::string key;
    std::optional<std::string> value;  ///< None deletes the key.
    Lease lease = 0;
  };

  /// Throws UsageError if a file that `options` name for TLS cannot be used.
  Etcd(const std::vector<Address>& servers, const Options& options);
  ~Etcd();

  std::optional<Entry> get(const std::string& key);

  /// Makes all of the writes if all of the conditions hold, and then returns the new revision.
  std::optional<std::int64_t> transact(const std::vector<Condition>& conditions,
                                       const std::vector<Write>& writes);

  Lease grant(Duration time);
  /// False if it has expired.
  bool renew(Lease lease);
  void revoke(Lease lease);

 private:
  class Gateway;
  std::unique_ptr<Gateway> gateway_;
};

}  // namespace regroup
