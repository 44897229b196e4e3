#pragma once

#include <cstring>
#include <functional>
#include <map>
#include <set>

#include "src/checkpoint/storage.hpp"

namespace regroup::checkpoint {

/// A file system in memory that keeps track of what has been synced, and so can say what a power
/// cut would leave. For one thread.
class LossyStorage final : public Storage {
 public:
  /// Called after every operation that changes or syncs anything.
  std::function<void()> on_change = [] {};

  /// The paths whose creation, replacement or removal has not been synced.
  std::set<Path> unsynced_names() const {
    std::set<Path> paths;
    for (const Names* names : {&visible_, &durable_}) {
      for (const auto& [path, node] : *names) {
        if (find(visible_, path) != find(durable_, path)) paths.insert(path);
      }
    }
    return paths;
  }

  /// What a reboot would find. A disk may store changes in any order, so the unsynced changes to
  /// the paths in `stored` survive, and all others are undone. Unsynced contents are always lost.
  LossyStorage after_power_cut(const std::set<Path>& stored) const {
    Names names = durable_;
    for (const Path& path : stored) copy_entry(visible_, path, names);
    LossyStorage result;
    for (const auto& [path, node] : names) {
      if (!result.visible_.contains(path.parent_path())) continue;
      result.visible_[path] =
          std::make_shared<Node>(Node{node->status, node->synced, node->synced});
    }
    result.durable_ = result.visible_;
    return result;
  }

  std::unique_ptr<InputFile> open(const Path& path) override {
    const auto node = find(visible_, path);
    auto file = std::make_unique<Input>(path, node ? node->contents : "");
    if (!node) file->reject("is missing");
    return file;
  }

  std::unique_ptr<OutputFile> create(const Path& path, const Path& /*destination*/) override {
    if (exists(path)) throw std::system_error(std::make_error_code(std::errc::file_exists));
    return std::make_unique<Output>(*this, add(path, false));
  }

  void rename(const Path& from, const Path& to) override {
    visible_[to] = visible_.at(from);
    remove_file(from);
  }

  void remove_file(const Path& path) override {
    visible_.erase(path);
    on_change();
  }

  void create_folder(const Path& folder) override {
    if (!exists(folder)) add(folder, true);
  }

  void remove_empty_folder(const Path& folder) noexcept override {
    if (list(folder).empty()) remove_file(folder);
  }

  std::error_code prepare_root(const Path& folder) override {
    if (!exists(folder.parent_path())) prepare_root(folder.parent_path());
    create_folder(folder);
    return {};
  }

  void sync_name(const Path& path) override {
    for (const Path& each : unsynced_names()) {
      if (each.parent_path() == path.parent_path()) copy_entry(visible_, each, durable_);
    }
    on_change();
  }

  std::vector<std::string> list(const Path& folder) override {
    std::vector<std::string> names;
    for (const auto& [path, node] : visible_) {
      if (path.has_filename() && path.parent_path() == folder) names.push_back(path.filename());
    }
    return names;
  }

  std::optional<Status> status(const Path& path) noexcept override {
    const auto node = find(visible_, path);
    if (!node) return std::nullopt;
    Status found = node->status;
    found.bytes = node->contents.size();
    return found;
  }

  bool exists(const Path& path) override { return visible_.contains(path); }

 private:
  struct Node {
    Status status;
    std::string contents = {};
    std::string synced = {};
  };
  using Names = std::map<Path, std::shared_ptr<Node>>;

  struct Input final : InputFile {
    Input(const Path& file, std::string text) : InputFile(file), contents(std::move(text)) {}

    std::uint64_t size() const noexcept override { return contents.size(); }
    void read(std::uint64_t position, std::span<std::byte> into) const override {
      if (position + into.size() > size()) reject("is cut short");
      std::memcpy(into.data(), contents.data() + position, into.size());
    }

    std::string contents;
  };

  struct Output final : OutputFile {
    Output(LossyStorage& owner, std::shared_ptr<Node> file)
        : storage(owner), node(std::move(file)) {}

    void append(std::string_view bytes) override {
      node->contents += bytes;
      storage.on_change();
    }
    void sync_and_close() override {
      node->synced = node->contents;
      storage.on_change();
    }

    LossyStorage& storage;
    std::shared_ptr<Node> node;
  };

  static std::shared_ptr<Node> find(const Names& names, const Path& path) {
    const auto found = names.find(path);
    return found == names.end() ? nullptr : found->second;
  }

  static void copy_entry(const Names& from, const Path& path, Names& to) {
    to.erase(path);
    if (const auto node = find(from, path)) to[path] = node;
  }

  std::shared_ptr<Node> add(const Path& path, bool is_folder) {
    if (!exists(path.parent_path())) {
      throw std::system_error(std::make_error_code(std::errc::no_such_file_or_directory));
    }
    auto node = std::make_shared<Node>(
        Node{{.is_folder = is_folder, .written = std::chrono::system_clock::now()}});
    visible_[path] = node;
    on_change();
    return node;
  }

  Names visible_{{"/", std::make_shared<Node>(Node{{.is_folder = true}})}};
  Names durable_ = visible_;
};

}  // namespace regroup::checkpoint
