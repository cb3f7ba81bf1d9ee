// The key filter across a restart, whatever has become of the file that it was saved in.
#include <sys/stat.h>

#include <string>

#include "tests/api/common.h"

namespace qs::test {
namespace {

constexpr int kFirstKeys = 60'000;  // A smaller filter is not saved.
constexpr int kLaterKeys = 3'000;   // Too few to call for a new filter.

void PutKeys(Store& store, std::string_view prefix, int count) {
  Batch batch;
  for (int i = 0; i < count; ++i) batch.Put(Key(prefix, i), "");
  Must(store.Write(batch));
}

uint64_t AwaitFilterBits(Store& store) {
  EXPECT_TRUE(Eventually([&] { return StatsOf(store).filter_bits > 0; }));
  return StatsOf(store).filter_bits;
}

// Makes a root of kFirstKeys keys, and returns the filter that its close saved.
std::string SaveFilter(const std::string& dir, std::string_view prefix) {
  {
    const auto store = Must(Store::Open({.dir = dir}));
    PutKeys(*store, prefix, kFirstKeys);
    Must(store->Compact());
  }
  return ReadFile(dir + "/data.1/filter.hint");
}

TEST(Restart, UsesASavedFilterOnlyIfTheLogCanCompleteIt) {
  const TempDir temp;
  const std::string saved = SaveFilter(temp / "root", "first");
  uint64_t saved_bits = 0;
  {
    const auto store = Must(Store::Open({.dir = temp / "root"}));
    saved_bits = AwaitFilterBits(*store);
    PutKeys(*store, "later", kLaterKeys);
  }
  std::string flipped = saved;
  flipped[saved.size() / 2] ^= 1;

  const struct {
    const char* name;
    std::string file;
    bool trim_log;
    bool used;
  } cases[] = {
      {"older than the data, as after a crash", saved, false, true},
      {"damaged", flipped, false, false},
      {"cut short", saved.substr(0, saved.size() - 12), false, false},
      {"empty", "", false, false},
      {"of another database", SaveFilter(temp / "other", "other"), false, false},
      {"older than the log", saved, true, false},
  };
  for (const auto& c : cases) {
    SCOPED_TRACE(c.name);
    if (c.trim_log) {
      Must(Must(Store::Open({.dir = temp / "root", .retention = {.log_bytes = 0}}))->Compact());
    }
    WriteFile(temp / "root/data.1/filter.hint", c.file);
    const auto store = Must(Store::Open({.dir = temp / "root"}));
    // One that is built from the keys is sized for the later ones too.
    EXPECT_EQ(AwaitFilterBits(*store) == saved_bits, c.used);
    for (int i = 0; i < kLaterKeys; ++i) {
      ASSERT_THAT(store->Get(Key("first", i)), Holds(""));
      ASSERT_THAT(store->Get(Key("later", i)), Holds(""));
    }
  }
}

TEST(Restart, SavesTheFilterAgainOnlyAfterAWrite) {
  const TempDir temp;
  SaveFilter(temp.path(), "first");
  const auto file_number = [&] {
    struct stat file = {};
    EXPECT_EQ(stat((temp / "data.1/filter.hint").c_str(), &file), 0);
    return file.st_ino;
  };
  for (const bool write : {false, true}) {
    const ino_t before = file_number();
    const auto store = Must(Store::Open({.dir = temp.path()}));
    AwaitFilterBits(*store);
    if (write) PutKeys(*store, "later", 1);
    store->Close();
    EXPECT_EQ(file_number() != before, write);
  }
}

TEST(Restart, SavesAFilterThatWasRebuiltWithoutAWrite) {
  const TempDir temp;
  const std::string saved = SaveFilter(temp.path(), "first");
  {
    const auto store = Must(Store::Open({.dir = temp.path()}));
    AwaitFilterBits(*store);
    // Too many for the filter at rest, but not while writes keep coming.
    PutKeys(*store, "later", kFirstKeys / 4);
  }
  {
    const auto store = Must(Store::Open({.dir = temp.path()}));
    ASSERT_TRUE(
        Eventually([&] { return StatsOf(*store).filter_bits > uint64_t{24} * kFirstKeys; }));
  }
  EXPECT_GT(ReadFile(temp / "data.1/filter.hint").size(), saved.size() * 6 / 5);
}

TEST(Restart, LargeNodeKeepsTheLogThatItsSavedFilterLacks) {
  const TempDir temp;
  const auto store = Must(Store::Open(
      {.dir = temp.path(), .retention = {.history = absl::ZeroDuration(), .log_bytes = 0}}));
  for (int part = 0; part < 10; ++part) PutKeys(*store, Key("part", part), 200'000);
  Must(store->Compact());
  EXPECT_EQ(StatsOf(*store).log_first_index, 11);

  PutKeys(*store, "later", 1);
  // History and log expire together.
  ASSERT_TRUE(Eventually([&] { return StatsOf(*store).history_horizon == 11; }));
  EXPECT_EQ(StatsOf(*store).log_first_index, 11);
  Must(store->Compact());
  EXPECT_EQ(StatsOf(*store).log_first_index, 12);
}

}  // namespace
}  // namespace qs::test
