#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "src/base/options.hpp"

namespace regroup {

/// A client of etcd's JSON gateway, which moves on to the next server when one fails. Every call
/// blocks, for a few seconds for each silent server plus the time to resolve its name, and may
/// throw Unavailable. Use it from one thread at a time.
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
    std::int64_t created = 0;  ///< This and `modified` are revisions.
    std::int64_t modified = 0;
    Lease lease = 0;
  };

  /// Holds if the key was last modified in that revision. Revision 0 means that the key does not
  /// exist.
  struct Condition {
    std::string key;
    std::int64_t modified = 0;
  };

  struct Write {
    std::string key;
    std::optional<std::string> value;  ///< Empty to delete the key.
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
  /// Returns false if the lease has expired.
  bool renew(Lease lease);
  void revoke(Lease lease);

 private:
  class Gateway;
  std::unique_ptr<Gateway> gateway_;
};

}  // namespace regroup
