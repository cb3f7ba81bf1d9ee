// The simulated power cut loses all that disk.h says it may, and nothing else.
#include "tests/campaign/disk.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <rocksdb/env.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "lib/storage/engine.h"
#include "lib/util/files.h"
#include "tests/campaign/damage.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace qs::campaign {
namespace {

namespace fs = std::filesystem;
using internal::ToStatus;
using test::Must;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::IsSupersetOf;
using ::testing::UnorderedElementsAre;

// The contents of each file, by its path.
using Tree = std::map<std::string, std::string>;

class SimulatedDisk : public ::testing::Test {
 protected:
  SimulatedDisk() { fs::create_directory(dir_); }

  std::string Path(const std::string& name) const { return dir_ + "/" + name; }
  void Create(const std::string& name, const std::string& contents) {
    Must(ToStatus(rocksdb::WriteStringToFile(disk_.env(), contents, Path(name), true)));
  }
  void Append(const std::string& name, const std::string& bytes) {
    std::ofstream(Path(name), std::ios::app) << bytes;
  }
  void Sync(const std::string& name = "") { Must(internal::SyncFile(Path(name))); }

  // The dice are seeded, so these are the same in each run.
  std::set<Tree> Outcomes(int cuts = 100) {
    std::set<Tree> outcomes;
    for (int i = 0; i < cuts; ++i) {
      const std::string image = disk_.Capture(scratch_ / "image", /*power_cut=*/true, dice_).path;
      Tree tree;
      for (const auto& file : fs::recursive_directory_iterator(image)) {
        if (!file.is_directory()) tree[fs::relative(file, image)] = ContentsOf(file.path());
      }
      outcomes.insert(tree);
      fs::remove_all(image);
    }
    return outcomes;
  }

  const test::TempDir scratch_;
  const std::string dir_ = scratch_ / "disk";
  Disk disk_{dir_};
  Dice dice_{1};
};

TEST_F(SimulatedDisk, UndoesCreationsLinksAndDeletionsInAnyOrder) {
  Create("old", "1");
  Sync();
  Must(ToStatus(disk_.env()->DeleteFile(Path("old"))));
  Create("new", "2");
  Must(ToStatus(disk_.env()->LinkFile(Path("new"), Path("link"))));
  const Tree all = {{"old", "1"}, {"new", "2"}, {"link", "2"}};
  const std::set<Tree> outcomes = Outcomes(200);
  EXPECT_EQ(outcomes.size(), 8);
  for (const Tree& tree : outcomes) EXPECT_THAT(all, IsSupersetOf(tree));
  Sync();
  EXPECT_THAT(Outcomes(), ElementsAre(Tree{{"new", "2"}, {"link", "2"}}));
}

TEST_F(SimulatedDisk, UndoesARenameAsAWhole) {
  Create("from", "new");
  Create("to", "old");
  Sync();
  Must(ToStatus(disk_.env()->RenameFile(Path("from"), Path("to"))));
  EXPECT_THAT(Outcomes(),
              UnorderedElementsAre(Tree{{"from", "new"}, {"to", "old"}}, Tree{{"to", "new"}}));
  Sync();
  EXPECT_THAT(Outcomes(), ElementsAre(Tree{{"to", "new"}}));
}

TEST_F(SimulatedDisk, KeepsAFolderOnlyOnceItsParentIsSynced) {
  Must(ToStatus(disk_.env()->CreateDirIfMissing(Path("folder"))));
  Create("folder/file", "1");
  Sync("folder");
  const Tree whole = {{"folder/file", "1"}};
  EXPECT_THAT(Outcomes(), UnorderedElementsAre(Tree(), whole));
  Sync();
  EXPECT_THAT(Outcomes(), ElementsAre(whole));
  fs::remove_all(Path("folder"));
  EXPECT_THAT(Outcomes(), UnorderedElementsAre(Tree(), whole));
}

TEST_F(SimulatedDisk, CutsAndTearsOnlyTheUnsyncedEnd) {
  const std::string synced(700, 's');
  const std::string end(3 * 4096 - synced.size(), 'u');
  Create("file", synced);
  Sync();
  Append("file", end);
  std::set<size_t> sizes;
  std::set<size_t> holes;  // The lengths of runs of zeros that later bytes follow.
  for (const Tree& tree : Outcomes(300)) {
    const std::string& file = tree.at("file");
    EXPECT_TRUE(file.starts_with(synced));
    sizes.insert(file.size());
    const size_t hole = file.find('\0');
    if (const size_t next = file.find('u', hole); next != std::string::npos) {
      holes.insert(next - hole);
    }
  }
  EXPECT_GT(sizes.size(), 2);
  EXPECT_EQ(*sizes.begin(), synced.size());
  EXPECT_EQ(*sizes.rbegin(), synced.size() + end.size());
  EXPECT_THAT(holes, IsSupersetOf({512U, 4096U}));
  Sync("file");
  EXPECT_THAT(Outcomes(), ElementsAre(Tree{{"file", synced + end}}));
}

TEST_F(SimulatedDisk, MixesTheSectorsOfOverwrites) {
  const auto sectors = [](char first, char second) {
    return std::string(512, first) + std::string(512, second);
  };
  Create("file", sectors('a', 'a'));
  Sync();
  std::unique_ptr<rocksdb::RandomRWFile> file;
  Must(ToStatus(disk_.env()->NewRandomRWFile(Path("file"), &file, {})));
  Must(ToStatus(file->Write(0, sectors('b', 'b'))));
  Must(ToStatus(file->Write(0, sectors('c', 'c'))));
  std::set<Tree> expected;
  for (const char first : {'a', 'b', 'c'}) {
    for (const char second : {'a', 'b', 'c'}) expected.insert({{"file", sectors(first, second)}});
  }
  EXPECT_EQ(Outcomes(300), expected);
  Must(ToStatus(file->Sync()));
  EXPECT_THAT(Outcomes(), ElementsAre(Tree{{"file", sectors('c', 'c')}}));
}

TEST_F(SimulatedDisk, CrashLosesNothingAndSyncsNothing) {
  Create("kept", "1");
  Create("deleted", "2");
  Sync();
  fs::remove(Path("deleted"));
  Append("kept", "3");
  for (int i = 0; i < 2; ++i) {
    disk_.Restore(disk_.Capture(scratch_ / "crash", /*power_cut=*/false, dice_));
  }
  EXPECT_EQ(ContentsOf(Path("kept")), "13");
  EXPECT_FALSE(fs::exists(Path("deleted")));
  EXPECT_THAT(Outcomes(), Contains(Tree{{"kept", "1"}, {"deleted", "2"}}));
  disk_.ForgetUnsynced();
  EXPECT_THAT(Outcomes(), ElementsAre(Tree{{"kept", "13"}}));
}

TEST_F(SimulatedDisk, LinksFinishedTablesInsteadOfCopyingThem) {
  Create("1.sst", "table");
  Sync();
  const Disk::Image image = disk_.Capture(scratch_ / "image", /*power_cut=*/true, dice_);
  EXPECT_TRUE(fs::equivalent(Path("1.sst"), image.path + "/1.sst"));
}

}  // namespace
}  // namespace qs::campaign
