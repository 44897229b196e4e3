// Writes the checkpoints that python_test.py reads.

#include <memory>

#include "src/base/check.hpp"
#include "src/checkpoint/store.hpp"

namespace regroup::checkpoint {
namespace {

/// Every array holds step, step + 1, and so on, and has two writers.
void write_sample(const Store& store, std::int64_t step) {
  std::vector<Part> parts{{{1, 0, step}, MemberId{1}, "dp only"},
                          {{1, 0, step}, MemberId{2}, "dp only"}};
  std::vector<std::shared_ptr<void>> memory;
  const auto add = [&]<class T>(const std::string& key, T,
                                const std::vector<TensorInfo>& contents) {
    auto values = std::make_shared<std::vector<T>>();
    for (int i = 0; i < 9; ++i) values->push_back(static_cast<T>(static_cast<float>(step + i)));
    const ConstBuffer all = *values;
    for (Part& part : parts) part.arrays.push_back({key, all.type(), all.count(), contents});
    parts[0].pieces.push_back({key, 0, all.slice(0, 5)});
    parts[1].pieces.push_back({key, 5, all.slice(5, 4)});
    memory.push_back(std::move(values));
  };
  add("master@tp1.pp0", float{}, {{"w\u00e4 \"x\"", 0, {2, 3}}, {"scale", 6, {}}, {"b", 7, {2}}});
  add("float64", double{}, {});
  add("float16", Float16{}, {});
  add("bfloat16", BFloat16{}, {});
  add("int8", std::int8_t{}, {});
  add("uint8", std::uint8_t{}, {});
  add("int32", std::int32_t{}, {});
  add("int64", std::int64_t{}, {});
  for (const Part& part : parts) store.write(part);
  store.finalize(parts[0].id, 3);
}

}  // namespace
}  // namespace regroup::checkpoint

int main(int argc, char** argv) {
  using namespace regroup;
  return guarded_main([&] {
    require(argc == 2, "usage: write_sample FOLDER");
    const checkpoint::Store store(argv[1]);
    for (const std::int64_t step : {10, 20, 30}) checkpoint::write_sample(store, step);
    store.revoke({1, 0, 20}, 1, 1);
  });
}
