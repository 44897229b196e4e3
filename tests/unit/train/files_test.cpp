// What the trainer reads and writes, and the paths that it refuses.

#include <gtest/gtest.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <string>

#include "tests/support/thrown.hpp"
#include "train/data.hpp"
#include "train/save.hpp"
#include "train/step_log.hpp"

namespace train {
namespace {

namespace fs = std::filesystem;
using regroup::refused;

class TrainerFiles : public testing::Test {
 protected:
  void SetUp() override {
    std::string name = fs::temp_directory_path() / "regroup-train-XXXXXX";
    ASSERT_NE(mkdtemp(name.data()), nullptr);
    folder = name;
  }
  void TearDown() override { fs::remove_all(folder); }

  fs::path file_with(const std::string& contents) const {
    std::ofstream(folder / "file") << contents;
    return folder / "file";
  }

  fs::path pipe() const {
    EXPECT_EQ(mkfifo((folder / "pipe").c_str(), 0600), 0);
    return folder / "pipe";
  }

  fs::path folder;
};

TEST_F(TrainerFiles, TheShortestTextGivesOneSampleOfAnyBytes) {
  const std::string bytes{'\0', '\r', '\n', '\x80', '\xff'};
  const Size size{.context = 4, .tokens = 3};
  const std::string text = read_text(file_with(bytes), size.context);
  const Microbatch batch = sample(text, size, 1, Axis{});
  ASSERT_EQ(batch.tokens.size(), 3U);
  for (const Token& token : batch.tokens) {
    EXPECT_EQ(token.context, bytes.substr(0, 4));
    EXPECT_EQ(token.target, 0xff);
  }
}

TEST_F(TrainerFiles, UnusableTextIsRefused) {
  EXPECT_TRUE(refused([&] { read_text(folder / "missing", 4); }, "No such file"));
  EXPECT_TRUE(refused([&] { read_text(folder, 4); }, "it is a folder"));
  EXPECT_TRUE(refused([&] { read_text(pipe(), 4); }, "not a regular file"));
  EXPECT_TRUE(refused([&] { read_text(file_with(""), 4); }, "it is empty"));
  EXPECT_TRUE(refused([&] { read_text(file_with("four"), 4); }, "4 bytes, and one sample takes 5"));
  fs::resize_file(folder / "file", max_text_bytes + 1);
  EXPECT_TRUE(refused([&] { read_text(folder / "file", 4); }, "over the limit of 1 GiB"));
}

TEST_F(TrainerFiles, UnusableSavePathsAreRefused) {
  const fs::path data = file_with("text");
  EXPECT_NO_THROW(check_save_path(folder / "model", data));
  EXPECT_TRUE(refused([&] { check_save_path(folder, data); }, "names a folder"));
  EXPECT_TRUE(refused([&] { check_save_path(folder / "new/", data); }, "names a folder"));
  EXPECT_TRUE(refused([&] { check_save_path(folder / "missing/model", data); }, "No such file"));
  EXPECT_TRUE(refused([&] { check_save_path(data / "model", data); }, "Not a directory"));
  EXPECT_TRUE(refused([&] { check_save_path(pipe(), data); }, "not a regular file"));
  EXPECT_TRUE(refused([&] { check_save_path(folder / "." / "file", data); }, "the training text"));
}

TEST_F(TrainerFiles, AFileInPlaceOfTheLogFolderIsRefused) {
  EXPECT_TRUE(refused([&] { const StepLog log(file_with(""), 1); }, "Not a directory"));
}

TEST_F(TrainerFiles, EachStepIsFlushedAsOneLineOfJson) {
  StepLog log(folder / "new/logs", 9);
  log.write({.step = 7, .generation = 2, .rank = 1, .world = 3, .result = {.loss = 0.1}});
  log.write({.step = 8, .generation = 2, .rank = 1, .world = 3, .result = {.loss = NAN}});

  const std::string pid = std::to_string(getpid());
  std::ifstream file(folder / "new/logs" / (pid + ".jsonl"));
  std::string line;
  ASSERT_TRUE(std::getline(file, line));
  EXPECT_TRUE(line.starts_with(R"({"step": 7, "generation": 2, "rank": 1, "world": 3, "pid": )" +
                               pid + R"(, "loss": 0.10000000000000001, "time": )") &&
              line.ends_with('}'))
      << line;
  ASSERT_TRUE(std::getline(file, line));
  EXPECT_NE(line.find(R"("loss": null,)"), std::string::npos) << line;
  EXPECT_FALSE(std::getline(file, line));
}

}  // namespace
}  // namespace train
