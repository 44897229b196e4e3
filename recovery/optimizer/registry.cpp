#include "recovery/optimizer/registry.hpp"

#include <mutex>
#include <set>

namespace regroup::optimizer {
namespace {

struct Register {
  std::mutex mutex;
  std::multiset<const Job*> jobs;
};

Register& the_register() {
  static Register& instance = *new Register;  // Never destroyed: an optimizer may be a global.
  return instance;
}

}  // namespace

OptimizerRegistry::OptimizerRegistry(const Job& job) : job_(&job) {
  auto& [mutex, jobs] = the_register();
  const std::lock_guard lock(mutex);
  jobs.insert(job_);
}

OptimizerRegistry::~OptimizerRegistry() {
  auto& [mutex, jobs] = the_register();
  const std::lock_guard lock(mutex);
  jobs.erase(jobs.find(job_));
}

bool OptimizerRegistry::alone() const {
  auto& [mutex, jobs] = the_register();
  const std::lock_guard lock(mutex);
  return jobs.count(job_) == 1;
}

}  // namespace regroup::optimizer
